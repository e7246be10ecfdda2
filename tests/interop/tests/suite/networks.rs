//! The Ethernet links and shared addresses, beside rxe. `rc` and `programs` run on those links too.

use std::net::UdpSocket;
use std::process::Command;

use softib_interop::Family::{V4, V4Vlan, V6};
use softib_interop::Host::{self, Raw, Rxe, Softib, Tap};
use softib_interop::{Cable, PATIENCE, Process, free_port, staged, unprivileged, wait_for};

#[test]
#[ignore = "needs tests/interop/run"]
fn rxe_reaches_two_servers_on_one_address_and_each_survives_the_other() {
    for victim in [0, 1] {
        let mut pairs: Vec<_> = (0..2).map(|_| ping_for_ever(Softib(V4), Rxe(V4))).collect();
        pairs.iter().for_each(|(_, client)| await_more_pings(client));
        let (mut server, _client) = pairs.remove(victim);
        run(&format!("kill -9 {}", server.id()));
        assert!(!server.wait().success());

        // A newcomer takes the free seat.
        pairs.push(ping_for_ever(Softib(V4), Rxe(V4)));
        pairs.iter().for_each(|(_, client)| await_more_pings(client));
    }
}

#[test]
#[ignore = "needs tests/interop/run"]
fn an_ethernet_link_reaches_rxe_while_udp_4791_is_taken() {
    let _as_the_kernel_would = UdpSocket::bind("0.0.0.0:4791").unwrap();
    await_more_pings(&ping_for_ever(Raw(V4), Rxe(V4)).1);
}

#[test]
#[ignore = "needs tests/interop/run"]
fn frames_to_rxe_have_their_priority_and_a_source_port_for_each_qp() {
    let (cable, port) = (Cable::clean(), free_port());
    cable.count("frames", Raw(V4Vlan), "");
    cable.count("tagged", Raw(V4Vlan), "vlan id 5 vlan pcp 3 udp sport 49152-65535");
    run("nft add set bridge cable ports { typeof udp sport; flags dynamic; }");
    run("nft add rule bridge cable softib udp dport 4791 add @ports { udp sport }");
    let perftest = |host: Host| {
        let mut command = host.command("ib_write_bw");
        command.args(format!("-F -q 4 -n 20 -x {} -p {port}", host.gid_index()).split(' '));
        command
    };
    let mut server = Process::spawn(&mut perftest(Rxe(V4Vlan)));
    Rxe(V4).await_tcp_listener(&mut server, port);
    Process::spawn(perftest(Raw(V4Vlan)).arg(Rxe(V4).addr().to_string())).finish();
    server.finish();

    assert!(cable.packets("frames") > 0 && cable.packets("tagged") == cable.packets("frames"));
    let ports = run("nft list set bridge cable ports");
    assert_eq!(ports.split_once("elements").unwrap().1.split(',').count(), 4, "{ports}");
}

/// A UDP socket does not show the IPv4 ID, so only an Ethernet link can tell that it has changed.
#[test]
#[ignore = "needs tests/interop/run"]
fn an_ethernet_link_checks_the_whole_icrc_of_rxe() {
    let cable = Cable::clean();
    cable.count("changed", Rxe(V4), "ip id set 7");
    let (mut server, _client) = ping_for_ever(Raw(V4), Rxe(V4));
    server.wait_until_it_says("the ICRC is");
}

#[test]
#[ignore = "needs tests/interop/run"]
fn frames_for_another_network_go_to_rxes_host_as_the_gateway() {
    // The guest answers no ARP for the address of its VLAN here, so only the gateway leads there.
    let guest = |line: &str| Process::spawn(Rxe(V4).command("sh").args(["-c", line])).finish();
    guest("echo 1 > /proc/sys/net/ipv4/conf/eth0/arp_ignore");
    let _restore = Finally(|| drop(guest("echo 0 > /proc/sys/net/ipv4/conf/eth0/arp_ignore")));
    let cable = Cable::clean();
    cable.count("routed", Raw(V4), &format!("ip daddr {}", Rxe(V4Vlan).addr()));
    let mut client = rping(Raw(V4), "-c", Rxe(V4Vlan), free_port());
    let _client =
        Process::spawn(client.env("SOFTIB_LINK", format!("raw:raw0,gateway={}", Rxe(V4).addr())));
    wait_for("a packet by way of the gateway", PATIENCE, || {
        (cable.packets("routed") > 0).then_some(())
    });
}

