//! RC between softib's Rust API and rxe: both roles, both IP versions, two MTUs, every link.

mod pair;

use pair::{Op, Pair, Retries, Setup, Status};
use softib_interop::{Cable, Family, Host, PATIENCE, wait_for};

macro_rules! setups {
    ($($name:ident: $requester:ident to $responder:ident, $family:ident, $mtu:literal;)*) => {$(
        mod $name {
            use super::*;
            const SETUP: Setup = Setup {
                requester: Host::$requester(Family::$family),
                responder: Host::$responder(Family::$family),
                mtu: $mtu,
            };
            setups!(@tests clean_link lossy_link lost_empty_read receiver_not_ready bad_rkey retries_run_out);
        }
    )*};
    (@tests $($test:ident)*) => {$(
        #[test]
        #[ignore = "needs tests/interop/run"]
        fn $test() {
            super::$test(SETUP);
        }
    )*};
}

setups! {
    to_rxe_ipv4_1024: Softib to Rxe, V4, 1024;
    to_rxe_ipv4_4096: Softib to Rxe, V4, 4096;
    to_rxe_ipv6_1024: Softib to Rxe, V6, 1024;
    to_rxe_ipv6_4096: Softib to Rxe, V6, 4096;
    from_rxe_ipv4_1024: Rxe to Softib, V4, 1024;
    from_rxe_ipv4_4096: Rxe to Softib, V4, 4096;
    from_rxe_ipv6_1024: Rxe to Softib, V6, 1024;
    from_rxe_ipv6_4096: Rxe to Softib, V6, 4096;
    raw_to_rxe_in_a_vlan: Raw to Rxe, V4Vlan, 4096;
    raw_from_rxe_ipv6: Rxe to Raw, V6, 1024;
    tap_from_rxe_ipv4: Rxe to Tap, V4, 4096;
}

/// An Acknowledge whose syndrome says RNR. Offsets are in bits from the UDP header.
const RNR_NAK: &str = "@th,64,8 0x11 @th,160,3 1";

fn clean_link(setup: Setup) {
    let cable = Cable::clean();
    let full = format!("udp length > {}", setup.mtu);
    cable.count("requests", setup.requester, &full);
    cable.count("responses", setup.responder, &full);
    every_operation(setup, Retries::PATIENT);
    // The MTU and the link are the ones that this test is named after.
    assert!(cable.packets("requests") > 0 && cable.packets("responses") > 0);
}

fn lossy_link(setup: Setup) {
    let cable = Cable::clean();
    for (name, sender) in [("requests", setup.requester), ("responses", setup.responder)] {
        cable.count("batches", sender, &format!("meta length > {}", setup.mtu + 128));
        cable.lose(name, sender, "numgen random mod 100 < 2");
    }
    every_operation(setup, Retries::brisk(setup.requester));

    // Over 800 packets go each way, so one run in ten million loses none.
    let (requests, responses) = (cable.packets("requests"), cable.packets("responses"));
    println!("lost {requests} requests and {responses} responses");
    assert!(requests > 0 && responses > 0);
    assert_eq!(cable.packets("batches"), 0, "loss must strike single packets, not GSO batches");
}

fn every_operation(setup: Setup, retries: Retries) {
    let mut pair = Pair::connect(setup, retries);
    let mtu = setup.mtu;
    let sizes = [1, 2, 3, mtu - 1, mtu, mtu + 1, 2 * mtu, 3 * mtu + 5, 65_537, (1 << 20) + 3];
    let transfers = [Op::Send, Op::SendImm, Op::Write, Op::WriteImm, Op::Read];
    // By themselves, as rxe fails to repeat a READ when just one of it and the newest READ or
    // WRITE is empty.
    pair.run(transfers.map(|op| (op, 0)));
    for op in transfers {
        pair.run(sizes.map(|size| (op, size)));
    }

    // All atomics meet in one word, so one that is repeated or skipped spoils every later result.
    let atomics = [Op::FetchAdd, Op::SwapHit, Op::FetchAdd, Op::SwapMiss].map(|op| (op, 8));
    pair.run(atomics.into_iter().cycle().take(400));

    let small = sizes[..8].iter().flat_map(|&size| transfers.map(|op| (op, size)));
    pair.run(small.zip(atomics.into_iter().cycle()).flat_map(<[_; 2]>::from));
}

/// rxe ignores a repeated READ of no bytes, unless its rkey is 0.
fn lost_empty_read(setup: Setup) {
    let mut pair = Pair::connect(setup, Retries::brisk(setup.requester));
    let cable = Cable::clean();
    cable.lose("lost", setup.responder, "numgen inc mod 1000 0");
    pair.run([(Op::Read, 0)]);
    assert_eq!(cable.packets("lost"), 1);
}

fn receiver_not_ready(setup: Setup) {
    let mut pair = Pair::connect(setup, Retries::PATIENT);
    for op in [Op::Send, Op::WriteImm] {
        let cable = Cable::clean();
        cable.count("naks", setup.responder, RNR_NAK);
        let request = pair.plan(op, 2 * setup.mtu + 1);
        pair.post(&request);
        // An rnr_retry of 7 means for ever.
        wait_for("ten RNR NAKs", PATIENCE, || (cable.packets("naks") >= 10).then_some(()));
        pair.post_receive(&request);
        pair.expect_success(&request);
        pair.check_memory();
    }

    let cable = Cable::clean();
    cable.count("naks", setup.responder, RNR_NAK);
    pair.reconnect(Retries { rnr_retry: 2, ..Retries::PATIENT });
    let request = pair.plan(Op::Send, 64);
    pair.post(&request);
    pair.expect_failure(&request, Status::RnrRetryExceeded);
    assert_eq!(cable.packets("naks"), 3);
}

fn bad_rkey(setup: Setup) {
    let mut pair = Pair::connect(setup, Retries::PATIENT);
    for (op, size) in [(Op::Write, 2 * setup.mtu + 1), (Op::Read, 64), (Op::FetchAdd, 8)] {
        pair.run([(op, size)]);
        let mut request = pair.plan(op, size);
        request.rkey ^= 1;
        pair.post(&request);
        pair.expect_failure(&request, Status::RemoteAccess);
        pair.reconnect(Retries::PATIENT);
    }
}

fn retries_run_out(setup: Setup) {
    let mut pair = Pair::connect(setup, Retries::PATIENT);
    for (op, size) in [(Op::Write, 64), (Op::Read, 2 * setup.mtu)] {
        pair.reconnect(Retries { timeout: 13, retry: 3, ..Retries::PATIENT });
        let cable = Cable::clean();
        cable.lose("attempts", setup.requester, "");
        let request = pair.plan(op, size);
        pair.post(&request);
        pair.expect_failure(&request, Status::RetryExceeded);
        assert_eq!(cable.packets("attempts"), 4, "{op:?}");
    }
}
