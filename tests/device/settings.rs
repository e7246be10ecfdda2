//! Explanations and profiles, as a Rust program meets them.

use softib::verbs::*;
use softib::{Key, Lid, LinkLayer, Mtu, Remote};

use crate::rig::*;

#[test]
fn a_quiet_device_still_keeps_its_explanations() {
    let [here, there] = [(); 2].map(|()| Rig::with(|config| config.quiet = true));
    let (a, _b) = here.connect(&there, QpType::Rc);
    let (source, target) = (here.filled(8), Remote { addr: 0, rkey: Key(0x1234_5678) });
    a.post_send(&SendRequest::new(1, SendOp::Write(target, None), &whole(&source))).unwrap();
    assert_eq!(here.next().status, Status::RemoteAccess);

    for (rig, expected) in [(here, "remote access error"), (there, "key 0x12345678 is unknown")] {
        let said = rig.device.explanations().unwrap();
        assert!(matches!(&said[..], [only] if only.contains(expected)), "{said:?}");
    }
}

#[test]
fn a_profile_sets_the_limits_the_mtu_and_the_link_layer() {
    let rig = Rig::with(|config| {
        config.profile.limits.max_qp = 1;
        (config.profile.max_mtu, config.profile.link_layer) = (Mtu::Mtu512, LinkLayer::Infiniband);
    });
    assert_eq!(rig.device.mtu(), Mtu::Mtu512);
    assert_eq!(rig.device.lid().map(Lid::addr), Some(rig.device.addr()));

    let _first = rig.queue_pair(QpType::Rc);
    let second = rig.pd.queue_pair(QpType::Rc, &rig.cq, &rig.cq).create();
    assert!(matches!(second, Err(Error::Refused(Refusal::TooMany { limit: 1, .. }))));
}