#[test]
#[ignore = "needs tests/interop/run"]
fn a_device_on_an_ethernet_link_answers_the_ping_of_rxes_host() {
    for host in [Raw(V4), Tap(V6)] {
        let (_server, _) = serve(host);
        let mut ping = Rxe(V4).command("busybox");
        Process::spawn(ping.args(["ping", "-c", "1", "-W", "30", &host.addr().to_string()]))
            .finish();
    }
}

#[test]
#[ignore = "needs tests/interop/run"]
fn a_device_that_closes_waits_to_learn_the_mac_of_rxe() {
    use softib::verbs::{AddressVector, Destination, QKey, QpType, SendOp, SendRequest};
    let cable = Cable::clean();
    cable.count("datagrams", Raw(V4), "");
    let mut config = softib::Config::default();
    (config.addr, config.link) = (Some(Raw(V4).addr()), "raw:raw0".parse().unwrap());
    let address = AddressVector::new(Rxe(V4).addr().into());
    let to = Destination { address, qpn: softib::Qpn::truncate(0x99), qkey: QKey(1) };
    {
        let pd = softib::Device::with_config(config).unwrap().alloc_pd().unwrap();
        let cq = pd.device().create_cq(1).unwrap();
        let qp = pd.queue_pair(QpType::Ud, &cq, &cq).create().unwrap();
        qp.listen(QKey(1)).unwrap();
        qp.post_send(&SendRequest::inline(0, SendOp::SEND, b"last words").to(to)).unwrap();
    }
    wait_for("the datagram", PATIENCE, || (cable.packets("datagrams") == 1).then_some(()));
}

/// Linux hands a packet socket the UDP link's batches in one piece.
#[test]
#[ignore = "needs tests/interop/run"]
fn beside_rxe_the_links_reach_each_other() {
    run("ip link set lab0 gso_max_segs 65535");
    let _restore = Finally(|| drop(run("ip link set lab0 gso_max_segs 1")));
    for (server, client) in [(Raw(V4), Softib(V4)), (Softib(V6), Raw(V6)), (Tap(V4), Raw(V4))] {
        await_more_pings(&ping_for_ever(server, client).1);
    }
}

#[test]
#[ignore = "needs tests/interop/run"]
fn beside_rxe_an_ethernet_link_that_cannot_open_says_why() {
    let refusal = |command: &mut Command| {
        let mut process = Process::spawn(command);
        assert!(!process.wait().success());
        process.output()
    };
    let doctor = |link, addr: Host| {
        let mut command = unprivileged(staged("softib"));
        refusal(command.args(["doctor", "--link", link, "--addr", &addr.addr().to_string()]))
    };
    assert!(doctor("raw:raw0", Raw(V4)).contains("needs the capability CAP_NET_RAW"));
    assert!(doctor("tap:raw0", Raw(V4)).contains("raw0 is not a TAP"));
    assert!(doctor("tap:tap0", Softib(V4)).contains("give an unused address"));
    let _holders = [serve(Raw(V4)), serve(Tap(V4))];
    assert!(doctor("tap:tap0", Tap(V6)).contains("another program has the TAP"));
    assert!(refusal(&mut Raw(V4).command("ibv_devinfo")).contains("cannot be shared"));
}

fn serve(host: Host) -> (Process, u16) {
    let port = free_port();
    let mut server = Process::spawn(&mut rping(host, "-s", host, port));
    host.await_cm_listener(&mut server, port);
    (server, port)
}

/// A server and its client.
fn ping_for_ever(server: Host, client: Host) -> (Process, Process) {
    let (process, port) = serve(server);
    (process, Process::spawn(&mut rping(client, "-c", server, port)))
}

fn rping(host: Host, role: &str, server: Host, port: u16) -> Command {
    let mut command = host.command("stdbuf");
    command.args(["-oL", "rping", role, "-V", "-S", "9000", "-p", &port.to_string(), "-a"]);
    command.arg(server.addr().to_string()).args((role == "-c").then_some("-v"));
    command
}

fn await_more_pings(client: &Process) {
    let pings = || client.output().matches("ping data").count();
    let goal = pings() + 30;
    wait_for("more pings", PATIENCE, || (pings() >= goal).then_some(()));
    assert!(!client.output().contains("data mismatch"));
}

fn run(line: &str) -> String {
    let mut words = line.split(' ');
    Process::spawn(Command::new(words.next().unwrap()).args(words)).finish()
}

/// Puts the lab back as it was, even if the test fails.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}
