//! Lines over time.

use std::fmt::{self, Display, Formatter};

use askama_escape::{Html, escape};

use crate::fabric::timeline::Series;
use crate::fabric::units::Time;

const WIDTH: f64 = 960.0;
const HEIGHT: f64 = 190.0;
/// The edges of the plot.
const LEFT: f64 = 92.0;
const RIGHT: f64 = WIDTH - 28.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 24.0;
/// How many the style sheet has.
const COLOURS: usize = 6;

#[derive(Clone, Copy)]
pub(super) enum Quantity {
    Rate,
    Size,
    Time,
}

pub(super) struct Chart<'a> {
    pub caption: &'a str,
    pub quantity: Quantity,
    pub interval: Time,
    pub series: &'a [Series],
    pub colour: &'a dyn Fn(&Series) -> usize,
    pub has_legend: bool,
}

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(first) = self.series.first() else { return Ok(()) };
        let caption = escape(self.caption, Html);
        write!(f, "<figure class=card><figcaption>{caption}")?;
        for series in self.series.iter().filter(|_| self.has_legend) {
            let colour = (self.colour)(series) % COLOURS;
            write!(f, " <span class='key c{colour}'>{}</span>", escape(&series.name, Html))?;
        }
        writeln!(
            f,
            "</figcaption><svg viewBox='0 0 {WIDTH} {HEIGHT}' role=img aria-label='{caption}'>"
        )?;

        let interval = self.interval.seconds() * 1e9;
        let end = interval * first.values.len() as f64;
        let most = self.series.iter().flat_map(|it| &it.values).fold(1.0, |most, &it| it.max(most));
        let (across, up) =
            (Axis::new(Quantity::Time, end, 10.0), Axis::new(self.quantity, most, 5.0));
        let top = (most / up.step).ceil() * up.step;
        let x = |nanos: f64| LEFT + (RIGHT - LEFT) * nanos / end;
        let y = |value: f64| BOTTOM - (BOTTOM - TOP) * value / top;
        for (value, label) in up.ticks(top) {
            let y = y(value);
            write!(f, "<path class=grid d='M{LEFT} {y:.1}H{RIGHT}'/>")?;
            writeln!(f, "<text class='dim end' x={} y={:.1}>{label}</text>", LEFT - 8.0, y + 4.0)?;
        }
        for (nanos, label) in across.ticks(end) {
            let x = x(nanos);
            write!(f, "<path class=grid d='M{x:.1} {TOP}V{}'/>", BOTTOM + 4.0)?;
            writeln!(f, "<text class='dim mid' x={x:.1} y={}>{label}</text>", HEIGHT - 6.0)?;
        }
        // The first is drawn last, so that it is on top.
        for series in self.series.iter().rev() {
            let weight = if self.has_legend { "" } else { " thin" };
            write!(
                f,
                "<polyline class='line{weight} c{}' points='",
                (self.colour)(series) % COLOURS
            )?;
            for (index, &value) in series.values.iter().enumerate() {
                write!(f, "{:.1},{:.1} ", x(interval * (index as f64 + 0.5)), y(value))?;
            }
            writeln!(f, "'><title>{}</title></polyline>", escape(&series.name, Html))?;
        }
        f.write_str("</svg></figure>\n")
    }
}

/// Ticks at round numbers of a unit that suits them.
struct Axis {
    step: f64,
    unit: (f64, &'static str),
}

impl Axis {
    fn new(quantity: Quantity, most: f64, most_ticks: f64) -> Self {
        let (base, names): (f64, &[_]) = match quantity {
            Quantity::Rate => (1000.0, &["bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"]),
            Quantity::Size => (1024.0, &["B", "KiB", "MiB", "GiB"]),
            Quantity::Time => (1000.0, &["ns", "µs", "ms", "s"]),
        };
        let units = (0..).map(|power| base.powi(power)).zip(names.iter().copied());
        let unit = units.take_while(|&(size, _)| size <= most).last().unwrap_or((1.0, names[0]));
        let steps = (-1..).flat_map(|power| [1.0, 2.0, 5.0].map(|it| it * 10f64.powi(power)));
        let step = steps.map(|step| step * unit.0).find(|step| step * most_ticks >= most);
        Self { step: step.unwrap_or(most), unit }
    }

    fn ticks(&self, most: f64) -> impl Iterator<Item = (f64, String)> {
        let ((size, name), count) = (self.unit, (most / self.step + 1e-9) as u32);
        let decimals = usize::from(self.step < size);
        (0..=count).map(|tick| f64::from(tick) * self.step).map(move |value| match value {
            0.0 => (value, "0".into()),
            _ => (value, format!("{:.decimals$} {name}", value / size)),
        })
    }
}
