//! `examples/rc_pingpong.rs` against the stock `ibv_rc_pingpong`, and against itself.

use std::process::Command;

use softib_interop::Family::{V4, V6};
use softib_interop::Host::{self, Loopback, Rxe, Softib};
use softib_interop::{Process, free_port, staged, unprivileged};

#[test]
#[ignore = "needs tests/interop/run"]
fn calls_rxe() {
    for family in [V4, V6] {
        play((Rxe(family), stock), (Softib(family), example), Rxe(V4));
    }
}

#[test]
#[ignore = "needs tests/interop/run"]
fn answers_rxe() {
    for family in [V4, V6] {
        play((Softib(family), example), (Rxe(family), stock), Softib(family));
    }
}

#[test]
#[ignore = "needs tests/interop/run"]
fn on_loopback() {
    play((Loopback, example), (Loopback, example), Loopback);
}

#[test]
#[ignore = "needs tests/interop/run"]
fn with_the_stock_program_on_loopback() {
    play((Loopback, stock), (Loopback, example), Loopback);
    play((Loopback, example), (Loopback, stock), Loopback);
}

type Player = (Host, fn(Host) -> Command);

/// `handshake` is where the server listens for TCP.
fn play(server: Player, client: Player, handshake: Host) {
    let port = free_port();
    let command = |(host, program): Player| {
        let mut command = program(host);
        command.args(["-s", "10001", "-n", "200", "-p", &port.to_string()]);
        command
    };
    let mut serving = Process::spawn(&mut command(server));
    server.0.await_tcp_listener(&mut serving, port);
    let mut calling = Process::spawn(command(client).arg(handshake.addr().to_string()));
    for output in [calling.finish(), serving.finish()] {
        assert!(output.contains("4000400 bytes in") && !output.contains("invalid data"));
    }
}

fn example(host: Host) -> Command {
    let mut command = unprivileged(staged("rc_pingpong"));
    if host != Loopback {
        command.arg("--addr").arg(host.addr().to_string());
    }
    command
}

fn stock(host: Host) -> Command {
    let mut command = host.command("ibv_rc_pingpong");
    command.args(["-c", "-g", &host.gid_index().to_string()]);
    command
}
