//! One side's figure for one turn. `c/timing.h` times the C programs in the same way.

use std::time::{Duration, Instant};

use serde::Deserialize;

use crate::Result;

const TURN: Duration = Duration::from_millis(25);
/// Steps timed together, so that reading the clock costs nothing.
const BATCH: u32 = 200;

#[derive(Deserialize)]
pub struct Figure {
    /// The work, by its name in `bench`.
    pub name: String,
    /// Who did it, with the version.
    pub system: String,
    /// Which of that system's ways of doing it.
    pub form: String,
    /// In nanoseconds, as is `p99`.
    pub value: f64,
    pub p99: Option<f64>,
}

pub fn quantile(mut samples: Vec<f64>, share: f64) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    let last = samples.len().checked_sub(1)?;
    Some(samples[(last as f64 * share).round() as usize])
}

/// Times batches of `steps` for one turn, and gives a quantile of their nanoseconds per step.
fn time_batches(step: &mut impl FnMut() -> Result<()>, steps: u32, share: f64) -> Result<f64> {
    let (end, mut samples) = (Instant::now() + TURN, Vec::new());
    loop {
        let began = Instant::now();
        (0..steps).try_for_each(|_| step())?;
        let ended = Instant::now();
        samples.push((ended - began).as_nanos() as f64 / f64::from(steps));
        if ended >= end {
            return Ok(quantile(samples, share).ok_or("nothing was timed")?);
        }
    }
}

pub fn round_trip(
    system: &str,
    form: &str,
    mut step: impl FnMut() -> Result<()>,
) -> Result<Figure> {
    time_batches(&mut step, BATCH, 0.5)?; // to warm up
    Ok(Figure {
        name: "round_trip".into(),
        system: system.into(),
        form: form.into(),
        value: time_batches(&mut step, BATCH, 0.5)?,
        p99: Some(time_batches(&mut step, 1, 0.99)?),
    })
}
