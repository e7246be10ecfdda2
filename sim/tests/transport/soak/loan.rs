//! A memory window, which one side lends to the other and takes back, over and over.

use softib_sim::Network;
use softib_transport::{Access, Binding, SendOp, WindowType};
use softib_wire::{Key, Trailer};

use crate::model::{Flow, Op, Work};

pub struct Loan {
    window_type: WindowType,
    binding: Binding,
    state: State,
    /// A key that no longer works for anything that the borrower posts now.
    pub stale: Option<Key>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Free,
    Binding,
    /// It may be revoked once so many of the borrower's requests have ended.
    Lent {
        used_until: usize,
    },
    Revoking(Key),
    Returning,
}

impl Loan {
    /// A window for all the memory that `borrower` works on.
    pub fn new(net: &mut Network, borrower: &Flow, window_type: WindowType) -> Self {
        let lender = borrower.responder;
        let binding = Binding {
            rkey: net[lender.host].alloc_window(lender.pd, window_type).unwrap(),
            region: borrower.rkey,
            addr: 0,
            len: borrower.memory.len() as u64,
            access: Access::REMOTE,
            zero_based: false,
        };
        Self { window_type, binding, state: State::Free, stale: None }
    }

    /// The lender's request to bind it, if it is free.
    pub fn lend(&mut self) -> Option<Work> {
        (self.state == State::Free).then(|| {
            (self.state, self.binding.rkey) = (State::Binding, self.binding.rkey.next_tag());
            Work::new(Op::Local(SendOp::Bind(self.binding)), 0)
        })
    }

    /// The lender's request to unbind it, if the borrower is done with it.
    pub fn revoke(&mut self, borrower: &Flow) -> Option<Work> {
        let State::Lent { used_until } = self.state else { return None };
        // A request that has failed may still be on its way.
        (borrower.under_way().start >= used_until && borrower.failure().is_none()).then(|| {
            self.state = State::Revoking(self.binding.rkey);
            let op = match self.window_type {
                WindowType::One => SendOp::Bind(Binding { len: 0, ..self.binding }),
                WindowType::Two => SendOp::Invalidate(self.binding.rkey),
            };
            Work::new(Op::Local(op), 0)
        })
    }

    /// The key for the borrower's next request, if it has one.
    pub fn borrow(&mut self, borrower: &Flow) -> Option<Key> {
        let State::Lent { used_until } = &mut self.state else { return None };
        *used_until = borrower.under_way().end + 1;
        Some(self.binding.rkey)
    }

    /// What makes the borrower's next SEND give it back, if that can be done.
    pub fn give_back(&mut self) -> Option<Trailer> {
        (matches!(self.state, State::Lent { .. }) && self.window_type == WindowType::Two).then(
            || {
                (self.state, self.stale) = (State::Returning, Some(self.binding.rkey));
                Trailer::Invalidate(self.binding.rkey)
            },
        )
    }

    /// The lender has got the completion that it was waiting for.
    pub fn advance(&mut self) {
        self.state = match self.state {
            State::Binding => State::Lent { used_until: 0 },
            State::Revoking(key) => {
                self.stale = Some(key);
                State::Free
            }
            State::Returning => State::Free,
            State::Free | State::Lent { .. } => panic!("a window changed by itself"),
        };
    }
}
