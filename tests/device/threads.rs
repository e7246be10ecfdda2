//! What may be shared between threads.

use std::thread;

use softib::cm;
use softib::verbs::*;

use crate::rig::*;

const fn shareable<T: Send + Sync + 'static>() {}

#[allow(dead_code, reason = "Rust 1.88 does not count a use in an unnamed constant")]
const _: () = {
    shareable::<(Device, Config, Error, cm::Id, cm::Event, cm::Error)>();
    shareable::<(ProtectionDomain, CompletionQueue, SharedReceiveQueue, MemoryWindow)>();
    shareable::<(QueuePairBuilder, QueuePair, MemoryRegion, MemoryRegion<RawMemory>)>();
    #[cfg(feature = "tokio")]
    shareable::<(softib::Connection, softib::Listener, softib::Socket, softib::Message)>();
};

#[test]
fn threads_post_to_one_queue_pair() {
    let rig = Rig::new();
    let ((qp, _peer), target) = (rig.connect(&rig, QpType::Rc), rig.pd.alloc(4, ALL).unwrap());
    let write = |n: u8| {
        let op = SendOp::Write(target.remote().offset(n.into()), None);
        qp.post_send(&SendRequest::inline(0, op, &[n + 1])).unwrap();
    };
    thread::scope(|scope| (0..4).for_each(|n| drop(scope.spawn(move || write(n)))));
    rig.expect_successes(4);
    assert_eq!(target.to_vec(), [1, 2, 3, 4]);
}
