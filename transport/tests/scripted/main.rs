//! One adapter against a scripted peer. Each test reads like the rule that it checks.

mod admission;
mod conversation;
mod probe;
mod protection;
mod queues;
mod requester;
mod responder;
mod script;
mod states;
mod unreliable;
mod window;
