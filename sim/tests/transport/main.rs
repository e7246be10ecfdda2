//! Two ends of the transport talking to each other, in virtual time.

mod faults;
mod pair;
mod properties;
mod transfers;
