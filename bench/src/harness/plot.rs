//! Line plots and bar charts as SVG.
//!
//! The background is transparent and every colour is a mid-tone, so one file reads on light and dark pages alike. Each
//! series also has a marker of its own, for readers who cannot tell the colours apart.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 400.0;
/// The edges of the area inside the axes. The legend lies to its right.
const LEFT: f64 = 72.0;
const RIGHT: f64 = 540.0;
const TOP: f64 = 44.0;
const BOTTOM: f64 = 346.0;

const INK: &str = "#78818b";
const COLOURS: [&str; 7] = ["#2f81f7", "#e0701a", "#1a9e6e", "#c065c9", "#e5484d", "#a8921a", INK];
const MARKERS: [&str; 7] = [
    "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0z",
    "m-3.5-3.5h7v7h-7z",
    "m0-5l4.5 8h-9z",
    "m0-5l5 5-5 5-5-5z",
    "m0 5l4.5-8h-9z",
    "m5 0l-8 4.5v-9z",
    "m-5 0l8 4.5v-9z",
];

/// A plot with up to seven series.
pub struct Plot {
    title: String,
    x: Axis,
    y: Axis,
    series: Vec<(String, Vec<(f64, f64)>)>,
}

/// A label and a scale. The range comes from the data.
pub struct Axis {
    label: String,
    /// `None` on a linear axis.
    base: Option<f64>,
}

impl Axis {
    /// Always includes zero.
    pub fn linear(label: &str) -> Self {
        Self { label: label.into(), base: None }
    }

    /// Ticks at powers of `base`: 10 for most things, 2 for batches and sizes.
    pub fn log(label: &str, base: u8) -> Self {
        Self { label: label.into(), base: Some(base.into()) }
    }

    /// Round values in rising order, of which the first and last enclose `values`.
    fn ticks(&self, values: impl Iterator<Item = f64>) -> Result<Vec<f64>> {
        let (mut low, mut high) = (f64::INFINITY, f64::NEG_INFINITY);
        for value in values {
            ensure!(value.is_finite() && (self.base.is_none() || value > 0.0), "cannot plot {value} as {}", self.label);
            (low, high) = (low.min(value), high.max(value));
        }
        ensure!(low <= high, "nothing to plot as {}", self.label);
        let Some(base) = self.base else {
            let (low, high) = (low.min(0.0), if low == 0.0 && high == 0.0 { 1.0 } else { high.max(0.0) });
            let unit = 10_f64.powf(((high - low) / 6.0).log10().floor());
            let step = unit * [1.0, 2.0, 5.0].into_iter().find(|n| (high - low) / (n * unit) <= 7.0).unwrap_or(10.0);
            return Ok(((low / step).floor() as i32..=(high / step).ceil() as i32).map(|n| step * n as f64).collect());
        };
        let decades = (high / low).log10();
        let multiples: &[f64] = if base == 10.0 && decades < 3.5 { &[1.0, 2.0, 5.0] } else { &[1.0] };
        let powers = low.log(base).floor() as i32 - 1..=high.log(base).ceil() as i32 + 1;
        let ticks: Vec<_> = powers.flat_map(|power| multiples.iter().map(move |n| n * base.powi(power))).collect();
        let first = ticks.partition_point(|&tick| tick <= low) - 1;
        let last = ticks.partition_point(|&tick| tick < high).max(first + 1);
        Ok(ticks[first..=last].to_vec())
    }

    /// Where `value` lies, if the first of `ticks` lies at `from` and the last at `to`.
    fn place(&self, ticks: &[f64], value: f64, from: f64, to: f64) -> f64 {
        let scale = |value: f64| if self.base.is_some() { value.ln() } else { value };
        let (low, high) = (scale(ticks[0]), scale(ticks[ticks.len() - 1]));
        from + (to - from) * (scale(value) - low) / (high - low)
    }

