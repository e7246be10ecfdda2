//! The transport and its link, joined: one step of progress, whichever thread takes it.

use std::collections::HashMap;
use std::sync::{Arc, Condvar};
use std::time::Duration;

use softib_transport::{Adapter, Completion, Counters, CqId, Event, Instant, Parting, buffer_cost};

use crate::diagnostics::Diagnostics;
use crate::error::IoContext;
use crate::link::faults::{self, FaultLayer};
use crate::link::{self, Link, Received, Seat};
use crate::{Config, Faults, Result};

/// A scheduler's hiccup must not use up a retry count, however short the timeout asked for.
const MIN_ACK_TIMEOUT: Duration = Duration::from_millis(8);
/// Long enough for a program on a busy core to see a message and reply.
const ACK_DELAY: Duration = Duration::from_micros(50);
/// More than 1 MiB in flight gains nothing, and makes a loss dearer.
const MAX_WINDOW: u64 = 256 * buffer_cost(4096);
/// How late a thread may wake for a paced packet without the rate falling short.
const PACING_SLACK: Duration = Duration::from_micros(500);
/// How often one step fills and flushes the link, before it looks at what has arrived.
const FLUSHES_PER_STEP: usize = 4;
/// After so long without a step, the answers that a timer waits for may be in the socket already.
const STALL: Duration = Duration::from_millis(1);
/// For how many steps after that a socket that never empties may put off the timers.
const CATCH_UP_STEPS: u32 = 2048;
/// How long a device that closes waits for the socket to take its last packets.
const LINGER: Duration = Duration::from_millis(400);

/// Who hears when an armed completion queue gets a completion.
pub(crate) struct Listeners {
    pub(crate) waiters: Arc<Condvar>,
    pub(crate) handler: Option<Box<dyn FnMut() + Send>>,
}

pub(crate) struct Engine {
    pub(crate) adapter: Adapter,
    pub(crate) link: Box<dyn Link>,
    faults: FaultLayer,
    pub(crate) diagnostics: Diagnostics,
    pub(crate) listeners: HashMap<CqId, Listeners>,
    pub(crate) event_handler: Option<Box<dyn FnMut(Event) + Send>>,
    pub(crate) cm_handler: Option<Box<dyn FnMut() + Send>>,
    last_step: Instant,
    catch_up_steps: u32,
}

impl Engine {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let diagnostics = Diagnostics::new(config)?;
        let link = link::open(config)?;
        let mut seed = [0; 16];
        getrandom::fill(&mut seed).cannot("get random bytes")?;

        let mut settings =
            softib_transport::Config::new(link.info().interface.addr, u128::from_ne_bytes(seed));
        settings.mtu = link.info().mtu;
        settings.limits = config.profile.limits;
        if let Some(seat) = link.info().seat {
            settings.qp_numbers = seat.qp_numbers();
            settings.limits.max_qp = settings.limits.max_qp.min(Seat::QPS);
        }
        settings.strict = config.strict;
        settings.probe = config.probe;
        settings.ack_delay = if config.coalesce { ACK_DELAY } else { Duration::ZERO };
        (settings.dcqcn, settings.pacing_slack) = (config.dcqcn, PACING_SLACK);
        settings.min_ack_timeout = MIN_ACK_TIMEOUT;
        settings.timeout_scale = config.timeout_scale.max(1);
        // Linux frees buffer space a quarter at a time. The rest is for the peer's requests and
        // for the responses to ours, in halves; the peer's buffer is taken to be like this one.
        let window = (link.info().receive_buffer as u64 * 3 / 8).min(MAX_WINDOW);
        settings.window = config.window.then_some(window);

