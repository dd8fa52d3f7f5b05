//! What each chip computes.
//!
//! `hidden` has a row for each token of the pass. Every kernel that writes it leaves this chip's
//! term of the new hidden state there, and an all-reduce adds the terms.

use bytemuck::{Pod, Zeroable};
use chipfork::Out;

use crate::math::{add, attend, gelu, layer_norm, project};
use crate::shard::{Block, Embeddings, Shape};

/// The best token among one chip's share of the vocabulary.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    pub logit: f32,
    pub token: u32,
}

/// `tokens` is the whole text, and `first` the position in it of the first row.
pub fn embed(weights: &[f32], tokens: &[u32], mut hidden: Out<f32>, shape: Shape, first: usize) {
    let (embeddings, width) = (Embeddings::new(weights, &shape), shape.width);
    hidden.fill(0.0);
    for (position, row) in (first..).zip(hidden.chunks_exact_mut(width)) {
        for (table, own, index) in [
            (embeddings.tokens, &shape.vocabulary, tokens[position] as usize),
            (embeddings.positions, &shape.positions, position),
        ] {
            if own.contains(&index) {
                add(row, &table[(index - own.start) * width..]);
            }
        }
    }
}

/// `cache` holds, for each of this chip's heads, the keys of all positions and then their values.
pub fn attention(
    weights: &[f32],
    cache: &mut [f32],
    hidden: &mut [f32],
    shape: Shape,
    first: usize,
) {
    let (heads, head_width) = (shape.heads.len(), shape.head_width);
    let (inner, rows) = (heads * head_width, hidden.len() / shape.width);
    let block = Block::new(weights, shape.width, 3 * inner, inner);
    let projected = project_up(&block, hidden, &shape);

    let (mut mixed, mut scores) = (vec![0.0; rows * inner], vec![0.0; first + rows]);
    for (head, cache) in cache.chunks_exact_mut(cache.len() / heads).enumerate() {
        let (keys, values) = cache.split_at_mut(cache.len() / 2);
        for (row, position) in (first..first + rows).enumerate() {
            let [query, key, value] = [0, 1, 2].map(|part| {
                &projected[(3 * row + part) * inner + head * head_width..][..head_width]
            });
            keys[position * head_width..][..head_width].copy_from_slice(key);
            values[position * head_width..][..head_width].copy_from_slice(value);
            let output = &mut mixed[row * inner + head * head_width..][..head_width];
            attend(output, query, keys, values, &mut scores[..=position]);
        }
    }
    project_down(&block, &mixed, hidden, &shape);
}

pub fn mlp(weights: &[f32], hidden: &mut [f32], shape: Shape) {
    let block = Block::new(weights, shape.width, shape.neurons.len(), shape.neurons.len());
    let mut neurons = project_up(&block, hidden, &shape);
    neurons.iter_mut().for_each(|neuron| *neuron = gelu(*neuron));
    project_down(&block, &neurons, hidden, &shape);
}

/// Scores this chip's share of the vocabulary, to follow the last row.
pub fn predict(
    weights: &[f32],
    hidden: &[f32],
    mut logits: Out<f32>,
    mut best: Out<Candidate>,
    shape: Shape,
) {
    let embeddings = Embeddings::new(weights, &shape);
    let last = layer_norm(&hidden[hidden.len() - shape.width..], embeddings.norm, shape.epsilon);
    logits.fill(0.0);
    project(&mut logits, embeddings.tokens, &last, shape.width);
    let tokens = logits.iter().zip(shape.vocabulary.start as u32..);
    best[0] = choose(tokens.map(|(&logit, token)| Candidate { logit, token }));
}

/// The first with the highest logit. A NaN wins, so that it is noticed.
pub fn choose(candidates: impl Iterator<Item = Candidate>) -> Candidate {
    candidates.fold(Candidate { logit: f32::NEG_INFINITY, token: 0 }, |best, next| {
        if next.logit > best.logit || next.logit.is_nan() { next } else { best }
    })
}

fn project_up(block: &Block, hidden: &[f32], shape: &Shape) -> Vec<f32> {
    let mut outputs = block.up_bias.repeat(hidden.len() / shape.width);
    project(&mut outputs, block.up, &layer_norm(hidden, block.norm, shape.epsilon), shape.width);
    outputs
}

fn project_down(block: &Block, inputs: &[f32], hidden: &mut [f32], shape: &Shape) {
    // The chip with the bias also carries the residual.
    if block.down_bias.is_empty() {
        hidden.fill(0.0);
    } else {
        hidden.chunks_exact_mut(shape.width).for_each(|row| add(row, block.down_bias));
    }
    project(hidden, block.down, inputs, block.down.len() / shape.width);
}
