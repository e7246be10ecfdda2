//! Completion queues.

use std::sync::{Arc, Condvar};
use std::time::Duration;

use super::{Completion, CqId, Notify};
use crate::engine::Listeners;
use crate::{Device, Result};

/// Where work requests end. Clones are the same queue.
#[derive(Clone, Debug)]
pub struct CompletionQueue(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    device: Device,
    id: CqId,
    waiters: Arc<Condvar>,
}

impl CompletionQueue {
    pub(crate) fn new(device: &Device, capacity: u32) -> Result<Self> {
        let mut engine = device.progress().lock()?;
        let (id, waiters) = (engine.adapter.create_cq(capacity)?, Arc::new(Condvar::new()));
        engine.listeners.insert(id, Listeners { waiters: waiters.clone(), handler: None });
        Ok(Self(Arc::new(Inner { device: device.clone(), id, waiters })))
    }

    /// Takes the oldest completion, if there is one. Polling also drives the device.
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut found = None;
        self.poll_many(1, |completion| found = Some(completion))?;
        Ok(found)
    }

    /// Hands up to `max` completions to `take`, oldest first, and says how many.
    ///
    /// `take` runs while the device is locked, so it must neither use nor drop any of its objects.
    pub fn poll_many(&self, max: usize, mut take: impl FnMut(Completion)) -> Result<usize> {
        self.device().progress().poll(|engine| {
            std::iter::from_fn(|| engine.poll_cq(self.id())).take(max).map(&mut take).count()
        })
    }

    /// Like [`poll`](Self::poll), for a program that sleeps between completions and so leaves
    /// the device to its own thread.
    pub fn try_take(&self) -> Result<Option<Completion>> {
        Ok(self.device().progress().lock()?.poll_cq(self.id()))
    }

    /// Sleeps until there is a completion, and takes it. `None` means that the time ran out.
    pub fn wait(&self, timeout: Duration) -> Result<Option<Completion>> {
        let progress = self.device().progress();
        let deadline = progress.now() + timeout;
        let mut engine = progress.lock()?;
        loop {
            let (completion, left) = (engine.poll_cq(self.id()), deadline - progress.now());
            if completion.is_some() || left.is_zero() {
                return Ok(completion);
            }
            engine.adapter.arm_cq(self.id(), Notify::All)?;
            progress.stop_polling();
            engine = engine.wait(&self.0.waiters, left);
        }
    }

    /// Asks for one call of the [handler](Self::on_notify), when the next such completion is added.
    pub fn arm(&self, notify: Notify) -> Result<()> {
        let progress = self.device().progress();
        progress.lock()?.adapter.arm_cq(self.id(), notify)?;
        progress.stop_polling();
        Ok(())
    }

    /// Has `handler` called when the queue is [armed](Self::arm) and gets a completion.
    ///
    /// It runs while the device is locked, so it must neither use nor drop any of its objects.
    pub fn on_notify(&self, handler: impl FnMut() + Send + 'static) -> Result<()> {
        let _previous = (self.device().progress().lock()?.listeners.get_mut(&self.id()))
            .and_then(|listeners| listeners.handler.replace(Box::new(handler)));
        Ok(())
    }

    /// Changes its capacity, to no less than what it holds.
    pub fn resize(&self, capacity: u32) -> Result<()> {
        Ok(self.device().progress().lock()?.adapter.resize_cq(self.id(), capacity)?)
    }

    /// What [events](super::Event) call it.
    pub fn id(&self) -> CqId {
        self.0.id
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // The handler is the program's, so it is dropped after the lock has been let go.
        let mut listeners = None;
        self.device.release(|engine, _| {
            listeners = engine.listeners.remove(&self.id);
            engine.adapter.destroy_cq(self.id)
        });
    }
}
