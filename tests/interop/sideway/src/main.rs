//! Connects a queue pair to another, and checks a WRITE, a READ, an atomic and a SEND.

use std::error::Error;
use std::sync::Arc;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::{AddressHandleAttribute, Gid};
use sideway::ibverbs::completion::{GenericCompletionQueue, WorkCompletionStatus};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::device_context::Mtu;
use sideway::ibverbs::queue_pair::{
    PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SetScatterGatherEntry,
    WorkRequestFlags,
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Words in each part of the memory: several packets' worth.
const PART: usize = 1000;
const BYTES: u32 = 8 * PART as u32;

fn main() -> Result {
    let devices = DeviceList::new()?;
    let context = devices.iter().next().ok_or("no device")?.open()?;
    let (pd, gid) = (context.alloc_pd()?, context.query_gid(1, 1)?);
    let cq = context.create_cq_builder().setup_cqe(8).build_ex()?;

    let source: [u64; PART] = std::array::from_fn(|n| n as u64 * 0x0101_0101 + 7);
    let mut memory = vec![source, [0; PART], [0; PART], [0; PART], [0; PART]];
    let start = memory.as_mut_ptr() as usize;
    let [from, written, read, received, old] =
        [0, 1, 2, 3, 4].map(|n| (start + n * 8 * PART) as u64);
    // SAFETY: `memory` outlives the region, and is not touched until all work is complete.
    let region = unsafe { pd.reg_mr(start, size_of_val(&memory[..]), rights())? };
    let (lkey, rkey) = (region.lkey(), region.rkey());

    let mut builder = pd.create_qp_builder();
    let handle = GenericCompletionQueue::from(Arc::clone(&cq));
    builder.setup_send_cq(handle.clone()).setup_recv_cq(handle);
    let (mut near, mut far) = (builder.build_ex()?, builder.build_ex()?);
    connect(&mut near, &gid, far.qp_number())?;
    connect(&mut far, &gid, near.qp_number())?;

    let (mut receives, mut sends) = (far.start_post_recv(), near.start_post_send());
    let signaled = WorkRequestFlags::Signaled;
    // SAFETY: each range is within the region.
    unsafe {
        receives.construct_wr(0).setup_sge(lkey, received, BYTES);
        sends.construct_wr(1, signaled).setup_write(rkey, written).setup_sge(lkey, from, BYTES);
        sends.construct_wr(2, signaled).setup_read(rkey, written).setup_sge(lkey, read, BYTES);
        sends
            .construct_wr(3, signaled)
            .setup_atomic_fetch_add(rkey, old + 8, 5)
            .setup_sge(lkey, old, 8);
        sends.construct_wr(4, signaled).setup_send().setup_sge(lkey, from, BYTES);
    }
    receives.post()?;
    sends.post()?;

    let mut completions = 0;
    while completions < 5 {
        for completion in cq.start_poll().into_iter().flatten() {
            assert_eq!(completion.status(), WorkCompletionStatus::Success as u32);
            completions += 1;
        }
    }
    assert!(memory[1..4] == [source; 3], "the wrong bytes arrived");
    assert_eq!(memory[4][..2], [0, 5]);
    println!("all four operations moved the right bytes");
    Ok(())
}

fn rights() -> AccessFlags {
    AccessFlags::LocalWrite
        | AccessFlags::RemoteWrite
        | AccessFlags::RemoteRead
        | AccessFlags::RemoteAtomic
}

fn connect(qp: &mut impl QueuePair, gid: &Gid, peer: u32) -> Result {
    let mut path = AddressHandleAttribute::new();
    path.setup_port(1).setup_grh_src_gid_index(1).setup_grh_dest_gid(gid).setup_grh_hop_limit(64);
    let [mut init, mut rtr, mut rts] = [(); 3].map(|()| QueuePairAttribute::new());
    init.setup_state(QueuePairState::Init)
        .setup_pkey_index(0)
        .setup_port(1)
        .setup_access_flags(rights());
    rtr.setup_state(QueuePairState::ReadyToReceive).setup_path_mtu(Mtu::Mtu1024);
    rtr.setup_address_vector(&path).setup_dest_qp_num(peer).setup_rq_psn(0);
    rtr.setup_max_dest_read_atomic(4).setup_min_rnr_timer(12);
    rts.setup_state(QueuePairState::ReadyToSend).setup_sq_psn(0).setup_max_read_atomic(4);
    rts.setup_timeout(14).setup_retry_cnt(7).setup_rnr_retry(7);
    Ok([init, rtr, rts].iter().try_for_each(|step| qp.modify(step))?)
}
