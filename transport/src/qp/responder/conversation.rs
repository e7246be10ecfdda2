//! Holding an ACK back for a moment, so that it travels with the program's reply.
//!
//! On a socket, a packet that joins another costs a fraction of one sent alone. An ACK is held only
//! while the program keeps replying at once, because otherwise the peer would wait for nothing.

use std::time::Duration;

use crate::Instant;

/// ACKs are held after this many prompt replies, and a late one undoes as many.
const HABIT: u8 = 16;

#[derive(Default)]
pub(super) struct Conversation {
    /// A reply to the latest message is prompt until then.
    reply_due: Option<Instant>,
    prompt_replies: u8,
    holds_ack: bool,
}

impl Conversation {
    /// A message has ended. Says whether its ACK is to wait.
    pub(super) fn hear(&mut self, now: Instant, delay: Duration) -> bool {
        let unanswered = self.reply_due.replace(now + delay).is_some();
        if unanswered {
            self.doubt();
        }
        self.holds_ack = !unanswered && self.prompt_replies >= HABIT;
        self.holds_ack
    }

    /// The queue pair has sent a request, or the time is up. Says whether an ACK was waiting.
    pub(super) fn end(&mut self, now: Instant) -> bool {
        match self.reply_due.take() {
            Some(due) if now < due => {
                self.prompt_replies = (self.prompt_replies + 1).min(4 * HABIT)
            }
            Some(_) => self.doubt(),
            None => {}
        }
        self.release()
    }

    /// Says whether an ACK was waiting.
    pub(super) fn release(&mut self) -> bool {
        std::mem::take(&mut self.holds_ack)
    }

    /// When the ACK that is held has to go.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.reply_due.filter(|_| self.holds_ack)
    }

    fn doubt(&mut self) {
        self.prompt_replies = self.prompt_replies.saturating_sub(HABIT);
    }
}
