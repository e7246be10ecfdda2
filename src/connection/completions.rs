//! The task that hands a connection's completions to the futures that wait for them.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::{self, OwnedSemaphorePermit, mpsc, oneshot};

use crate::verbs::{Completion, CompletionQueue, Notify, WorkKind};
use crate::{Error, Result, Status};

/// What a request needs until it completes.
pub(super) struct Held {
    pub(super) _region: Box<dyn Send>,
    pub(super) _slot: OwnedSemaphorePermit,
}

pub(super) struct Completions {
    cq: CompletionQueue,
    wake: Arc<sync::Notify>,
    /// `None` once the task has gone, as it does with its runtime.
    sends: Mutex<Option<Sends>>,
}

#[derive(Default)]
struct Sends {
    posted: u64,
    /// Oldest first, which is the order that they complete in.
    waiting: VecDeque<(Held, oneshot::Sender<Status>)>,
}

impl Completions {
    /// Starts the task. The channel yields the completions of receives.
    pub(super) fn spawn(
        cq: CompletionQueue,
    ) -> Result<(Arc<Self>, mpsc::UnboundedReceiver<Completion>)> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
        let wake = Arc::new(sync::Notify::new());
        let waker = wake.clone();
        cq.on_notify(move || waker.notify_one())?;
        let completions =
            Arc::new(Self { cq, wake: wake.clone(), sends: Mutex::new(Some(Sends::default())) });
        let (arrivals, receiver) = mpsc::unbounded_channel();
        runtime.spawn(Task { completions: Arc::downgrade(&completions), wake, arrivals }.run());
        Ok((completions, receiver))
    }

    /// Has `post` post a request with the given id, and keeps `held` until that completes.
    pub(super) fn track(
        &self,
        held: Held,
        post: impl FnOnce(u64) -> Result<()>,
    ) -> Result<oneshot::Receiver<Status>> {
        let mut sends = self.sends();
        let sends = sends.as_mut().ok_or(Error::Closed)?;
        post(sends.posted)?;
        sends.posted += 1;
        let (sender, receiver) = oneshot::channel();
        sends.waiting.push_back((held, sender));
        Ok(receiver)
    }

    /// Arms the queue, and then hands out what it already holds.
    fn drain(&self, arrivals: &mpsc::UnboundedSender<Completion>) -> Result<()> {
        self.cq.arm(Notify::All)?;
        while let Some(completion) = self.cq.try_take()? {
            if let WorkKind::Recv | WorkKind::RecvWrite = completion.kind {
                let _ = arrivals.send(completion);
            } else if let Some((held, waiter)) =
                self.sends().as_mut().and_then(|sends| sends.waiting.pop_front())
            {
                drop(held);
                let _ = waiter.send(completion.status);
            }
        }
        Ok(())
    }

    fn sends(&self) -> MutexGuard<'_, Option<Sends>> {
        self.sends.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        self.wake.notify_one();
    }
}

impl fmt::Debug for Completions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completions").finish_non_exhaustive()
    }
}

/// It holds the connection only weakly, so that dropping that frees the device at once.
struct Task {
    completions: Weak<Completions>,
    wake: Arc<sync::Notify>,
    arrivals: mpsc::UnboundedSender<Completion>,
}

impl Task {
    async fn run(self) {
        while self
            .completions
            .upgrade()
            .is_some_and(|completions| completions.drain(&self.arrivals).is_ok())
        {
            self.wake.notified().await;
        }
    }
}

/// Whoever still waits gets an error instead of a hang.
impl Drop for Task {
    fn drop(&mut self) {
        if let Some(completions) = self.completions.upgrade() {
            completions.sends().take();
        }
    }
}
