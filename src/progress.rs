//! Who drives the engine, and when.
//!
//! A thread that posts or polls drives it inline. A background thread does the rest, so that the
//! target of a WRITE or a READ need make no call. While a program polls without a break, that
//! thread naps instead of being woken by every packet, and checks now and then that the polling
//! goes on.

use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use softib_transport::Instant;

use crate::engine::Engine;
use crate::error::IoContext;
use crate::link::Descriptors;
use crate::sys::exit::{self, Farewell};
use crate::sys::fork::Process;
use crate::{Error, Result};

/// A longer gap between two polls ends a run of them.
const POLL_GAP: Duration = Duration::from_micros(50);
/// A run of polls is relied on once it is this long.
const SUSTAINED: Duration = Duration::from_micros(200);
/// A poller that has found nothing for this long lets other threads have its core.
const YIELD_AFTER: Duration = Duration::from_micros(50);
/// Naps double, from the first length to the second, while the polling goes on.
const NAPS: (Duration, Duration) = (Duration::from_micros(100), Duration::from_millis(2));
/// Each time that a nap leaves packets waiting, the thread stays on duty for twice as long.
const DUTY: (Duration, Duration) = (Duration::from_millis(2), Duration::from_secs(1));
/// How long an exit waits for the device's last packets.
const EXIT_WAIT: Duration = Duration::from_millis(500);

/// An engine that makes progress for as long as this exists.
pub(crate) struct Progress {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    owner: Process,
}

struct Shared {
    state: Mutex<State>,
    origin: std::time::Instant,
    /// Wakes the background thread.
    bell: EventFd,
    stopping: AtomicBool,
    napping: AtomicBool,
    /// The process is exiting, and waits until the background thread has cleared this.
    exiting: AtomicBool,
    /// The first and the latest poll of the current run, in nanoseconds.
    first_poll: AtomicU64,
    last_poll: AtomicU64,
}

struct State {
    engine: Engine,
    /// What the background thread will wake up for by itself.
    plan: Plan,
    last_arrival: Instant,
}

#[derive(Clone, Copy)]
struct Plan {
    deadline: Option<Instant>,
    /// The socket has to take more before anything else can be sent.
    blocked: bool,
}

impl Plan {
    fn of(engine: &Engine) -> Self {
        Self { deadline: engine.deadline(), blocked: engine.link.is_blocked() }
    }

    fn covers(self, needed: Self) -> bool {
        let in_time = |deadline| self.deadline.is_some_and(|planned| planned <= deadline);
        needed.deadline.is_none_or(in_time) && (self.blocked || !needed.blocked)
    }
}

impl Progress {
    pub(crate) fn start(engine: Engine) -> Result<Self> {
        let descriptors = engine.link.descriptors.clone();
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                plan: Plan::of(&engine),
                engine,
                last_arrival: Instant::ZERO,
            }),
            origin: std::time::Instant::now(),
            bell: bell.cannot("make an event descriptor")?,
            stopping: AtomicBool::new(false),
            napping: AtomicBool::new(false),
            exiting: AtomicBool::new(false),
            first_poll: AtomicU64::new(0),
            last_poll: AtomicU64::new(0),
        });
        let background = Background { shared: shared.clone(), descriptors };
        let thread = spawn_without_signals(move || background.run()).cannot("start a thread")?;
        exit::register(&shared);
        Ok(Self { shared, thread: Some(thread), owner: Process::current() })
    }

    pub(crate) fn now(&self) -> Instant {
        self.shared.now()
    }

    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        if self.owner != Process::current() {
            return Err(Error::Forked);
        }
        Ok(Locked { state: self.shared.lock(), shared: &self.shared })
    }

    /// Runs a verb, and then sends whatever it has made ready.
    pub(crate) fn drive<T, E: Into<Error>>(
        &self,
        verb: impl FnOnce(&mut Engine, Instant) -> Result<T, E>,
    ) -> Result<T> {
        let mut engine = self.lock()?;
        let now = self.now();
        let result = verb(&mut engine, now);
        engine.transmit(now);
        engine.update_plan();
        result.map_err(Into::into)
    }

    /// Calls `take` until it finds something: at once, or else after one step of the engine.
    pub(crate) fn poll(&self, mut take: impl FnMut(&mut Engine) -> usize) -> Result<usize> {
        let mut engine = self.lock()?;
        if let found @ 1.. = take(&mut engine) {
            return Ok(found);
        }
        let now = self.now();
        if engine.step(now) {
            engine.state.last_arrival = now;
        }
        engine.update_plan();
        self.shared.note_poll(now);
        let (found, idle) = (take(&mut engine), now - engine.state.last_arrival);
        drop(engine);
        if found == 0 && idle > YIELD_AFTER {
            std::thread::yield_now();
        }
        Ok(found)
    }

    /// The program is about to sleep, so the background thread has to take over now.
    pub(crate) fn stop_polling(&self) {
        self.shared.last_poll.store(0, SeqCst);
        if self.shared.napping.load(SeqCst) {
            self.shared.ring();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.owner != Process::current() {
            // The thread exists only in the parent.
            return std::mem::forget(thread);
        }
        self.shared.stopping.store(true, SeqCst);
        self.shared.ring();
        let _ = thread.join();
    }
}

/// The engine, for one thread at a time.
pub(crate) struct Locked<'a> {
    state: MutexGuard<'a, State>,
    shared: &'a Shared,
}

