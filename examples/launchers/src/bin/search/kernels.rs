//! What the workers run. Each signature says what its kernel reads and writes.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};
use chipfork::Out;

/// A row, and its cosine with the query.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Match {
    row: u64,
    score: f64,
}

#[cfg(feature = "mpi")]
impl Match {
    /// Padding, which sorts after every real match.
    pub const WORST: Self = Self { row: u64::MAX, score: f64::NEG_INFINITY };
}

/// On each chip: the best matches in a `shard` that begins at row `first`.
pub fn score(shard: &[f32], first: usize, query: &[f32], best: Out<Match>) -> Result<(), String> {
    keep_best_if_finite(score_rows(shard, first, query), best)
}

/// The same, from the `scores` that a device kernel has left.
pub fn select(scores: &[f32], first: usize, best: Out<Match>) -> Result<(), String> {
    let scores = scores.iter().map(|score| f64::from(*score).clamp(-1.0, 1.0));
    keep_best_if_finite(numbered(scores, first), best)
}

/// `query` at length 1, for a device kernel. A zero query stays as it is.
pub fn direction(query: &[f32]) -> Vec<f32> {
    let length = products(query, query).0.sqrt().max(f64::MIN_POSITIVE);
    query.iter().map(|value| (f64::from(*value) / length) as f32).collect()
}

/// On chip 0: the best of all chips' matches.
pub fn merge(candidates: &[Match], best: Out<Match>) {
    keep_best(candidates.to_vec(), best);
}

/// On a host worker: the text to print.
pub fn report(best: &[Match], json: bool) -> String {
    if json {
        let rows: Vec<_> = best.iter().map(|found| found.row).collect();
        let scores: Vec<_> = best.iter().map(|found| found.score).collect();
        return format!("{}\n", serde_json::json!({ "rows": rows, "scores": scores }));
    }
    let lines = best.iter().map(|Match { row, score }| format!("{row:>10}  {score:>9.6}\n"));
    format!("{:>10}  {:>9}\n{}", "row", "score", lines.collect::<String>())
}

/// Whether one process, without shards, finds the same. Rows within `tolerance` may change places.
pub fn agrees(best: &[Match], matrix: &[f32], query: &[f32], top: usize, tolerance: f64) -> bool {
    let by_row = score_rows(matrix, 0, query);
    let mut ranked = by_row.clone();
    ranked.sort_by(best_first);
    ranked.truncate(top);
    let is_close = |a: &Match, b: &Match| (a.score - b.score).abs() <= tolerance;
    best.len() == ranked.len()
        && best.iter().zip(&ranked).all(|(found, expected)| {
            is_close(found, expected) && is_close(found, &by_row[found.row as usize])
        })
}

/// The error for a row with a NaN or an infinity, which cannot be ranked.
pub fn not_finite(row: usize) -> String {
    format!("row {row} holds NaN or an infinity, so it has no cosine; set it to zero or remove it")
}

fn score_rows(rows: &[f32], first: usize, query: &[f32]) -> Vec<Match> {
    let (query_square, _) = products(query, query);
    let cosine = |row| match products(row, query) {
        (0.0, _) => 0.0,
        // Dividing once, before the square root, gives multiples of a row exactly equal scores.
        (dot, square) => {
            (dot * dot / (square * query_square)).sqrt().copysign(dot).clamp(-1.0, 1.0)
        }
    };
    numbered(rows.chunks_exact(query.len()).map(cosine), first)
}

fn numbered(scores: impl Iterator<Item = f64>, first: usize) -> Vec<Match> {
    (first as u64..).zip(scores).map(|(row, score)| Match { row, score }).collect()
}

/// The dot products of `row` with `query` and with itself. They are in `f64`, where no products of
/// finite `f32` values overflow or vanish.
fn products(mut row: &[f32], mut query: &[f32]) -> (f64, f64) {
    let (mut dot, mut square) = (0.0, 0.0);
    // Patterns, unlike iterators, are quick in a debug build too.
    while let ([value, values @ ..], [factor, factors @ ..]) = (row, query) {
        let value = *value as f64;
        dot += value * *factor as f64;
        square += value * value;
        (row, query) = (values, factors);
    }
    (dot, square)
}

fn keep_best_if_finite(matches: Vec<Match>, best: Out<Match>) -> Result<(), String> {
    if let Some(Match { row, .. }) = matches.iter().find(|found| found.score.is_nan()) {
        return Err(not_finite(*row as usize));
    }
    keep_best(matches, best);
    Ok(())
}

fn keep_best(mut matches: Vec<Match>, mut best: Out<Match>) {
    let count = best.len();
    if count < matches.len() {
        matches.select_nth_unstable_by(count, best_first);
    }
    best.copy_from_slice(&matches[..count]);
    best.sort_unstable_by(best_first);
}

fn best_first(a: &Match, b: &Match) -> Ordering {
    b.score.total_cmp(&a.score).then(a.row.cmp(&b.row))
}
