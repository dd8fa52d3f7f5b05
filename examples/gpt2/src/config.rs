//! A model's sizes, and what they allow.

use serde::{Deserialize, Serialize};

use crate::error::Result;

/// The names and defaults are those of transformers' `GPT2Config`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub n_embd: usize,
    pub n_head: usize,
    n_inner: Option<usize>,
    pub n_layer: usize,
    pub n_positions: usize,
    pub vocab_size: usize,
    pub layer_norm_epsilon: f32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            n_embd: 768,
            n_head: 12,
            n_inner: None,
            n_layer: 12,
            n_positions: 1024,
            vocab_size: 50257,
            layer_norm_epsilon: 1e-5,
        }
    }
}

impl Config {
    pub fn head_width(&self) -> usize {
        self.n_embd / self.n_head
    }

    /// The width of the MLP's hidden layer.
    pub fn neurons(&self) -> usize {
        self.n_inner.unwrap_or(self.n_embd.saturating_mul(4))
    }

    pub fn check_chips(&self, chips: usize) -> Result<()> {
        for (count, what) in [
            (self.n_head, "attention heads"),
            (self.neurons(), "MLP neurons"),
            (self.vocab_size, "tokens"),
        ] {
            if chips > count {
                let problem = format!("{chips} chips cannot share the model's {count} {what}");
                return Err(format!("{problem}; use 1 to {count} chips").into());
            }
        }
        Ok(())
    }

    pub fn check_prompt(&self, prompt: &[u32], new_tokens: usize) -> Result<()> {
        let Self { n_positions, vocab_size, .. } = *self;
        let problem = if prompt.is_empty() {
            "the prompt is empty once tokenised".to_owned()
        } else if prompt.len().saturating_add(new_tokens) > n_positions {
            format!(
                "the prompt's {} tokens and {new_tokens} new ones exceed the model's context \
                 length of {n_positions}; shorten the prompt or lower --tokens",
                prompt.len()
            )
        } else if let Some(token) = prompt.iter().find(|token| **token as usize >= vocab_size) {
            format!("the tokenizer gives token {token}, but the model's vocab_size is {vocab_size}")
        } else {
            return Ok(());
        };
        Err(problem.into())
    }
}