impl Locked<'_> {
    /// Lets go of the engine until `condition` is notified or the time is up.
    pub(crate) fn wait(self, condition: &Condvar, timeout: Duration) -> Self {
        let result = condition.wait_timeout(self.state, timeout);
        Self { state: result.unwrap_or_else(PoisonError::into_inner).0, shared: self.shared }
    }

    /// Wakes the background thread if it would otherwise sleep through something.
    fn update_plan(&mut self) {
        let needed = Plan::of(self);
        if !self.state.plan.covers(needed) {
            // Once woken, it looks at everything.
            self.state.plan = Plan { deadline: Some(Instant::ZERO), blocked: true };
            self.shared.ring();
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.state.engine
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.state.engine
    }
}

impl Shared {
    fn now(&self) -> Instant {
        Instant::ZERO + self.origin.elapsed()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ring(&self) {
        // It fails only if the count is full, and then the bell is ringing anyway.
        let _ = self.bell.write(1);
    }

    /// A step that takes long is no gap, so the poll counts from its start to its end.
    fn note_poll(&self, started: Instant) {
        if started - Instant::from_nanos(self.last_poll.load(Relaxed)) > POLL_GAP {
            self.first_poll.store(started.as_nanos(), Relaxed);
        }
        self.last_poll.store(self.now().as_nanos(), Relaxed);
    }

    fn is_polled(&self, now: Instant) -> bool {
        let [first, last] =
            [&self.first_poll, &self.last_poll].map(|at| Instant::from_nanos(at.load(SeqCst)));
        now - last <= POLL_GAP && last - first >= SUSTAINED
    }
}

/// The thread does the work, because the one that exits may have been interrupted holding the lock.
impl Farewell for Shared {
    fn say(&self) {
        self.exiting.store(true, SeqCst);
        self.ring();
        let start = std::time::Instant::now();
        while self.exiting.load(SeqCst) && start.elapsed() < EXIT_WAIT {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

struct Background {
    shared: Arc<Shared>,
    descriptors: Arc<Descriptors>,
}

impl Background {
    fn run(self) {
        let (mut duty, mut on_duty_until) = (DUTY.0, Instant::ZERO);
        let mut has_errors = false;
        while !self.shared.stopping.load(SeqCst) {
            let napped =
                if self.shared.now() >= on_duty_until { self.nap_while_polled() } else { None };

            let mut state = self.shared.lock();
            let now = self.shared.now();
            if has_errors {
                state.engine.link.collect_bounces();
            }
            let arrived = state.engine.step(now);
            if self.shared.exiting.load(SeqCst) {
                state.engine.part(now);
                self.shared.exiting.store(false, SeqCst);
            }
            let plan = Plan::of(&state.engine);
            state.plan = plan;
            drop(state);

            // A program may poll for a while and then spin on memory, waiting for a WRITE.
            match napped {
                Some(total) if total > DUTY.1 => duty = DUTY.0,
                Some(_) if arrived => (on_duty_until, duty) = (now + duty, (2 * duty).min(DUTY.1)),
                _ => {}
            }
            has_errors = self.sleep(plan);
        }
        self.shared.lock().engine.part(self.shared.now());
    }

    /// Returns how long it napped, if the polling then stopped without a word.
    fn nap_while_polled(&self) -> Option<Duration> {
        let shared = &self.shared;
        let (start, mut nap) = (shared.now(), NAPS.0);
        shared.napping.store(true, SeqCst);
        while shared.is_polled(shared.now())
            && !shared.stopping.load(SeqCst)
            && !shared.exiting.load(SeqCst)
        {
            self.wait(&mut [PollFd::new(shared.bell.as_fd(), PollFlags::POLLIN)], Some(nap));
            nap = (2 * nap).min(NAPS.1);
        }
        shared.napping.store(false, SeqCst);
        (nap > NAPS.0 && shared.last_poll.load(SeqCst) != 0).then(|| shared.now() - start)
    }

    /// Says whether the socket has errors queued, which would end every wait until they are taken.
    fn sleep(&self, plan: Plan) -> bool {
        // A nap may have swallowed the ring that came with the order to stop.
        if self.shared.stopping.load(SeqCst) {
            return false;
        }
        let writable = if plan.blocked { PollFlags::POLLOUT } else { PollFlags::empty() };
        let mut descriptors = [
            PollFd::new(self.shared.bell.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.descriptors.socket(), PollFlags::POLLIN | writable),
            PollFd::new(self.descriptors.groups(), PollFlags::POLLIN),
        ];
        self.wait(&mut descriptors, plan.deadline.map(|deadline| deadline - self.shared.now()));
        descriptors[1].revents().is_some_and(|events| events.contains(PollFlags::POLLERR))
    }

    /// Waits for descriptors of which the first is the bell.
    fn wait(&self, descriptors: &mut [PollFd<'_>], timeout: Option<Duration>) {
        // An interruption only ends the wait early.
        let _ = ppoll(descriptors, timeout.map(Into::into), None);
        if descriptors[0].any() == Some(true) {
            let _ = self.shared.bell.read();
        }
    }
}

/// Starts a thread that takes none of the program's signals, but for its own faults.
pub(crate) fn spawn_without_signals(
    run: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    for fault in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE] {
        blocked.remove(fault);
    }
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new().name("softib".into()).spawn(run);
    before.thread_set_mask()?;
    thread
}