    fn name(&self, tick: f64) -> String {
        let units = if self.base == Some(2.0) {
            [(1_073_741_824.0, "Gi"), (1_048_576.0, "Mi"), (1024.0, "Ki")]
        } else {
            [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        };
        let (unit, suffix) = units.into_iter().find(|(unit, _)| tick.abs() >= *unit).unwrap_or((1.0, ""));
        format!("{}{suffix}", (tick / unit * 1e6).round() / 1e6)
    }
}

impl Plot {
    pub fn new(title: &str, x: Axis, y: Axis) -> Self {
        Self { title: title.into(), x, y, series: Vec::new() }
    }

    /// Adds a line through `points`, in their order. The legend has room for about 22 letters of `name`.
    pub fn series(mut self, name: &str, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        self.series.push((name.into(), points.into_iter().collect()));
        self
    }

    /// Writes the plot to `path`.
    pub fn save(&self, path: &Path) -> Result<()> {
        save(&self.svg()?, path)
    }

    fn svg(&self) -> Result<String> {
        ensure!(self.series.len() <= COLOURS.len(), "too many series in `{}`", self.title);
        let points = || self.series.iter().flat_map(|(_, points)| points);
        let (xs, ys) = (self.x.ticks(points().map(|point| point.0))?, self.y.ticks(points().map(|point| point.1))?);
        let x = |value| self.x.place(&xs, value, LEFT, RIGHT);
        let y = |value| self.y.place(&ys, value, BOTTOM, TOP);

        let mut lines = vec![
            opening(&self.title, LEFT, HEIGHT),
            text((LEFT + RIGHT) / 2.0, HEIGHT - 10.0, "middle", &self.x.label),
            format!(r#"<g transform="rotate(-90)">{}</g>"#, text((TOP + BOTTOM) / -2.0, 18.0, "middle", &self.y.label)),
        ];
        for &tick in xs.iter().step_by(xs.len().div_ceil(11)) {
            lines.push(grid(format!("M{:.1} {TOP}V{BOTTOM}", x(tick))));
            lines.push(text(x(tick), BOTTOM + 20.0, "middle", &self.x.name(tick)));
        }
        for &tick in ys.iter().step_by(ys.len().div_ceil(14)) {
            lines.push(grid(format!("M{LEFT} {:.1}H{RIGHT}", y(tick))));
            lines.push(text(LEFT - 9.0, y(tick) + 4.0, "end", &self.y.name(tick)));
        }
        for (index, (name, points)) in self.series.iter().enumerate() {
            let (colour, marker, row) = (COLOURS[index], MARKERS[index], TOP + 8.0 + 22.0 * index as f64);
            let mut places: Vec<_> =
                points.iter().map(|point| format!("{:.1} {:.1}", x(point.0), y(point.1))).collect();
            let curve: String = places.iter().enumerate().flat_map(|(n, at)| [["M", "L"][n.min(1)], at]).collect();
            let line = format!("{curve}M{} {row}h24", RIGHT + 14.0);
            places.push(format!("{} {row}", RIGHT + 26.0));
            let marks: String = places.iter().map(|place| format!("M{place}{marker}")).collect();
            lines.push(format!(r#"<path d="{line}" fill="none" stroke="{colour}" stroke-width="2"/>"#));
            lines.push(format!(r#"<path d="{marks}" fill="{colour}"/>"#));
            lines.push(text(RIGHT + 44.0, row + 4.0, "start", name));
        }
        Ok(lines.join("\n") + "\n</svg>\n")
    }
}

/// A ratio to a baseline.
pub struct Bar {
    /// There is room for about 34 letters of this, and 42 of `detail`, which goes under it.
    pub name: String,
    pub detail: String,
    /// A ratio for each series, with what stands at its end.
    pub ratios: [(f64, String); 2],
}

/// A chart of pairs of horizontal bars, with a line where they would equal the baseline. The last series stands out.
pub fn bars(title: &str, baseline: &str, series: [&str; 2], bars: &[Bar]) -> Result<String> {
    let (left, right, pitch) = (290.0, WIDTH - 60.0, 46.0);
    let (axis, bottom) = (Axis::linear("a ratio"), TOP + pitch * bars.len() as f64);
    let ticks = axis.ticks(bars.iter().flat_map(|bar| &bar.ratios).map(|(times, _)| *times))?;
    let x = |value| axis.place(&ticks, value, left, right);
    let colours = [COLOURS[2], COLOURS[0]];
    let stripe = |from: f64, to: f64, middle: f64, colour| {
        format!(r#"<path d="M{from} {middle}H{to:.1}" stroke="{colour}" stroke-width="16"/>"#)
    };

    let mut lines = vec![opening(title, 12.0, bottom + 32.0), grid(format!("M{left} {TOP}V{bottom}"))];
    for (index, bar) in bars.iter().enumerate() {
        let middle = TOP + pitch * (index as f64 + 0.5);
        lines.push(format!(r#"<g font-weight="bold">{}</g>"#, text(left - 12.0, middle - 2.0, "end", &bar.name)));
        lines.push(format!(r#"<g font-size="12">{}</g>"#, text(left - 12.0, middle + 13.0, "end", &bar.detail)));
        for (((times, label), colour), offset) in bar.ratios.iter().zip(colours).zip([-9.0, 9.0]) {
            lines.push(stripe(left, x(*times), middle + offset, colour));
            lines.push(text(x(times.max(1.0)) + 8.0, middle + offset + 5.0, "start", label));
        }
    }
    for ((name, colour), start) in series.into_iter().zip(colours).zip([right - 250.0, right - 110.0]) {
        lines.push(stripe(start, start + 16.0, bottom + 17.0, colour));
        lines.push(text(start + 22.0, bottom + 22.0, "start", name));
    }
    let (path, colour) = (format!("M{:.1} {TOP}V{}", x(1.0), bottom + 6.0), COLOURS[1]);
    lines.push(format!(r#"<path d="{path}" stroke="{colour}" stroke-width="2" stroke-dasharray="5 3"/>"#));
    lines.push(format!(r#"<g fill="{colour}">{}</g>"#, text(x(1.0), bottom + 22.0, "middle", baseline)));
    Ok(lines.join("\n") + "\n</svg>\n")
}

/// Writes a picture to `path`, and makes its folder if need be.
fn save(svg: &str, path: &Path) -> Result<()> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, svg));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// The start of a picture, with its title at `left`.
fn opening(title: &str, left: f64, height: f64) -> String {
    [
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img""#),
        format!(r#" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="{INK}">"#),
        format!("<title>{}</title>", escape(title)),
        format!(r#"<g font-size="15" font-weight="bold">{}</g>"#, text(left, 24.0, "start", title)),
    ]
    .join("\n")
}

fn grid(path: String) -> String {
    format!(r#"<path d="{path}" stroke="{INK}" stroke-opacity=".25"/>"#)
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#, escape(words))
}

fn escape(words: &str) -> String {
    words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks(axis: Axis, values: &[f64]) -> String {
        let ticks = axis.ticks(values.iter().copied()).unwrap();
        ticks.iter().map(|&tick| axis.name(tick)).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ticks_are_round_and_enclose_the_data() {
        assert_eq!(ticks(Axis::linear(""), &[31e3, 94e3]), "0 20k 40k 60k 80k 100k");
        assert_eq!(ticks(Axis::linear(""), &[-0.1, 0.3]), "-0.1 0 0.1 0.2 0.3");
        assert_eq!(ticks(Axis::log("", 10), &[30.0, 2000.0]), "20 50 100 200 500 1k 2k");
        assert_eq!(ticks(Axis::log("", 10), &[0.03, 900.0]), "0.01 0.1 1 10 100 1k");
        assert_eq!(ticks(Axis::log("", 2), &[256.0, 3000.0]), "256 512 1Ki 2Ki 4Ki");
        assert_eq!(ticks(Axis::log("", 10), &[1.0]), "1 2");
    }

    #[test]
    fn a_point_with_no_place_is_an_error() {
        let plot = |y| Plot::new("", Axis::linear("x"), Axis::log("time", 10)).series("", [(1.0, y)]).svg();
        assert_eq!(plot(0.0).unwrap_err().to_string(), "cannot plot 0 as time");
        assert!(plot(f64::NAN).is_err());
    }

    #[test]
    fn names_stay_text() {
        let svg = Plot::new("", Axis::linear(""), Axis::linear("")).series("a <b> & c", [(1.0, 1.0)]).svg().unwrap();
        assert!(svg.contains(">a &lt;b&gt; &amp; c<"));
    }
}
