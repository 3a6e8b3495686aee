//! Quantiles, and a loop that times an operation without slowing it.

use std::time::{Duration, Instant};

use anyhow::Result;

/// Interpolates between the two nearest values. `None` if there are none.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let rank = values.len().checked_sub(1)? as f64 * share;
    let (below, above) = (values[rank.floor() as usize], values[rank.ceil() as usize]);
    Some(below + (above - below) * rank.fract())
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

pub struct Timing {
    pub mean_ns: f64,
    pub p99_us: Option<f64>,
}

/// Repeats `operation` for `time`. Reading the clock costs as much as the fastest operations here, so only one in
/// `STRIDE` is timed alone.
pub fn repeat(time: Duration, mut operation: impl FnMut() -> Result<()>) -> Result<Timing> {
    // A prime, so that it does not keep step with anything periodic.
    const STRIDE: usize = 31;
    let mut singles = Vec::new();
    let start = Instant::now();
    let mut elapsed = Duration::ZERO;
    while elapsed < time {
        (1..STRIDE).try_for_each(|_| operation())?;
        let before = start.elapsed();
        operation()?;
        elapsed = start.elapsed();
        singles.push((elapsed - before).as_secs_f64() * 1e6);
    }
    let operations = (singles.len() * STRIDE) as f64;
    let p99_us = if singles.len() < 100 { None } else { quantile(singles, 0.99) };
    Ok(Timing { mean_ns: elapsed.as_nanos() as f64 / operations, p99_us })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(median([9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median([4.0, 1.0, 2.0, 100.0]), Some(3.0));
        assert_eq!(quantile((0..=100).map(f64::from), 0.99), Some(99.0));
        assert_eq!(median([]), None);
    }

    #[test]
    fn repeat_stops_at_the_first_error() {
        assert!(repeat(Duration::MAX, || anyhow::bail!("wrong reply")).is_err());
    }
}
