use std::fs;

use serde_json::json;

use crate::tiny::{POSITIONS, Tiny};
use crate::{fails, gpt2};

#[test]
fn impossible_requests_are_refused() {
    let folder = Tiny::new().save();
    fails(&mut gpt2(&folder, "", ""), &["prompt is empty"]);
    let long = "a".repeat(POSITIONS + 1);
    fails(&mut gpt2(&folder, &long, "--tokens 1"), &["302 tokens", "context length of 301"]);
    for (options, message) in [
        ("--tokens 301", "context length of 301"),
        ("--tokens 18446744073709551615", "context length of 301"),
        ("--tokens 0", "--tokens must be at least 1"),
        ("--chips 0", "--chips must be at least 1"),
        ("--chips -1", "--chips"),
        ("--chips 6", "5 attention heads; use 1 to 5 chips"),
        ("--kill-chip 2 --after-tokens 1", "no chip 2"),
        ("--kill-chip 0 --after-tokens 33", "never reached"),
        ("--kill-chip 0", "--after-tokens"),
        ("--logits /dev/full", "--logits"),
        ("--trace /dev/null/trace.json", "/dev/null/trace.json"),
    ] {
        fails(&mut gpt2(&folder, "a", options), &[message]);
    }
}

#[test]
fn missing_and_damaged_files_are_named() {
    let tiny = Tiny::new();
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        let folder = tiny.save();
        let path = folder.path().join(name);
        let whole = fs::read(&path).unwrap();
        for len in [0, 20, whole.len() - 1] {
            fs::write(&path, &whole[..len]).unwrap();
            fails(&mut gpt2(&folder, "a", ""), &[name]);
        }
        fails(&mut gpt2(&path, "a", ""), &["give the model's folder"]);
        fs::remove_file(&path).unwrap();
        fails(&mut gpt2(&folder, "a", ""), &[&format!("has no file {name}")]);
        fails(&mut gpt2(&path, "a", ""), &["neither a folder nor a name"]);
    }
}

#[test]
fn other_architectures_are_refused() {
    for (key, value, message) in [
        ("model_type", json!("llama"), "model_type is \"llama\""),
        ("activation_function", json!("relu"), "activation_function"),
        ("tie_word_embeddings", json!(false), "tie_word_embeddings"),
        ("scale_attn_by_inverse_layer_idx", json!(true), "scale_attn_by_inverse_layer_idx"),
        ("n_head", json!(0), "n_head is 0"),
        ("n_head", json!(4), "no multiple of n_head"),
        ("n_embd", json!(u64::MAX), "n_embd is"),
        ("n_layer", json!(3), "tensor h.2.ln_1.weight is missing"),
        ("vocab_size", json!(300), "[257, 35], but config.json implies [300, 35]"),
    ] {
        let mut tiny = Tiny::new();
        tiny.config[key] = value;
        fails(&mut gpt2(tiny.save().path(), "a", ""), &[message]);
    }
}

#[test]
fn unusable_weights_are_refused() {
    let mut tiny = Tiny::new();
    fails(&mut gpt2(tiny.save_as("", "I32").path(), "a", ""), &["is I32", "F32, F16 and BF16"]);

    let (shape, values) = tiny.tensors.get_mut("wte.weight").unwrap();
    shape[0] = 100;
    values.truncate(100 * shape[1]);
    values[0] = f32::NAN;
    tiny.config["vocab_size"] = json!(100);
    fails(&mut gpt2(tiny.save().path(), "z", ""), &["token 122", "vocab_size is 100"]);
    fails(&mut gpt2(tiny.save().path(), "a", ""), &["NaN"]);
}
