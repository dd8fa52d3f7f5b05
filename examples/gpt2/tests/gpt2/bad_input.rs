use std::fmt::Display;
use std::fs;

use serde_json::json;

use crate::tiny::{POSITIONS, Tiny};
use crate::{fails, gpt2, run};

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
fn a_missing_shard_is_named() {
    let (folder, shard) = (Tiny::new().save_sharded(), "model-00002-of-00003.safetensors");
    fs::remove_file(folder.path().join(shard)).unwrap();
    fails(&mut gpt2(&folder, "a", ""), &[shard, "No such file"]);
}

#[test]
fn a_bad_config_is_refused_with_its_key() {
    let tiny = Tiny::new();
    let folder = tiny.save();
    let refused = |config: &dyn Display, words: &[&str]| {
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        fails(&mut gpt2(&folder, "a", ""), &[&["config.json: "], words].concat());
    };
    let with = |key: &str, value| {
        let mut config = tiny.config.clone();
        config[key] = value;
        config
    };
    for (key, value, message) in [
        ("model_type", json!("llama"), "model_type is \"llama\""),
        ("activation_function", json!("relu"), "only \"gelu_new\" works"),
        ("tie_word_embeddings", json!(false), "only true works"),
        ("scale_attn_by_inverse_layer_idx", json!(true), "only false works"),
        ("n_head", json!(4), "no multiple of n_head"),
        ("n_head", json!(null), "invalid type: null"),
        ("n_layer", json!(3), "tensor h.2.ln_1.weight is missing"),
        ("vocab_size", json!(300), "is 300, but tensor wte.weight has the shape [257, 35]"),
        ("n_embd", json!(70), "is 70, but tensor wte.weight"),
        ("n_positions", json!(300), "is 300, but tensor wpe.weight"),
        ("n_inner", json!(null), "(its default is 140), but tensor h.0.mlp.c_fc.weight"),
        ("hidden_size", json!(70), "n_embd is 35, but its alias"),
        ("hidden_size", json!("35"), "must be 1 to"),
        ("layer_norm_epsilon", json!("1e-5"), "invalid type: string"),
        ("layer_norm_epsilon", json!(-1), "not negative"),
        ("layer_norm_epsilon", json!(1e99), "finite"),
    ] {
        refused(&with(key, value), &[key, message]);
    }
    for key in ["n_embd", "n_head", "n_inner", "n_layer", "n_positions", "vocab_size"] {
        for value in [json!(0), json!(-1), json!(u64::MAX), json!(2.5), json!("5"), json!([5])] {
            refused(&with(key, value), &[key]);
        }
        let mut config = tiny.config.clone();
        config.as_object_mut().unwrap().remove(key);
        refused(&config, &[&format!("{key} is not set")]);
    }
    refused(&"[]", &["expected a map"]);
    refused(&r#"{"layer_norm_epsilon": NaN}"#, &["layer_norm_epsilon"]);
}

#[test]
fn unused_layers_are_a_warning() {
    let mut tiny = Tiny::new();
    tiny.config["n_layer"] = json!(1);
    let output = run(&mut gpt2(tiny.save().path(), "a", "--tokens 1"));
    let warning = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && warning.contains("n_layer is 1, so not all"), "{output:?}");
}

#[test]
fn unusable_weights_are_refused() {
    let mut tiny = Tiny::new();
    fails(&mut gpt2(tiny.save_as("", "I32").path(), "a", ""), &["is I32", "F32, F16 and BF16"]);

    let mut uneven = Tiny::new();
    uneven.tensors.get_mut("h.1.mlp.c_fc.weight").unwrap().0.reverse();
    fails(
        &mut gpt2(uneven.save().path(), "a", ""),
        &["[211, 35], but config.json implies [35, 211]"],
    );
    uneven.tensors.remove("ln_f.bias");
    fails(&mut gpt2(uneven.save().path(), "a", ""), &["tensor ln_f.bias is missing"]);

    let (shape, values) = tiny.tensors.get_mut("wte.weight").unwrap();
    shape[0] = 100;
    values.truncate(100 * shape[1]);
    values[0] = f32::NAN;
    tiny.config["vocab_size"] = json!(100);
    fails(&mut gpt2(tiny.save().path(), "z", ""), &["token 122", "vocab_size is 100"]);
    fails(&mut gpt2(tiny.save().path(), "a", ""), &["NaN"]);
}
