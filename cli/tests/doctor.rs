//! `softib doctor`, on loopback and on ports of its own.

use std::net::UdpSocket;
use std::process::Command;

/// Whether it succeeded, and its report.
fn doctor(arguments: &[&str]) -> (bool, String) {
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_softib"));
    let output =
        command.env_clear().env("HOME", home.path()).arg("doctor").args(arguments).output();
    let output = output.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn bound(address: &str) -> (UdpSocket, String) {
    let socket = UdpSocket::bind((address, 0)).unwrap();
    let port = socket.local_addr().unwrap().port().to_string();
    (socket, port)
}

#[track_caller]
fn assert_says(report: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(report.contains(phrase), "no {phrase:?} in:\n{report}");
    }
}

#[test]
fn a_holder_of_another_address_is_named_and_is_no_problem() {
    let (_socket, port) = bound("127.0.0.1");
    let (healthy, report) = doctor(&["--port", &port]);
    let holder = format!("(pid {}) holds it on 127.0.0.1 only", std::process::id());
    let phrases = ["127.0.0.1 on lo: MTU", &holder, "itself arrives", "GSO", "GRO", "rmem_max"];
    assert_says(&report, &phrases);
    assert!(healthy, "{report}");
}

#[test]
fn a_port_held_on_every_address_fails_with_its_remedy() {
    let (_socket, port) = bound("0.0.0.0");
    let (healthy, report) = doctor(&["--port", &port]);
    assert_says(&report, &["on every IPv4 address", "FAIL", "--port", "rmem_max"]);
    assert!(!healthy);
}

#[test]
fn a_taken_address_fails() {
    let (_socket, port) = bound("127.0.0.1");
    let (healthy, report) = doctor(&["--addr", "127.0.0.1", "--port", &port, "--no-gso"]);
    assert_says(&report, &["FAIL  another process has bound", "GSO is switched off"]);
    assert!(!healthy);
}

#[test]
fn the_capture_and_statistics_of_an_earlier_run_are_left_alone() {
    let files = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    let [pcap, stats] = files.each_ref().map(|file| file.path().to_str().unwrap());
    files.iter().for_each(|file| std::fs::write(file, "evidence").unwrap());
    let (_socket, port) = bound("127.0.0.1");
    let (healthy, report) = doctor(&["--port", &port, "--pcap", pcap, "--stats", stats]);
    assert!(healthy, "{report}");
    assert_eq!(files.map(|file| std::fs::read(file).unwrap()), [b"evidence"; 2]);
}
