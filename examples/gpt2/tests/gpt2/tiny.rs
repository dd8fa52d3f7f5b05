//! A small random GPT-2 whose tokens are bytes, and a plain forward pass to check against.

use std::collections::BTreeMap;
use std::fs;

use chipfork::{bf16, f16};
use serde_json::{Value, json};
use tempfile::TempDir;

// Two, three and four chips all split these unevenly.
pub const HEADS: usize = 5;
pub const WIDTH: usize = HEADS * 7;
pub const LAYERS: usize = 2;
pub const POSITIONS: usize = 301;
pub const VOCABULARY: usize = 257;
const NEURONS: usize = 211;
const END_OF_TEXT: &str = "<|endoftext|>";

pub struct Tiny {
    pub config: Value,
    /// Each one's shape and values.
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

impl Tiny {
    pub fn new() -> Self {
        let (mut tensors, mut state) = (BTreeMap::new(), 1u64);
        let mut random = |name: String, shape: &[usize], centre: f32| {
            // Multiples of 1/128, which F16 and BF16 hold exactly.
            let values = (0..shape.iter().product()).map(|_| {
                state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                centre + ((state >> 57) as f32 - 64.0) / 128.0
            });
            tensors.insert(name, (shape.to_vec(), values.collect()));
        };
        random("wte.weight".into(), &[VOCABULARY, WIDTH], 0.0);
        random("wpe.weight".into(), &[POSITIONS, WIDTH], 0.0);
        let mut modules = vec![("ln_f".to_owned(), vec![WIDTH])];
        for layer in 0..LAYERS {
            let shapes = [
                ("ln_1", vec![WIDTH]),
                ("attn.c_attn", vec![WIDTH, 3 * WIDTH]),
                ("attn.c_proj", vec![WIDTH, WIDTH]),
                ("ln_2", vec![WIDTH]),
                ("mlp.c_fc", vec![WIDTH, NEURONS]),
                ("mlp.c_proj", vec![NEURONS, WIDTH]),
            ];
            modules.extend(shapes.map(|(name, shape)| (format!("h.{layer}.{name}"), shape)));
        }
        for (name, shape) in modules {
            random(format!("{name}.weight"), &shape, if shape.len() == 1 { 1.0 } else { 0.0 });
            random(format!("{name}.bias"), &shape[shape.len() - 1..], 0.0);
        }
        let config = json!({
            "model_type": "gpt2", "n_embd": WIDTH, "n_head": HEADS, "n_inner": NEURONS,
            "n_layer": LAYERS, "n_positions": POSITIONS, "vocab_size": VOCABULARY,
            "layer_norm_epsilon": 0.01,
        });
        Self { config, tensors }
    }

    pub fn save(&self) -> TempDir {
        self.save_as("transformer.", "F32")
    }

    pub fn save_as(&self, prefix: &str, dtype: &str) -> TempDir {
        let folder = self.save_without_weights();
        let file = safetensors(self.tensors.iter(), prefix, dtype);
        fs::write(folder.path().join("model.safetensors"), file).unwrap();
        folder
    }

    /// Deals the tensors out to three shards in turn, so that each layer spans all of them.
    pub fn save_sharded(&self) -> TempDir {
        let (folder, mut weight_map) = (self.save_without_weights(), json!({}));
        for shard in 0..3 {
            let file = format!("model-{:05}-of-00003.safetensors", shard + 1);
            let tensors = self.tensors.iter().skip(shard).step_by(3);
            for (name, _) in tensors.clone() {
                weight_map[format!("transformer.{name}")] = json!(file);
            }
            fs::write(folder.path().join(file), safetensors(tensors, "transformer.", "F32"))
                .unwrap();
        }
        let index = json!({"metadata": {}, "weight_map": weight_map});
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        folder
    }

    fn save_without_weights(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        fs::write(folder.path().join("tokenizer.json"), tokenizer().to_string()).unwrap();
        folder
    }

