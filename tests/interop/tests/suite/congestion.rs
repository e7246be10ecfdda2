//! DCQCN between two network namespaces, with nftables as the switch that marks. That takes root:
//! Linux does not let nftables change packets in a user namespace.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use softib::verbs::{CompletionQueue, ProtectionDomain, QpType, QueuePair, SendOp, SendRequest};
use softib::{Access, Config, ConnectOptions, Device, Rate, Status};
use softib_interop::{PATIENCE, Process, wait_for};

/// Set for the copy of the test that runs in namespaces of its own.
const INSIDE: &str = "INTEROP_UNSHARED";
const SENDER: &str = "10.47.0.1";
const RECEIVER: &str = "10.47.0.2";
/// Recovery is slow enough that a busy machine's delays do not pass for the end of congestion.
const DCQCN: &str = "line-rate=10gbit,min-rate=20mbit,additive-increase=1gbit,\
                     increase-interval=25ms,alpha-interval=25ms";
const LEAST: Rate = Rate::megabits(20);
const LEN: u64 = 512 << 10;

#[test]
#[ignore = "needs tests/interop/run"]
fn marks_draw_cnps_that_slow_the_sender_until_they_stop() {
    if std::env::var_os(INSIDE).is_none() {
        let mut copy = Command::new("unshare");
        copy.arg("--net").arg(std::env::current_exe().unwrap());
        copy.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
        let output = Process::spawn(copy.env(INSIDE, "1")).finish();
        return assert!(output.contains("1 passed"), "{output}");
    }
    let capture = tempfile::NamedTempFile::new().unwrap();
    let (_holder, receiver) = join_a_second_namespace();
    let sender = End::open(SENDER, Some(&capture));
    sender.qp.connect(receiver.qp.endpoint(), &ConnectOptions::default()).unwrap();
    receiver.qp.connect(sender.qp.endpoint(), &ConnectOptions::default()).unwrap();
    let source = sender.pd.alloc(LEN as _, Access::empty()).unwrap();
    let target = receiver.pd.alloc(LEN as _, Access::all()).unwrap();
    let write = |len| {
        let (op, sges) = (SendOp::Write(target.remote(), None), [source.sge(0..len)]);
        sender.qp.post_send(&SendRequest::new(0, op, &sges)).unwrap();
        assert_eq!(sender.cq.wait(PATIENCE).unwrap().unwrap().status, Status::Success);
        sender.qp.rate_limit().unwrap()
    };
    let cnps =
        || [receiver.qp.counters().unwrap().cnps_sent, sender.qp.counters().unwrap().cnps_received];
    assert_eq!((write(LEN), cnps()), (None, [0, 0]));

    // Like a switch, it marks only packets that say that they are ECN-capable.
    shell(
        "nft 'table ip switch { chain out { type filter hook postrouting priority 0;
            udp dport 4791 ip ecn ect0 ip ecn set ce; }; }'",
    );
    wait_for("the least rate", PATIENCE, || write(32 << 10).filter(|&rate| rate == LEAST));
    let start = Instant::now();
    write(LEN);
    // Load can only make this longer.
    let at_twice_the_limit = Duration::from_secs_f64(4.0 * LEN as f64 / LEAST.as_bits() as f64);
    assert!(start.elapsed() > at_twice_the_limit, "{:?}", start.elapsed());

    shell("nft delete table ip switch");
    wait_for("the limit to go", PATIENCE, || write(32 << 10).is_none().then_some(()));
    let [sent, received] = cnps();
    assert!(sent >= 9 && received == sent, "{sent} CNPs were sent and {received} received");
    assert_eq!((write(LEN), cnps()), (None, [sent, received]));

    let fields = "-e ip.src -e ip.dsfield -e udp.length -e infiniband.bth.destqp";
    let listing = shell(&format!(
        "tshark -r {} -Y 'infiniband.bth.opcode == 0x81' -T fields {fields} 2>/dev/null",
        capture.path().display()
    ));
    let cnp = format!("{RECEIVER}\t0xc2\t40\t{:#08x}\n", sender.qp.qpn().get());
    assert_eq!(listing, cnp.repeat(sent as usize));
}

struct End {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    qp: QueuePair,
}

impl End {
    fn open(address: &str, capture: Option<&tempfile::NamedTempFile>) -> Self {
        let config = Config::from_variables(|name| match name {
            "SOFTIB_ADDR" => Some(address.into()),
            "SOFTIB_DCQCN" => Some(DCQCN.into()),
            "SOFTIB_PCAP" => capture.map(|file| file.path().into()),
            "SOFTIB_TIMEOUT_SCALE" => Some("100".into()),
            _ => None,
        });
        let device = Device::with_config(config.unwrap()).unwrap();
        let (pd, cq) = (device.alloc_pd().unwrap(), device.create_cq(16).unwrap());
        Self { qp: pd.queue_pair(QpType::Rc, &cq, &cq).create().unwrap(), pd, cq }
    }
}

/// Lays a cable to a new namespace, and opens a device at its far end.
fn join_a_second_namespace() -> (Process, End) {
    let sleep = ["--pdeathsig", "KILL", "unshare", "--net", "sleep", "600"];
    let mut holder = Process::spawn(Command::new("setpriv").args(sleep));
    let (pid, own) = (holder.id(), fs::read_link("/proc/self/ns/net").unwrap());
    let namespace = format!("/proc/{pid}/ns/net");
    holder.wait_until("its namespace", |_| fs::read_link(&namespace).is_ok_and(|it| it != own));
    shell(&format!(
        "ip link add name near type veth peer name far netns {pid}
        ip address add {SENDER}/24 dev near
        ip link set near up
        nsenter -t {pid} -n sh -ec 'ip address add {RECEIVER}/24 dev far; ip link set far up'"
    ));
    let receiver = std::thread::spawn(move || {
        let namespace = File::open(namespace).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        End::open(RECEIVER, None)
    });
    (holder, receiver.join().unwrap())
}

fn shell(script: &str) -> String {
    Process::spawn(Command::new("sh").args(["-ec", script])).finish()
}
