//! The softib transport in virtual time, over a faulty link.