        let adapter = Adapter::new(settings);
        let mut engine = Self {
            adapter,
            link,
            faults: FaultLayer::new(),
            diagnostics,
            listeners: HashMap::new(),
            event_handler: None,
            cm_handler: None,
            last_step: Instant::ZERO,
            catch_up_steps: 0,
        };
        engine.set_faults(
            Instant::ZERO,
            &config.faults,
            faults::seed(&config.faults, config.seed)?,
        );
        Ok(engine)
    }

    pub(crate) fn set_faults(&mut self, now: Instant, rules: &Faults, seed: u64) {
        self.faults.set_faults(rules, now, seed);
        rules.sabotage(&mut self.adapter, now, seed);
        let is_lossy = rules.touches_packets() && rules.is_random();
        self.adapter.set_parting(if is_lossy { Parting::Always } else { Parting::AfterLoss });
    }

    /// The adapter's counters, with what the fault rules and the link did below it.
    pub(crate) fn counters(&self) -> Counters {
        let mut counters = self.adapter.counters().clone();
        self.faults.count_into(&mut counters);
        counters.drops.extend(Some(("unsent", self.link.unsent())).filter(|(_, count)| *count > 0));
        counters
    }

    /// Takes in a batch of packets, runs the timers, and sends. Says whether anything arrived.
    pub(crate) fn step(&mut self, now: Instant) -> bool {
        let Self { adapter, faults, .. } = self;
        let received = self
            .link
            .receive(now, &mut |envelope, packet| faults.receive(now, adapter, envelope, packet));
        let delivered = faults.deliver(now, adapter);
        if now - std::mem::replace(&mut self.last_step, now) > STALL && self.catch_up_steps == 0 {
            self.catch_up_steps = CATCH_UP_STEPS;
        }
        self.catch_up_steps =
            if received == Received::Some { self.catch_up_steps.saturating_sub(1) } else { 0 };
        if self.catch_up_steps == 0 {
            adapter.handle_timeout(now);
        }
        self.transmit(now);
        received != Received::Nothing || delivered
    }

    /// Sends what the transport has to send, and then delivers its events.
    pub(crate) fn transmit(&mut self, now: Instant) {
        for _ in 0..FLUSHES_PER_STEP {
            self.faults.transmit(now, &mut self.adapter, &mut *self.link);
            self.link.flush(now);
            if self.next_transmit().is_none_or(|at| at > now) {
                break;
            }
        }
        self.report(now);
    }

    /// Delivers events and explanations.
    pub(crate) fn report(&mut self, now: Instant) {
        self.explain(now);
        self.dispatch();
    }

    /// When a step is next needed even if no packet arrives.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let held = self.faults.next_delivery();
        let timers =
            [self.adapter.poll_timeout(), self.diagnostics.deadline(), self.link.deadline()];
        [self.next_transmit(), held].into_iter().chain(timers).flatten().min()
    }

    /// The device or its process is about to end. Whatever fault rules hold back goes now.
    pub(crate) fn part(&mut self, now: Instant) {
        self.faults.stop_holding();
        self.faults.deliver(now, &mut self.adapter);
        self.adapter.part();
        self.transmit(now);
        let start = std::time::Instant::now();
        while self.has_unsent() && start.elapsed() < LINGER {
            std::thread::yield_now();
            // Only the link's clock goes on, and only the link hears what arrives.
            self.link.receive(now + start.elapsed(), &mut |_, _| {});
            self.link.flush(now + start.elapsed());
            self.transmit(now);
        }
        let mut counters = self.counters();
        if let held @ 1.. = self.link.held() {
            *counters.drops.entry("unsent").or_default() += held as u64;
        }
        self.diagnostics.finish(&self.adapter, &*self.link, &counters);
    }

    /// Takes a completion, which is when a strict adapter finds that a buffer has changed.
    #[inline]
    pub(crate) fn poll_cq(&mut self, cq: CqId) -> Option<Completion> {
        let completion = self.adapter.poll_cq(cq)?;
        self.explain(completion.time);
        Some(completion)
    }

    /// Tells of whatever has gone wrong since the last call.
    pub(crate) fn explain(&mut self, now: Instant) {
        self.diagnostics.update(now, &mut self.adapter, &*self.link);
    }

    fn has_unsent(&self) -> bool {
        let in_link = self.link.is_blocked() || self.link.held() > 0;
        in_link || self.faults.holds_outgoing() || self.adapter.wants_to_transmit()
    }

    fn next_transmit(&self) -> Option<Instant> {
        self.faults.next_transmit(&self.adapter).filter(|_| !self.link.is_blocked())
    }

    fn dispatch(&mut self) {
        while let Some(event) = self.adapter.poll_event() {
            match event {
                Event::Completion(cq) => {
                    let Some(listeners) = self.listeners.get_mut(&cq) else { continue };
                    listeners.handler.iter_mut().for_each(|handler| handler());
                    listeners.waiters.notify_all();
                }
                Event::Cm => self.cm_handler.iter_mut().for_each(|handler| handler()),
                event => self.event_handler.iter_mut().for_each(|handler| handler(event)),
            }
        }
    }
}
