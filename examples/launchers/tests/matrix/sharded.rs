//! A model in two shards, from transformers' `save_pretrained`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use chipfork_examples::matrix::{Matrix, list_tensors};
use serde_json::json;
use tempfile::TempDir;

use crate::{assert_refused, fixture, fixture_rows, within_deadline};

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
/// In the first shard.
const WTE: &str = "transformer.wte.weight";

/// The model as Hugging Face's cache holds it: links to blobs in another folder. Also returns its index.
fn cached() -> (TempDir, PathBuf) {
    let cache = TempDir::new().unwrap();
    let (snapshot, blobs) = (cache.path().join("snapshots/7"), cache.path().join("blobs"));
    [&snapshot, &blobs].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    for (blob, name) in [("a", INDEX), ("b", SHARDS[0]), ("c", SHARDS[1])] {
        fs::copy(fixture("sharded").join(name), blobs.join(blob)).unwrap();
        symlink(Path::new("../../blobs").join(blob), snapshot.join(name)).unwrap();
    }
    (cache, snapshot.join(INDEX))
}

#[track_caller]
fn assert_reads(path: &Path, tensor: Option<&str>) {
    assert_eq!(Matrix::open(path, tensor).unwrap().read_rows(0..5).unwrap(), fixture_rows(0..5));
}

#[test]
fn the_index_and_its_folder_lead_to_every_tensor() {
    within_deadline(|| {
        let (_cache, index) = cached();
        for path in [&index, index.parent().unwrap(), &fixture("sharded")] {
            assert_reads(path, Some(WTE));
            assert_eq!(list_tensors(path).unwrap().len(), 16);
            let matrix = Matrix::open(path, Some("transformer.h.0.mlp.c_fc.weight")).unwrap();
            assert!(matrix.path().ends_with(SHARDS[1]) && matrix.rows() == 3);
        }
        assert_refused(&index, None, "--tensor; the usable matrices are: transformer.h.0.");
        assert_refused(&index, Some("wte"), WTE);
    });
}

#[test]
fn the_only_usable_matrix_of_all_shards_needs_no_name() {
    within_deadline(|| {
        let (_cache, index) = cached();
        let map = json!({"weight_map": {WTE: SHARDS[0], "transformer.ln_f.bias": SHARDS[1]}});
        fs::write(&index, format!("\u{feff}\r\n{map}\r\n")).unwrap();
        assert_reads(&index, None);
    });
}

#[test]
fn a_single_file_in_the_folder_goes_before_the_index() {
    within_deadline(|| {
        let (_cache, index) = cached();
        fs::copy(fixture("f16.safetensors"), index.with_file_name("model.safetensors")).unwrap();
        assert_reads(index.parent().unwrap(), None);
    });
}

#[test]
fn a_bad_shard_is_named_if_it_is_needed() {
    within_deadline(|| {
        let (_cache, index) = cached();
        let shard = index.with_file_name(SHARDS[1]);
        let check = |cause: &str| {
            assert_refused(&index, None, &format!("shard {}: {cause}", SHARDS[1]));
            assert_reads(&index, Some(WTE));
            assert_refused(&index, Some("wte"), "no tensor is named");
        };
        fs::write(&shard, &fs::read(&shard).unwrap()[..1000]).unwrap();
        check("the file is truncated");
        fs::copy(fixture("f32.safetensors"), &shard).unwrap();
        check("it has no tensor transformer.h.0.attn.c_attn.bias");
        for other in [&fixture("checkpoint.pt"), &index] {
            fs::copy(other, &shard).unwrap();
            check("this is not a safetensors file");
        }
        fs::remove_file(&shard).unwrap();
        check("cannot read the file: No such file");
    });
}

#[test]
fn a_bad_index_is_explained() {
    within_deadline(|| {
        let (cache, index) = cached();
        let with_shard = |shard| json!({"weight_map": {WTE: shard}}).to_string();
        let absolute = cache.path().join("blobs/b");
        for (text, expected) in [
            (with_shard(json!("../../blobs/b")), "shard ../../blobs/b: its name leads out"),
            (with_shard(json!(absolute)), "its name leads out of the index's folder"),
            (with_shard(json!("")), "a directory"),
            (with_shard(json!(7)), "weight_map.transformer.wte.weight: invalid type"),
            (with_shard(json!(SHARDS[0])) + "}", "trailing characters"),
            (with_shard(json!(SHARDS[0]))[..30].to_owned(), "EOF while parsing"),
            (json!({"weight_map": {}}).to_string(), "no tensors"),
            (json!({"model_type": "gpt2"}).to_string(), "missing field `weight_map`"),
        ] {
            fs::write(&index, text).unwrap();
            assert_refused(&index, None, expected);
        }
        fs::File::options().write(true).open(&index).unwrap().set_len(1 << 40).unwrap();
        assert_refused(&index, None, "over the limit");
    });
}
