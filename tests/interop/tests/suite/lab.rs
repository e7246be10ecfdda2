//! What the other tests assume about the harness and the lab.

use softib_interop::{Family, Host, Process, unprivileged};

#[test]
#[ignore = "needs tests/interop/run"]
fn programs_run_without_privileges() {
    let status = Process::spawn(unprivileged("cat").arg("/proc/self/status")).finish();
    assert!(status.contains("CapEff:\t0000000000000000"), "{status}");
    assert!(!status.contains("Uid:\t0\t"), "{status}");
}

#[test]
#[ignore = "needs tests/interop/run"]
fn rxe_has_a_gid_for_each_family() {
    for host in [Host::Rxe(Family::V4), Host::Rxe(Family::V6)] {
        let path = format!("/sys/class/infiniband/rxe0/ports/1/gids/{}", host.gid_index());
        let gid = Process::spawn(host.command("cat").arg(path)).finish();
        assert_eq!(gid.trim().parse::<std::net::IpAddr>().unwrap().to_canonical(), host.addr());
    }
}
