//! Objects may be dropped in any order, at any moment.

use std::any::Any;

use softib::verbs::*;

use crate::rig::*;

#[test]
fn dropping_everything_in_mid_transfer_in_any_order_frees_the_address() {
    let (peer, port) = (Rig::new(), Config::default().port);
    let remote = peer.filled(1 << 20);
    for seed in 0..30 {
        let rig = Rig::new();
        let (addr, region) = (rig.device.addr(), rig.filled(1 << 20));
        let (qp, _far_end) = rig.connect(&peer, QpType::Rc);
        let (srq, window) =
            (rig.pd.create_srq(4, 1).unwrap(), rig.pd.alloc_window(WindowType::Two).unwrap());
        let sharing = rig.pd.queue_pair(QpType::Ud, &rig.cq, &rig.cq).srq(&srq).create().unwrap();
        let binding = Binding {
            rkey: window.key().next_tag(),
            region: region.key(),
            addr: 0,
            len: 8,
            access: Access::REMOTE,
            zero_based: false,
        };
        for op in [
            SendOp::Bind(binding),
            SendOp::Read(remote.remote()),
            SendOp::Write(remote.remote(), None),
        ] {
            qp.post_send(&SendRequest::new(0, op, &whole(&region))).unwrap();
        }

        let Rig { device, pd, cq } = rig;
        let mut objects: Vec<Box<dyn Any>> = vec![
            Box::new(device),
            Box::new(pd),
            Box::new(cq),
            Box::new(region),
            Box::new(qp),
            Box::new(srq),
            Box::new(window),
            Box::new(sharing),
        ];
        fastrand::Rng::with_seed(seed).shuffle(&mut objects);
        drop(objects);
        std::net::UdpSocket::bind((addr, port)).expect("the device has closed");
    }
}

#[test]
fn a_request_whose_region_has_been_dropped_fails() {
    let (a, b) = (Rig::new(), Rig::new());
    let (qp, _peer) = a.connect(&b, QpType::Rc);
    let sges = whole(&a.filled(8));
    qp.post_send(&SendRequest::new(0, SendOp::SEND, &sges)).unwrap();
    assert_eq!(a.next().status, Status::LocalProtection);
}

#[test]
fn objects_of_two_devices_do_not_mix() {
    let (a, b) = (Rig::new(), Rig::new());
    assert!(matches!(a.pd.queue_pair(QpType::Rc, &a.cq, &b.cq).create(), Err(Error::OtherDevice)));
}

#[test]
fn a_copy_outside_a_region_is_refused() {
    let region = Rig::new().filled(8);
    assert!(matches!(region.write(1, &[0; 8]), Err(Error::OutsideRegion { .. })));
    assert!(matches!(region.read(u64::MAX, &mut [0; 2]), Err(Error::OutsideRegion { .. })));
}

#[test]
fn a_region_ends_where_it_was_registered_to_and_not_with_its_buffer() {
    let region = Rig::new().pd.register(Buffer::from(vec![1, 2, 3]), 0, 2, ALL).unwrap();
    assert_eq!(region.to_vec(), [1, 2]);
    assert!(matches!(region.read(2, &mut [0]), Err(Error::OutsideRegion { .. })));
}
