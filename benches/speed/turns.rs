//! The order of measurement, and which turn speaks for the rest.
//!
//! A virtual machine can change speed by half from one moment to the next, as its host moves its
//! cores apart or together. So a figure is only ever divided by one that was taken next to it.

use std::collections::VecDeque;

use anyhow::{Context, Result};

use crate::measurement::{Figure, Measurement, Readings, Unit};
use crate::programs::Bench;
use crate::targets::Target;

/// A target's figure and what it is held against, taken one after the other.
#[derive(Clone, Copy)]
pub struct Turn {
    pub figure: f64,
    pub base: f64,
}

impl Turn {
    pub fn ratio(self) -> f64 {
        self.figure / self.base
    }

    /// The turn with the median ratio, but the total of what should never happen.
    pub fn summarize(mut turns: Vec<Self>, unit: Unit) -> Self {
        if unit.is_mishap() {
            return Self { figure: turns.iter().map(|turn| turn.figure).sum(), base: 1.0 };
        }
        turns.sort_by(|a, b| a.ratio().total_cmp(&b.ratio()));
        turns[turns.len() / 2]
    }
}

/// For each target, a turn from each round.
pub fn take(bench: &Bench, targets: &[Target], rounds: u16) -> Result<Vec<Vec<Turn>>> {
    let mut turns = vec![Vec::new(); targets.len()];
    for round in 1..=rounds {
        eprintln!("Round {round} of {rounds}");
        let mut latest = Latest { bench, taken: VecDeque::new() };
        for (target, turns) in targets.iter().zip(&mut turns) {
            turns.push(latest.turn(target.figure, target.against.map(|(_, base)| base))?);
        }
    }
    Ok(turns)
}

/// The last two measurements, which the next target may share.
struct Latest<'a> {
    bench: &'a Bench,
    taken: VecDeque<(Measurement, Readings)>,
}

impl Latest<'_> {
    fn turn(&mut self, figure: Figure, base: Option<Figure>) -> Result<Turn> {
        // Whichever is taken anew must follow the other directly.
        let is_wanted = |(taken, _): &(Measurement, Readings)| {
            *taken == figure.0 || base.is_some_and(|base| *taken == base.0)
        };
        let stale = self.taken.iter().rposition(|it| !is_wanted(it)).map_or(0, |at| at + 1);
        self.taken.drain(..stale);
        let base = base.map_or(Ok(1.0), |base| self.read(base))?;
        Ok(Turn { figure: self.read(figure)?, base })
    }

    fn read(&mut self, (measurement, unit): Figure) -> Result<f64> {
        if !self.taken.iter().any(|(taken, _)| *taken == measurement) {
            let readings =
                measurement.take(self.bench).with_context(|| format!("{measurement:?}"))?;
            eprintln!("  {measurement:?}: {readings:.2?}");
            self.taken.push_back((measurement, readings));
        }
        let readings = self.taken.iter().filter(|(taken, _)| *taken == measurement);
        let value = readings.flat_map(|(_, readings)| readings).find(|(of, _)| *of == unit);
        Ok(value.with_context(|| format!("{measurement:?} gives no {unit:?}"))?.1)
    }
}
