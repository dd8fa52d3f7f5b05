//! The model's two group tasks. Weights and KV cache are persistent, so a replacement has both.

use std::ffi::OsString;

use chipfork::{Context, Group, Items, ReduceOp, Runtime};
use serde::{Deserialize, Serialize};

use crate::checkpoint;
use crate::error::Result;
use crate::forward::Rank;
use crate::pages::{HUGE_PAGE, advise_huge};
use crate::recovery::retry;
use crate::shard::Shard;

/// The most tokens in one pass, whose rows should stay in the L2 cache.
const BATCH: usize = 32;

/// The likeliest next token, its logit, and all logits if they were asked for.
type Prediction = (u32, f32, Vec<f32>);

/// A text that is being continued.
#[derive(Serialize, Deserialize)]
pub struct Text {
    pub tokens: Vec<u32>,
    /// How many of them every rank has in its cache. What a failed pass left beyond is written again.
    pub cached: usize,
    /// How many there will be.
    pub capacity: usize,
    pub wants_logits: bool,
}

impl chipfork::Value for Text {}

/// Reads this rank's weights unless it has them. Returns the bytes read, by killed workers too.
fn load(context: &Context<'_>, shard: Shard, files: Vec<OsString>) -> Result<u64> {
    let weights = context.persistent("weights", shard.len.next_multiple_of(HUGE_PAGE))?;
    let bytes_read = context.persistent("bytes read", 1)?;
    let (mut values, mut bytes_read) = (weights.write()?, bytes_read.write()?);
    if !weights.is_filled() {
        advise_huge(&mut values);
        checkpoint::read(&files, &shard.parts, &mut values, &mut bytes_read[0])?;
        weights.mark_filled();
    }
    Ok(bytes_read[0])
}

/// Continues `text` by `count` tokens, which rank 0 streams.
fn generate(
    context: &Context<'_>,
    shard: Shard,
    mut text: Text,
    count: usize,
) -> chipfork::Result<()> {
    let weights = context.persistent("weights", shard.len.next_multiple_of(HUGE_PAGE))?;
    let cache = context.persistent("cache", text.capacity * shard.cache_per_token)?;
    let (weights, mut cache) = (weights.read()?, cache.write()?);
    let rank = Rank { comm: context.comm(), shard: &shard, weights: &weights };
    for _ in 0..count {
        let mut hidden = Vec::new();
        for batch in text.tokens[text.cached..].chunks(BATCH) {
            hidden = rank.forward(batch, text.cached, &mut cache)?;
            text.cached += batch.len();
        }
        let (best, mut logits) = rank.predict(&hidden)?;
        if text.wants_logits {
            rank.comm.reduce(&mut logits, ReduceOp::Sum, 0)?;
        } else {
            logits.clear();
        }
        if context.rank() == 0 {
            context.emit::<Prediction>(&(best.token, best.logit, logits))?;
        }
        text.tokens.push(best.token);
    }
    Ok(())
}

/// A model on all chips, and the text that it continues.
pub struct Model<'a> {
    rt: &'a Runtime,
    group: Group,
    shards: &'a [Shard],
    text: Text,
    predictions: Option<Items<Prediction>>,
}

impl<'a> Model<'a> {
    /// Also returns the bytes that the chips have read from `files`.
    pub fn load(
        rt: &'a Runtime,
        shards: &'a [Shard],
        files: Vec<OsString>,
        text: Text,
    ) -> Result<(Self, u64)> {
        let (group, load) = (rt.group(0..shards.len())?, rt.kernel(load)?);
        let bytes_read =
            retry(|| group.submit(&load, shards.iter().map(|shard| (shard, &files)))?.wait())?;
        Ok((Self { rt, group, shards, text, predictions: None }, bytes_read.iter().sum()))
    }

    /// The next of `count` more tokens. One task makes them all, unless a death ends it early.
    pub fn next(&mut self, count: usize) -> chipfork::Result<Prediction> {
        let prediction = retry(|| {
            loop {
                if let Some(prediction) = self.predictions.as_mut().and_then(Iterator::next) {
                    return prediction;
                }
                let arguments = self.shards.iter().map(|shard| (shard, &self.text, count));
                let task = self.group.submit(&self.rt.kernel(generate)?, arguments)?;
                self.predictions = Some(task.result_of(0)?.items());
            }
        })?;
        if count == 1 {
            // Dropping the items before their end would stop the ranks.
            self.predictions.take().into_iter().flatten().for_each(drop);
        }
        self.text.cached = self.text.tokens.len();
        self.text.tokens.push(prediction.0);
        Ok(prediction)
    }
}
