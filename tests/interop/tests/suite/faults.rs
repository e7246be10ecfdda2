//! C programs under `--fault`, and what tshark makes of `--pcap`.

use std::path::Path;
use std::process::Command;

use softib_interop::Host::Loopback;
use softib_interop::{Process, free_port, messages, scratch, staged, unprivileged};

const BAD_LINK: &str = "drop=2%,duplicate=2%,reorder=2%";

/// Makes a test for each program, with the bad link at both ends.
macro_rules! on_a_bad_link {
    ($($name:ident: $program:expr;)*) => {$(
        #[test]
        #[ignore = "needs tests/interop/run"]
        fn $name() {
            let folder = scratch();
            let capture = folder.path().join("both.pcap");
            $program.run(&["--fault", BAD_LINK, "--pcap", capture.to_str().unwrap()]);
            assert_shows_faults(&capture);
        }
    )*};
}

on_a_bad_link! {
    rping: Program::rping();
    rc_pingpong: Program::pingpong("");
    rc_pingpong_events: Program::pingpong("-e");
    send_bw: Program::perftest("ib_send_bw -x 1 -s 16384");
    write_bw: Program::perftest("ib_write_bw -x 1 -s 16384");
    read_bw: Program::perftest("ib_read_bw -x 1 -s 16384");
    atomic_bw: Program::perftest("ib_atomic_bw -x 1");
    send_lat: Program::perftest("ib_send_lat -x 1");
    write_lat: Program::perftest("ib_write_lat -x 1");
    read_lat: Program::perftest("ib_read_lat -x 1");
    write_bw_cm: Program::perftest("ib_write_bw -R -s 16384");
}

#[test]
#[ignore = "needs tests/interop/run"]
fn each_cm_message_may_be_lost_once() {
    for message in ["cm-req", "cm-rep", "cm-rtu", "cm-dreq", "cm-drep"] {
        Program::rping().run(&["--fault", &format!("drop,dir=out,op={message},nth=1")]);
    }
}

#[test]
#[ignore = "needs tests/interop/run"]
fn c_sees_failures_above_the_wire() {
    for (rules, events, expected) in [
        (
            "fail-reg,nth=2; fail=IBV_WC_REM_ACCESS_ERR,nth=2",
            "0",
            "reg: ok\nreg: Cannot allocate memory\nreg: ok\nwrite: 0\nwrite: 10\nwrite: 5\nqp: ERR\n",
        ),
        ("port-down,from=1s", "1", "event: port error\nport: 1, 1: DOWN\npd: ok\n"),
        (
            "port-down,from=1s,until=1.1s",
            "2",
            "event: port error\nevent: port active\nport: 4, 4: ACTIVE\npd: ok\n",
        ),
        (
            "device-fatal,from=1s",
            "1",
            "event: local catastrophic error\nport: 1, 1: DOWN\npd: Input/output error\n",
        ),
    ] {
        let line = format!("{} {events}", staged("faults").display());
        let output = Process::spawn(&mut softib_run(&["--fault", rules], &line)).finish();
        let own = output.split_inclusive('\n').filter(|line| !line.starts_with("softib:"));
        assert_eq!(own.collect::<String>(), expected, "{rules}");
    }
}

#[test]
#[ignore = "needs tests/interop/run"]
fn tshark_reads_the_capture_of_a_killed_program() {
    let folder = scratch();
    let pattern = folder.path().join("%p.pcap");
    let options = ["--pcap", pattern.to_str().unwrap(), "--fault", "drop,op=ack,nth=5.."];
    let port = free_port();
    let rping = |role| softib_run(&options, &format!("rping {role} -a 127.0.0.1 -p {port} -v"));
    let mut server = Process::spawn(&mut rping("-s"));
    Loopback.await_cm_listener(&mut server, port);
    let mut client = Process::spawn(&mut rping("-c"));
    let capture = folder.path().join(format!("{}.pcap", client.id()));
    client.wait_until("a first round", |_| capture.metadata().is_ok_and(|file| file.len() > 2000));
    drop(client);

    let summaries = tshark(&capture, "infiniband", &["_ws.col.Info"]).join("\n");
    for expected in ["ConnectRequest", "ConnectReply", "ReadyToUse", "Send Only", "Acknowledge"] {
        assert!(summaries.contains(expected), "no {expected} in {summaries}");
    }
}

/// tshark must find nothing but well-formed RoCEv2, in which some request goes twice.
fn assert_shows_faults(capture: &Path) {
    let others = tshark(capture, "!infiniband || ip.checksum.status != 1", &["frame.number"]);
    assert_eq!(others, [""; 0]);
    let fields = ["infiniband.bth.destqp", "infiniband.bth.opcode", "infiniband.bth.psn"];
    let mut psns = tshark(capture, "infiniband.bth.opcode != 17", &fields);
    let packets = psns.len();
    psns.sort();
    psns.dedup();
    assert!(packets > 200 && psns.len() < packets, "{} PSNs in {packets} packets", psns.len());
}

/// These fields of each frame that passes `filter`.
fn tshark(capture: &Path, filter: &str, fields: &[&str]) -> Vec<String> {
    let mut command = unprivileged("tshark");
    command.args(["-n", "-o", "ip.check_checksum:TRUE", "-T", "fields", "-Y", filter]);
    command.args(fields.iter().flat_map(|field| ["-e", field]));
    Process::spawn(command.arg("-r").arg(capture)).finish().lines().map(str::to_owned).collect()
}

fn softib_run(options: &[&str], line: &str) -> Command {
    let mut command = unprivileged(staged("softib"));
    command.arg("run").args(options).arg("--").args(line.split_whitespace());
    command
}

struct Program {
    server: String,
    client: String,
    port: u16,
    /// What the client prints when it has done its work.
    proof: &'static str,
}

impl Program {
    fn rping() -> Self {
        let port = free_port();
        let [server, client] =
            ["-s", "-c -v"].map(|role| format!("rping {role} -V -C 50 -a 127.0.0.1 -p {port}"));
        Self { server, client, port, proof: "ping data: rdma-ping-49:" }
    }

    fn pingpong(option: &str) -> Self {
        Self::with_address(&format!("ibv_rc_pingpong -c -g 1 -n 100 {option}"), "100 iters in")
    }

    fn perftest(program: &str) -> Self {
        Self::with_address(&format!("{program} -F -n 213"), " 213 ")
    }

    /// A program that is the client if it is given the server's address.
    fn with_address(line: &str, proof: &'static str) -> Self {
        let port = free_port();
        let server = format!("{line} -p {port}");
        Self { client: format!("{server} 127.0.0.1"), server, port, proof }
    }

    fn run(&self, options: &[&str]) {
        // Fixed seeds, and different ones, so that the ends do not fail in step.
        let spawn = |seed, line| Process::spawn(softib_run(options, line).env("SOFTIB_SEED", seed));
        let mut server = spawn("1", &self.server);
        if self.server.starts_with("rping") || self.server.contains(" -R ") {
            Loopback.await_cm_listener(&mut server, self.port);
        } else {
            Loopback.await_tcp_listener(&mut server, self.port);
        }
        let outputs = [spawn("2", &self.client).finish(), server.finish()];
        assert!(outputs[0].contains(self.proof), "{}", outputs[0]);
        // The pingpongs and rping report wrong bytes, and then succeed all the same.
        for complaint in ["invalid data", "data mismatch"] {
            assert!(!outputs.concat().contains(complaint), "{complaint}");
        }
        // A bad link is no mistake of the program's.
        assert_eq!(messages(&outputs.concat()), [""; 0]);
    }
}
