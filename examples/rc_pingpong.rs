//! The peer of rdma-core's `ibv_rc_pingpong`, on the verbs API.
//!
//! ```text
//! cargo run --example rc_pingpong -- --addr 192.0.2.1     # the server
//! ibv_rc_pingpong -g 1 192.0.2.1                          # a client on rxe or a NIC
//! ```
//!
//! Either may be the server, and the example also plays against itself. Both ends need the same
//! size, count and MTU, since the handshake carries none of them.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use softib::verbs::{CompletionQueue, MemoryRegion, QpType, QueuePair};
use softib::verbs::{RecvRequest, SendOp, SendRequest};
use softib::{Access, Config, ConnectOptions, Device, Endpoint, Gid, Mtu, Psn, Qpn, Status};

const PATIENCE: Duration = Duration::from_secs(30);

/// Plays ping-pong over RC with ibv_rc_pingpong, or with itself
#[derive(Parser)]
struct Args {
    /// The server to call; without one, wait for a client
    server: Option<String>,
    /// The device's address; without one, only this machine is in reach
    #[arg(long, value_name = "IP")]
    addr: Option<IpAddr>,
    /// The TCP port of the handshake
    #[arg(short, long, default_value_t = 18515)]
    port: u16,
    /// Bytes in a message
    #[arg(short, long, default_value_t = 4096, value_parser = clap::value_parser!(u32).range(..=1 << 31))]
    size: u32,
    /// Round trips
    #[arg(short = 'n', long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    iters: u32,
    /// The path MTU
    #[arg(short, long, default_value = "1024", value_parser = parse_mtu)]
    mtu: Mtu,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut config = Config::from_env()?;
    config.addr = args.addr.or(config.addr);
    let device = Device::with_config(config)?;
    ensure!(args.mtu <= device.mtu(), "the device's MTU is only {}", device.mtu());

    let player = Player::new(&device, &args)?;
    match &args.server {
        Some(server) => call((server, args.port), &player.qp)?,
        None => {
            let addr = device.config().addr.unwrap_or(Ipv4Addr::LOCALHOST.into());
            answer((addr, args.port), &player.qp)?;
        }
    }

    // The client sends the even messages, and the server the odd ones.
    let start = Instant::now();
    let parity = u64::from(args.server.is_none());
    for number in 0..2 * u64::from(args.iters) {
        if number % 2 == parity { player.send(number)? } else { player.receive(number)? }
    }

    let (seconds, iters) = (start.elapsed().as_secs_f64(), args.iters);
    let bytes = 2 * u64::from(args.size) * u64::from(iters);
    println!(
        "{bytes} bytes in {seconds:.2} seconds = {:.2} Mbit/sec",
        bytes as f64 * 8e-6 / seconds
    );
    println!(
        "{iters} iters in {seconds:.2} seconds = {:.2} usec/iter",
        seconds * 1e6 / f64::from(iters)
    );
    Ok(())
}

struct Player {
    qp: QueuePair,
    sends: CompletionQueue,
    receives: CompletionQueue,
    outbox: MemoryRegion,
    inbox: MemoryRegion,
}

impl Player {
    fn new(device: &Device, args: &Args) -> Result<Self> {
        let (pd, sends, receives) =
            (device.alloc_pd()?, device.create_cq(1)?, device.create_cq(1)?);
        let qp = pd.queue_pair(QpType::Rc, &sends, &receives).mtu(args.mtu).create()?;
        let outbox = pd.alloc(args.size as usize, Access::empty())?;
        let inbox = pd.alloc(args.size as usize, Access::LOCAL_WRITE)?;
        let player = Self { qp, sends, receives, outbox, inbox };
        player.qp.init()?;
        player.post_receive()?;
        Ok(player)
    }

    fn send(&self, number: u64) -> Result<()> {
        self.outbox.write(0, &message(number, self.outbox.len()))?;
        let sges = [self.outbox.sge(0..self.outbox.len())];
        self.qp.post_send(&SendRequest::new(number, SendOp::SEND, &sges))?;
        complete(&self.sends).map(drop)
    }

