//! One end of an RC connection on the Rust verbs API, which does what its input says:
//! `softib_puppet ADDR`. [`softib_interop::puppet`] describes the commands.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use softib::verbs::{AckTimeout, AddressVector, Capacity, CompletionQueue, MemoryRegion};
use softib::verbs::{QpAttributes, QpChange, QpType, QueuePair, RecvRequest, Retries, RnrTimer};
use softib::verbs::{SendOp, SendRequest, Trailer};
use softib::{Access, Config, Device, Immediate, Key, Mtu, Psn, Qpn, Remote};
use softib_interop::PATIENCE;
use softib_interop::puppet::{MEMORY_SIZE, hash, pattern};

const DEPTH: u32 = 512;

fn main() -> Result<()> {
    let mut config = Config::from_env()?;
    config.addr = Some(std::env::args().nth(1).context("no address")?.parse()?);
    let pd = Device::with_config(config)?.alloc_pd()?;
    let memory = pd.alloc(MEMORY_SIZE, Access::LOCAL_WRITE | Access::REMOTE)?;
    let (mut qp, mut cq) = create(&memory)?;

    for line in std::io::stdin().lines() {
        let line = line?;
        let words: Vec<_> = line.split(' ').collect();
        let numbers: Vec<u64> = words.iter().filter_map(|word| word.parse().ok()).collect();
        match (words[0], &numbers[..]) {
            ("create", []) => {
                (qp, cq) = create(&memory)?;
                let Remote { addr, rkey } = memory.remote();
                print!("{} {addr} {}", qp.qpn().get(), rkey.0);
            }
            ("connect", settings) => connect(&qp, words[1].parse()?, settings.try_into()?)?,
            ("fill", &[seed]) => memory.write(0, &pattern(seed as u32))?,
            ("hash", &[offset, len]) => {
                print!("{}", hash(&memory.to_vec()[offset as usize..][..len as usize]));
            }
            ("recv", &[id, offset, len]) => {
                qp.post_recv(&RecvRequest { id, sges: &[memory.sge(offset..offset + len)] })?;
            }
            ("post", &[id, offset, len, opcode, addr, rkey, a, b]) => {
                let op = operation(opcode, Remote { addr, rkey: Key(rkey as u32) }, a, b)?;
                qp.post_send(&SendRequest::new(id, op, &[memory.sge(offset..offset + len)]))?;
            }
            ("poll", []) => {
                let done = cq.wait(PATIENCE / 2)?;
                let done = done.with_context(|| format!("no completion: {:?}", qp.counters()))?;
                print!("{} {} {}", done.id, done.status as u8, done.len);
                if let Trailer::Immediate(Immediate(value)) = done.trailer {
                    print!(" {value}");
                }
            }
            _ => bail!("what is `{line}`?"),
        }
        println!();
    }
    Ok(())
}

fn create(memory: &MemoryRegion) -> Result<(QueuePair, CompletionQueue)> {
    let cq = memory.pd().device().create_cq(2 * DEPTH)?;
    let capacity = Capacity { max_send_wr: DEPTH, max_recv_wr: DEPTH, ..Capacity::default() };
    Ok((memory.pd().queue_pair(QpType::Rc, &cq, &cq).capacity(capacity).create()?, cq))
}

/// Goes step by step, since [`QueuePair::connect`] would pick a first PSN of its own.
fn connect(qp: &QueuePair, peer: IpAddr, settings: [u64; 6]) -> Result<()> {
    let [qpn, psn, mtu, timeout, retry, rnr_retry] = settings;
    let mut attributes = QpAttributes::new(Mtu::from_bytes(mtu as u32).context("a bad MTU")?);
    attributes.address = AddressVector::new(peer.into());
    attributes.dest_qp = Qpn::truncate(qpn as u32);
    [attributes.sq_psn, attributes.rq_psn] = [Psn::truncate(psn as u32); 2];
    [attributes.max_rd_atomic, attributes.max_dest_rd_atomic] = [16; 2];
    attributes.access = Access::REMOTE;
    attributes.min_rnr_timer = RnrTimer::truncate(20);
    attributes.timeout = AckTimeout::truncate(timeout as u8);
    attributes.retry_count = Retries::truncate(retry as u8);
    attributes.rnr_retry = Retries::truncate(rnr_retry as u8);
    Ok(QpChange::steps_to_rts(QpType::Rc, &attributes)
        .iter()
        .try_for_each(|step| qp.modify(step))?)
}

fn operation(opcode: u64, remote: Remote, a: u64, b: u64) -> Result<SendOp> {
    let immediate = Immediate(a as u32);
    Ok(match opcode {
        0 => SendOp::Write(remote, None),
        1 => SendOp::Write(remote, Some(immediate)),
        2 => SendOp::SEND,
        3 => SendOp::Send(Trailer::Immediate(immediate)),
        4 => SendOp::Read(remote),
        5 => SendOp::CompareSwap { remote, compare: a, swap: b },
        6 => SendOp::FetchAdd(remote, a),
        _ => bail!("no opcode {opcode}"),
    })
}
