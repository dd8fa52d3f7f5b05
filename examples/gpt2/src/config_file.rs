//! Reading and checking a model's `config.json`. Every error names its key.

use std::path::{Path, PathBuf};

use chipfork_examples::console;
use serde_json::{Map, Value, json};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::error::Result;

/// No product of two sizes can then overflow.
const MAX_SIZE: usize = 1 << 24;
/// Keys for which transformers also takes a second name.
const ALIASES: [(&str, &str); 4] = [
    ("n_embd", "hidden_size"),
    ("n_head", "num_attention_heads"),
    ("n_layer", "num_hidden_layers"),
    ("n_positions", "max_position_embeddings"),
];

type Settings = Map<String, Value>;

pub struct ConfigFile {
    pub config: Config,
    path: PathBuf,
    /// As written, without defaults.
    settings: Settings,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let settings = parse(&std::fs::read_to_string(path)?)?;
            check_architecture(&settings)?;
            let config = serde_path_to_error::deserialize(resolve_aliases(&settings)?)?;
            let file = Self { config, path: path.into(), settings };
            file.check_numbers()?;
            Result::Ok(file)
        };
        read().map_err(|error| format!("{}: {error}", path.display()).into())
    }

    fn check_numbers(&self) -> Result<()> {
        let Config { n_embd, n_head, layer_norm_epsilon, .. } = self.config;
        for (key, size) in [
            ("n_embd", n_embd),
            ("n_head", n_head),
            ("n_inner", self.config.neurons()),
            ("n_layer", self.config.n_layer),
            ("n_positions", self.config.n_positions),
            ("vocab_size", self.config.vocab_size),
        ] {
            if !(1..=MAX_SIZE).contains(&size) {
                let found = self.describe(key, size);
                return Err(format!("{found}, but must be 1 to {MAX_SIZE}").into());
            }
        }
        if !n_embd.is_multiple_of(n_head) {
            let (width, heads) = (self.describe("n_embd", n_embd), self.describe("n_head", n_head));
            return Err(format!("{width} and {heads}, so n_embd is no multiple of n_head").into());
        }
        if !(0.0..f32::INFINITY).contains(&layer_norm_epsilon) {
            let found = format!("layer_norm_epsilon is {layer_norm_epsilon}");
            return Err(format!("{found}, but must be finite and not negative").into());
        }
        Ok(())
    }

    /// Compares each size with a tensor that shows it.
    pub fn check_against(&self, checkpoint: &Checkpoint) -> Result<()> {
        let (config, path) = (&self.config, self.path.display());
        for (key, size, name, axis) in [
            ("vocab_size", config.vocab_size, "wte.weight", 0),
            ("n_embd", config.n_embd, "wte.weight", 1),
            ("n_positions", config.n_positions, "wpe.weight", 0),
            ("n_inner", config.neurons(), "h.0.mlp.c_fc.weight", 1),
        ] {
            if let Some(shape) = checkpoint.find(name).map(|tensor| &tensor.shape)
                && shape.get(axis) != Some(&size)
            {
                let found = self.describe(key, size);
                return Err(
                    format!("{path}: {found}, but tensor {name} has the shape {shape:?}").into()
                );
            }
        }

        let first_of = |layer| format!("h.{layer}.ln_1.weight");
        let layers = (0..).take_while(|layer| checkpoint.find(&first_of(*layer)).is_some()).count();
        let found = self.describe("n_layer", config.n_layer);
        if layers < config.n_layer {
            return Err(
                format!("{path}: {found}, but tensor {} is missing", first_of(layers)).into()
            );
        } else if layers > config.n_layer {
            // transformers allows this too, as a way to run a model's first layers.
            console::print_error(format_args!(
                "gpt2: {path}: {found}, so not all of the model's {layers} layers are used"
            ));
        }
        Ok(())
    }

    /// Says where `size` comes from: a key, its alias, or its default.
    fn describe(&self, key: &str, size: usize) -> String {
        let aliases = ALIASES.iter().filter(|(name, _)| *name == key).map(|(_, alias)| *alias);
        let is_set = |name: &&str| self.settings.get(*name).is_some_and(|value| !value.is_null());
        match [key].into_iter().chain(aliases).find(is_set) {
            Some(name) => format!("{name} is {size}"),
            None => format!("{key} is not set (its default is {size})"),
        }
    }
}

/// Names the key whose value is no JSON, such as the `NaN` that Python writes.
fn parse(text: &str) -> Result<Settings> {
    let mut json = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    let settings = serde_path_to_error::deserialize(&mut json)?;
    json.end()?;
    Ok(settings)
}

/// Any other value of these keys would need other arithmetic.
fn check_architecture(settings: &Settings) -> Result<()> {
    for (key, supported) in [
        ("model_type", vec![json!("gpt2")]),
        ("activation_function", vec![json!("gelu_new"), json!("gelu_pytorch_tanh")]),
        ("scale_attn_weights", vec![json!(true)]),
        ("scale_attn_by_inverse_layer_idx", vec![json!(false)]),
        ("tie_word_embeddings", vec![json!(true)]),
    ] {
        if let Some(value) = settings.get(key).filter(|value| !supported.contains(value)) {
            return Err(format!("{key} is {value}, but only {} works", supported[0]).into());
        }
    }
    Ok(())
}

/// The settings, with each alias's value under its key.
fn resolve_aliases(settings: &Settings) -> Result<Value> {
    let mut resolved = settings.clone();
    for (key, alias) in ALIASES {
        let Some(value) = settings.get(alias) else { continue };
        if !value.is_u64() {
            return Err(format!("{alias} is {value}, but must be 1 to {MAX_SIZE}").into());
        }
        if let Some(other) = resolved.insert(key.into(), value.clone()).filter(|it| it != value) {
            return Err(format!("{key} is {other}, but its alias {alias} is {value}").into());
        }
    }
    Ok(resolved.into())
}