    fn receive(&self, number: u64) -> Result<()> {
        let (len, size) = (complete(&self.receives)?, self.inbox.len());
        ensure!(len == size, "the peer's messages have {len} bytes, not {size}");

        // `ibv_rc_pingpong` has one buffer for both directions, so it returns what it got last.
        // Before that it holds 0x7b, and with `-c` a zero at the start of each page.
        let bytes = self.inbox.to_vec();
        let from_stock = match number {
            0 => bytes.iter().enumerate().all(|(i, &b)| b == 0x7b || (b == 0 && i % PAGE == 0)),
            _ => bytes == message(number - 1, size),
        };
        ensure!(from_stock || bytes == message(number, size), "invalid data in message {number}");
        self.post_receive()
    }

    fn post_receive(&self) -> Result<()> {
        Ok(self
            .qp
            .post_recv(&RecvRequest { id: 0, sges: &[self.inbox.sge(0..self.inbox.len())] })?)
    }
}

const PAGE: usize = 4096;

/// Differs from the messages near it. Each page starts with the zero that `ibv_rc_pingpong -c` wants.
fn message(number: u64, size: u64) -> Vec<u8> {
    (0..size).map(|i| if i % PAGE as u64 == 0 { 0 } else { ((i + number) % 251) as u8 }).collect()
}

/// Waits for a request to succeed, and returns the length of its message.
fn complete(cq: &CompletionQueue) -> Result<u64> {
    let completion = cq.wait(PATIENCE)?.context("the peer went silent")?;
    ensure!(
        completion.status == Status::Success,
        "{} failed: {}",
        completion.kind,
        completion.status
    );
    Ok(completion.len.into())
}

/// The client's half of the handshake.
fn call(server: (&str, u16), qp: &QueuePair) -> Result<()> {
    let mut tcp = TcpStream::connect(server).with_context(|| format!("cannot call {server:?}"))?;
    tell(&mut tcp, qp.endpoint())?;
    connect(&mut tcp, qp)?;
    Ok(tcp.write_all(DONE)?)
}

/// The server's half. Its queue pair is ready before the client learns of it.
fn answer(addr: (IpAddr, u16), qp: &QueuePair) -> Result<()> {
    let listener = TcpListener::bind(addr).with_context(|| format!("cannot listen on {addr:?}"))?;
    let (mut tcp, _) = listener.accept()?;
    connect(&mut tcp, qp)?;
    tell(&mut tcp, qp.endpoint())?;
    tcp.read_exact(&mut [0; DONE.len()]).context("the client gave up")
}

const DONE: &[u8] = b"done\0";

/// `LID:QPN:PSN:GID` in hexadecimal, and a zero byte.
const ADDRESS_LEN: usize = 4 + 1 + 6 + 1 + 6 + 1 + 32 + 1;

fn tell(tcp: &mut TcpStream, Endpoint { gid, qpn, psn, .. }: Endpoint) -> Result<()> {
    let (qpn, psn, gid) = (qpn.get(), psn.get(), u128::from_be_bytes(gid.0));
    Ok(tcp.write_all(format!("0000:{qpn:06x}:{psn:06x}:{gid:032x}\0").as_bytes())?)
}

/// Reads the peer's address and connects to it.
fn connect(tcp: &mut TcpStream, qp: &QueuePair) -> Result<()> {
    let mut text = [0; ADDRESS_LEN];
    tcp.set_read_timeout(Some(PATIENCE))?;
    tcp.read_exact(&mut text).context("the peer sent no address")?;
    let peer =
        parse_address(&text, qp.endpoint().mtu).context("the peer's address is malformed")?;
    ensure!(peer.gid != Gid([0; 16]), "the peer has no GID: give ibv_rc_pingpong `-g INDEX`");
    println!("  local address:  {}\n  remote address: {peer}", qp.endpoint());
    Ok(qp.connect(peer, &ConnectOptions::default())?)
}

fn parse_address(text: &[u8], mtu: Mtu) -> Option<Endpoint> {
    let mut fields = str::from_utf8(text).ok()?.strip_suffix('\0')?.split(':').skip(1);
    let qpn = Qpn::new(u32::from_str_radix(fields.next()?, 16).ok()?)?;
    let psn = Psn::new(u32::from_str_radix(fields.next()?, 16).ok()?)?;
    let gid = Gid(u128::from_str_radix(fields.next()?, 16).ok()?.to_be_bytes());
    Some(Endpoint::new(gid, qpn, psn, mtu))
}

fn parse_mtu(text: &str) -> Result<Mtu> {
    Mtu::from_bytes(text.parse()?).context("a path MTU is 256, 512, 1024, 2048 or 4096")
}
