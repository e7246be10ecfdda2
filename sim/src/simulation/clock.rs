//! Waiting in virtual time.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use softib_transport::Instant;

use super::Error;
use super::state::Shared;

/// The time of a [`Simulation`](super::Simulation).
#[derive(Clone)]
pub struct Clock(pub(super) Shared);

impl Clock {
    /// The time since the simulation began.
    pub fn now(&self) -> Duration {
        self.0.borrow().elapsed()
    }

    /// Waits until `duration` has passed.
    pub async fn sleep(&self, duration: Duration) {
        let alarm = Alarm::new(&self.0, duration);
        poll_fn(|cx| {
            let mut state = self.0.borrow_mut();
            if state.net.now() >= alarm.key.0 {
                return Poll::Ready(());
            }
            state.sleepers.insert(alarm.key, cx.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// Waits for `future`, but gives [`Error::TimedOut`] once `limit` has passed.
    pub async fn timeout<T>(
        &self,
        limit: Duration,
        future: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let (mut future, mut sleep) = (pin!(future), pin!(self.sleep(limit)));
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Pending => sleep.as_mut().poll(cx).map(|()| Err(Error::TimedOut(limit))),
            ready => ready,
        })
        .await
    }
}

/// A place among the sleepers, which a sleep that is dropped gives up.
struct Alarm<'a> {
    state: &'a Shared,
    key: (Instant, u64),
}

impl<'a> Alarm<'a> {
    fn new(shared: &'a Shared, after: Duration) -> Self {
        let mut state = shared.borrow_mut();
        state.sleeps += 1;
        Self { state: shared, key: (state.net.now() + after, state.sleeps) }
    }
}

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        self.state.borrow_mut().sleepers.remove(&self.key);
    }
}
