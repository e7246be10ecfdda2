//! What a bad link does to packets.

use std::time::Duration;

use fastrand::Rng;

/// How a link misbehaves. Chances are from 0 to 1, and apply to each packet by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    /// The chance that a packet is lost.
    pub drop: f64,
    /// The chance that it arrives twice.
    pub duplicate: f64,
    /// The chance that it is held back while others pass.
    pub reorder: f64,
    /// The chance that one of its bits is flipped.
    pub corrupt: f64,
    /// How much longer every packet takes.
    pub delay: Duration,
}

impl Faults {
    /// The longest that a packet is held back.
    const HOLD: Duration = Duration::from_micros(50);

    /// Decides a packet's fate: the delay of each copy that arrives. It may change the bytes.
    pub(crate) fn apply(&self, rng: &mut Rng, datagram: &mut [u8]) -> Vec<Duration> {
        if rng.f64() < self.drop {
            return Vec::new();
        }
        if rng.f64() < self.corrupt && !datagram.is_empty() {
            datagram[rng.usize(..datagram.len())] ^= 1 << rng.u8(..8);
        }
        let copies = if rng.f64() < self.duplicate { 2 } else { 1 };
        let mut hold = || if rng.f64() < self.reorder { rng.f64() } else { 0.0 };
        (0..copies).map(|_| self.delay + Self::HOLD.mul_f64(hold())).collect()
    }
}