    /// The logits that follow each of `tokens`.
    pub fn logits(&self, tokens: &[u32]) -> Vec<Vec<f64>> {
        let get = |name: &str| self.tensors[name].1.iter().map(|value| f64::from(*value));
        let row = |name: &str, index: usize| get(name).skip(index * WIDTH).take(WIDTH);
        let norm = |name: &str, x: &[f64]| -> Vec<f64> {
            let mean = x.iter().sum::<f64>() / WIDTH as f64;
            let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / WIDTH as f64;
            let terms = get(&format!("{name}.weight")).zip(get(&format!("{name}.bias")));
            terms.zip(x).map(|((g, b), x)| (x - mean) / (variance + 0.01).sqrt() * g + b).collect()
        };
        let linear = |name: &str, x: &[f64]| {
            let mut y: Vec<f64> = get(&format!("{name}.bias")).collect();
            let outputs = y.len();
            for (index, weight) in get(&format!("{name}.weight")).enumerate() {
                y[index % outputs] += x[index / outputs] * weight;
            }
            y
        };
        let gelu = |x: &f64| {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            0.5 * x * (1.0 + inner.tanh())
        };

        let mut past = vec![Vec::new(); LAYERS];
        let step = |(position, token): (usize, &u32)| {
            let terms = row("wte.weight", *token as usize).zip(row("wpe.weight", position));
            let mut x: Vec<f64> = terms.map(|(a, b)| a + b).collect();
            for (layer, past) in past.iter_mut().enumerate() {
                let name = |part| format!("h.{layer}.{part}");
                past.push(linear(&name("attn.c_attn"), &norm(&name("ln_1"), &x)));
                let attended = linear(&name("attn.c_proj"), &attend(past));
                x.iter_mut().zip(attended).for_each(|(x, y)| *x += y);
                let up = linear(&name("mlp.c_fc"), &norm(&name("ln_2"), &x));
                let down = linear(&name("mlp.c_proj"), &up.iter().map(gelu).collect::<Vec<_>>());
                x.iter_mut().zip(down).for_each(|(x, y)| *x += y);
            }
            let x = norm("ln_f", &x);
            let logit = |token| row("wte.weight", token).zip(&x).map(|(w, x)| w * x).sum();
            (0..VOCABULARY).map(logit).collect()
        };
        tokens.iter().enumerate().map(step).collect()
    }
}

fn safetensors<'a>(
    tensors: impl Iterator<Item = (&'a String, &'a (Vec<usize>, Vec<f32>))>,
    prefix: &str,
    dtype: &str,
) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, (shape, values)) in tensors {
        let start = data.len();
        values.iter().for_each(|value| match dtype {
            "F16" => data.extend_from_slice(&f16::from_f32(*value).to_le_bytes()),
            "BF16" => data.extend_from_slice(&bf16::from_f32(*value).to_le_bytes()),
            _ => data.extend_from_slice(&value.to_le_bytes()),
        });
        header[format!("{prefix}{name}")] =
            json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

/// `past` has each position's queries, keys and values. The last one asks.
fn attend(past: &[Vec<f64>]) -> Vec<f64> {
    let (query, size, mut mixed) = (&past[past.len() - 1], WIDTH / HEADS, Vec::new());
    for head in (0..HEADS).map(|head| head * size..(head + 1) * size) {
        let score = |qkv: &Vec<f64>| head.clone().map(|i| query[i] * qkv[WIDTH + i]).sum::<f64>();
        let weights: Vec<_> =
            past.iter().map(|qkv| (score(qkv) / (size as f64).sqrt()).exp()).collect();
        let total: f64 = weights.iter().sum();
        for i in head {
            let terms = past.iter().zip(&weights).map(|(qkv, weight)| weight * qkv[2 * WIDTH + i]);
            mixed.push(terms.sum::<f64>() / total);
        }
    }
    mixed
}

/// GPT-2's byte-level alphabet with no merges, and a truncation that `gpt2` must ignore.
fn tokenizer() -> Value {
    let mut stand_ins = 256..;
    let mut vocab = json!({END_OF_TEXT: 256});
    for byte in 0..256u32 {
        let is_printable = matches!(byte, 33..=126 | 161..=172 | 174..);
        let letter = if is_printable { byte } else { stand_ins.next().unwrap() };
        vocab[char::from_u32(letter).unwrap().to_string()] = json!(byte);
    }
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    json!({
        "version": "1.0", "pre_tokenizer": bytes, "decoder": bytes,
        "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

pub fn text_of(tokens: &[u32]) -> String {
    let bytes = |token: &u32| u8::try_from(*token).map_or(END_OF_TEXT.into(), |byte| vec![byte]);
    String::from_utf8_lossy(&tokens.iter().flat_map(bytes).collect::<Vec<_>>()).into()
}
