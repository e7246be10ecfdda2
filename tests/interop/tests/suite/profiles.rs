//! What stock programs make of `--profile`. `mistakes` has the tests of its limits.

use softib_interop::{Host, Process, scratch, staged, unprivileged};

use crate::programs::{Ready, perftest, perftest_cm, perftest_with, pingpong_by_lid, qperf};

#[test]
#[ignore = "needs tests/interop/run"]
fn perftest_takes_connectx_for_one() {
    let output = perftest("ib_send_lat").run_as("connectx");
    assert_has(&output, &["ibv_wr* API : ON", "Max inline data : 236[B]"]);
    for program in ["ib_write_bw", "ib_read_bw", "ib_atomic_bw", "ib_send_bw -c UD -s 1024"] {
        assert_has(&perftest(program).run_as("connectx"), &["ibv_wr* API : ON"]);
    }
}

#[test]
#[ignore = "needs tests/interop/run"]
fn pingpongs_find_each_other_by_lid() {
    for program in ["ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong"] {
        let output = pingpong_by_lid(program).run_as("infiniband");
        assert!(output.contains("remote address: LID 0x") && !output.contains("LID 0x0000"));
    }
}

#[test]
#[ignore = "needs tests/interop/run"]
fn qperf_needs_no_connection_manager_with_lids() {
    qperf("").run_as("infiniband");
}

#[test]
#[ignore = "needs tests/interop/run"]
fn perftest_runs_on_infiniband_with_and_without_the_connection_manager() {
    for program in [perftest_with("ib_write_bw", "", Ready::TcpListener), perftest_cm("ib_send_bw")]
    {
        assert_has(&program.run_as("infiniband"), &["Link type : IB"]);
    }
}

#[test]
#[ignore = "needs tests/interop/run"]
fn a_file_shows_in_queries_and_sysfs_from_any_directory() {
    let folder = scratch();
    let text = "format = 1\nvendor_id = 0x1234\nfw_ver = '9.8.7'\nmax_sge = 3\nmax_mtu = 512\n\
                atomics = false\nlink_layer = 'infiniband'";
    std::fs::write(folder.path().join("mine.toml"), text).unwrap();
    let script = "cd / && ibv_devinfo -v && echo sysfs $(cat /sys/class/infiniband/softib0/fw_ver)";
    let mut command = unprivileged(staged("softib"));
    command.args(["run", "--profile", "mine.toml", "--addr", "127.47.1.2", "sh", "-c", script]);
    let output = Process::spawn(command.current_dir(folder.path())).finish();
    assert_has(&output, &["vendor_id: 0x1234", "fw_ver: 9.8.7", "sysfs 9.8.7", "max_sge: 3 "]);
    assert_has(&output, &["active_mtu: 512", "ATOMIC_NONE", "InfiniBand", "port_lid: 258"]);
}

#[test]
#[ignore = "needs tests/interop/run"]
fn minimal_exposes_an_assumption() {
    let mut command = Host::Loopback.command("ibv_rc_pingpong");
    let mut process = Process::spawn(command.env("SOFTIB_PROFILE", "minimal"));
    assert!(!process.wait().success());
    assert_has(
        &process.output(),
        &["softib: ibv_create_cq: cqe is 501, and must be from 1 to 256"],
    );
}

/// Any run of white space counts as one space.
#[track_caller]
fn assert_has(output: &str, facts: &[&str]) {
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    for fact in facts {
        assert!(words.contains(fact), "no `{fact}` in {output}");
    }
}
