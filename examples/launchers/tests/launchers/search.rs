use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use chipfork_test_support::needs;
use serde::Deserialize;
use tempfile::NamedTempFile;

use crate::{fails, pocl_environments, succeeds};

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Answer {
    rows: Vec<usize>,
    scores: Vec<f64>,
}

impl Answer {
    #[track_caller]
    fn of(command: &mut Command) -> Self {
        serde_json::from_str(&succeeds(command.arg("--json"))).unwrap()
    }

    #[track_caller]
    fn assert_is(&self, rows: &[usize], scores: &[f64], tolerance: f64) {
        assert_eq!((&self.rows[..], self.scores.len()), (rows, scores.len()));
        let is_close = self.scores.iter().zip(scores).all(|(a, b)| (a - b).abs() <= tolerance);
        assert!(is_close, "{:?} is not {scores:?}", self.scores);
    }
}

fn search(options: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_search"));
    command.args(options.split_whitespace());
    command
}

/// The same, after `ulimit` with these arguments.
fn limited(ulimit: &str, options: &str) -> Command {
    let mut command = Command::new("sh");
    let script = format!(r#"ulimit {ulimit}; exec "$0" "$@""#);
    command.args(["-ec", &script, env!("CARGO_BIN_EXE_search")]).args(options.split_whitespace());
    command.env_remove("MALLOC_ARENA_MAX");
    command
}

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

fn fixture(name: &str) -> PathBuf {
    data("matrix").join(name)
}

/// The matrix as two `.npy` files: one that chips read, at an odd offset, and one to convert.
fn saved<const COLUMNS: usize>(rows: &[[f32; COLUMNS]]) -> [NamedTempFile; 2] {
    ["<f4", ">f4"].map(|descr| {
        let shape = (rows.len(), COLUMNS);
        let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape:?}}}");
        let mut bytes =
            [b"\x93NUMPY\x01\x00\x65\x00", format!("{header:100}\n").as_bytes()].concat();
        let encode = if descr == "<f4" { f32::to_le_bytes } else { f32::to_be_bytes };
        rows.as_flattened().iter().for_each(|value| bytes.extend_from_slice(&encode(*value)));
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        file
    })
}

/// The answer, which must be the same to the bit however the matrix is loaded and sharded.
#[track_caller]
fn answer<const COLUMNS: usize>(rows: &[[f32; COLUMNS]], options: &str) -> Answer {
    let files = saved(rows);
    let first = Answer::of(search(options).arg(files[0].path()));
    for (file, chips) in files.iter().flat_map(|file| ["1", "3", "9"].map(|chips| (file, chips))) {
        assert_eq!(Answer::of(search(options).arg(file.path()).args(["--chips", chips])), first);
    }
    first
}

#[test]
fn distilgpt2_matches_numpy_on_one_two_and_three_chips_and_on_opencl() {
    #[derive(Deserialize)]
    struct Case {
        row: usize,
        rows: Vec<usize>,
        scores: Vec<f64>,
    }
    #[derive(Deserialize)]
    struct Reference {
        cases: [Case; 4],
    }

    let Some(folder) = needs::distilgpt2() else { return };
    let model = Path::new(&folder).join("model.safetensors");
    let reference: Reference =
        serde_json::from_slice(&fs::read(data("distilgpt2-search.json")).unwrap()).unwrap();
    let environments = pocl_environments();
    for Case { row, rows, scores } in reference.cases {
        for chips in 1..=3 {
            let options = format!("--tensor transformer.wte.weight --row {row} --chips {chips}");
            // One chip's 147 MiB fit only if its threads leave the addresses to them.
            Answer::of(limited("-v 1000000", &options).arg(&model)).assert_is(&rows, &scores, 1e-4);
        }
        for environment in &environments {
            let options = format!("--tensor transformer.wte.weight --row {row} --backend opencl");
            let answer = Answer::of(search(&options).arg(&model).envs(*environment));
            answer.assert_is(&rows, &scores, 1e-4);
        }
    }
}

#[test]
fn on_opencl_it_checks_itself_and_copes_with_extreme_rows() {
    for environment in pocl_environments() {
        let opencl = |options: &str| {
            let mut command = search(options);
            command.args(["--backend", "opencl"]).envs(environment);
            command
        };
        let text = succeeds(opencl("--top 20000").env("POCL_DEVICES", "pthread"));
        assert!(text.contains("same answer") && text.contains("a host endpoint"), "{text}");

        let [file, _] = saved(&[[f32::MAX, f32::MAX], [1e-45, 0.0], [-f32::MAX, 0.0], [0.0, 0.0]]);
        let half = 0.5f64.sqrt();
        let answer = Answer::of(opencl("").arg(file.path()));
        answer.assert_is(&[0, 1, 3, 2], &[1.0, half, 0.0, -half], 1e-6);
        let [one_row, _] = saved(&[[0.0, 0.0]]);
        Answer::of(opencl("").arg(one_row.path())).assert_is(&[0], &[0.0], 0.0);
        for bad in [f32::NAN, f32::INFINITY] {
            let [file, _] = saved(&[[1.0, 0.0], [0.0, bad]]);
            fails(opencl("").arg(file.path()), &["row 1 ", "NaN or an infinity"]);
        }
        fails(&mut opencl("--chips 3"), &["no OpenCL device 2"]);
    }
}

#[test]
fn without_a_file_it_checks_itself_and_shows_a_refusal() {
    for (options, reason) in [("", "a different chip"), ("--chips 1", "a host endpoint")] {
        let text = succeeds(&mut search(options));
        for words in ["0   1.000000", "same answer", "UNSUPPORTED_ENDPOINT_RELATION", reason] {
            assert!(text.contains(words), "{words:?} is not in {text}");
        }
    }
    let answer = Answer::of(&mut search("--row 19999 --top 99999 --chips 3"));
    assert_eq!((answer.rows.len(), answer.rows[0]), (20_000, 19_999));
}

#[test]
fn every_file_layout_gives_the_same_matches() {
    let mut names = vec!["version-2.npy".to_owned(), "version-3.npy".to_owned()];
    for float in ["f16", "f32", "f64"] {
        names.extend(["le-c", "le-f", "be-c", "be-f"].map(|how| format!("{float}-{how}.npy")));
    }
    names.extend(["f16", "bf16", "f32", "one-matrix"].map(|name| format!("{name}.safetensors")));
    names.extend(["stored", "compressed", "zip64", "one-matrix"].map(|name| format!("{name}.npz")));
    names.push("int64.npy".to_owned());
    // Four times the rows are (-4, -3, -2), (-1, 0, 1), (2, 3, 4), (5, 6, 7) and (8, 9, 10).
    let scores = [(110.0, 110.0), (164.0, 245.0), (56.0, 29.0), (2.0, 2.0), (-52.0, 29.0)]
        .map(|(dot, square)| dot / f64::sqrt(110.0 * square));
    let check = |command: &mut Command| {
        Answer::of(command.args(["--row", "3"])).assert_is(&[3, 4, 2, 1, 0], &scores, 1e-12);
    };
    names.iter().for_each(|name| check(search("").arg(fixture(name))));
    check(search("--tensor wte").arg(fixture("model.safetensors")));
    check(search("--tensor transformer.wte.weight").arg(fixture("sharded")));
    let mut in_folder = search("model.safetensors.index.json --tensor transformer.wte.weight");
    check(in_folder.current_dir(fixture("sharded")));
    check(search("/dev/stdin").stdin(File::open(fixture("f32.safetensors")).unwrap()));
}

#[test]
fn the_table_lists_rows_and_scores() {
    let [file, _] = saved(&[[3.0, 4.0], [-1.0, 0.0]]);
    let text = succeeds(search("").arg(file.path()));
    assert_eq!(text, "       row      score\n         0   1.000000\n         1  -0.600000\n");
}

#[test]
fn ties_go_to_the_lower_row_even_before_the_query() {
    let rows = [[7.0, 14.0], [2.0, 1.0], [6.0, 3.0], [1.0, 2.0], [22.0, 11.0], [3.0, 6.0]];
    answer(&rows, "--row 3 --top 5").assert_is(&[0, 3, 5, 1, 2], &[1.0, 1.0, 1.0, 0.8, 0.8], 1e-15);
    answer(&[[0.1, 0.7]; 100], "--row 99 --top 3").assert_is(&[0, 1, 2], &[1.0; 3], 0.0);
}

#[test]
fn zero_rows_score_zero_and_tie_with_orthogonal_ones() {
    let rows = [[1.0, 0.0], [0.0, -1.0], [-1.0, 0.0], [0.0, 0.0], [0.0, 2.0], [-0.0, -0.0]];
    let scores = [1.0, 0.0, 0.0, 0.0, 0.0, -1.0];
    answer(&rows, "--row 2").assert_is(&[2, 1, 3, 4, 5, 0], &scores, 0.0);
    answer(&rows, "--row 3").assert_is(&[0, 1, 2, 3, 4, 5], &[0.0; 6], 0.0);
}

#[test]
fn huge_and_tiny_values_keep_their_cosine() {
    let rows = [[f32::MAX, f32::MAX], [1e-45, 0.0], [-f32::MAX, 0.0]];
    let half = 0.5f64.sqrt();
    answer(&rows, "--row 0").assert_is(&[0, 1, 2], &[1.0, half, -half], 1e-15);
    answer(&rows, "--row 1").assert_is(&[1, 0, 2], &[1.0, half, -1.0], 1e-15);
}

#[test]
fn top_is_capped_by_the_rows_and_may_be_zero() {
    let rows = [[1.0], [-2.0]];
    answer(&rows, &format!("--top {}", usize::MAX)).assert_is(&[0, 1], &[1.0, -1.0], 0.0);
    answer(&rows, "--top 0").assert_is(&[], &[], 0.0);
}

#[test]
fn a_shard_that_is_converted_in_several_pieces_keeps_its_row_numbers() {
    let mut rows = vec![[0.0; 1000]; 4300];
    (rows[7][999], rows[4250][999], rows[4299][999]) = (1.0, 2.0, 3.0);
    let [_, converted] = saved(&rows);
    let answer = Answer::of(search("--row 7 --top 4 --chips 1").arg(converted.path()));
    answer.assert_is(&[7, 4250, 4299, 0], &[1.0, 1.0, 1.0, 0.0], 0.0);
}

#[test]
fn a_row_that_is_not_finite_is_named() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for file in saved(&[[1.0, 0.0], [0.0, 0.0], [1.0, 1.0], [1.0, bad], [1.0, 2.0], [bad, 0.0]])
        {
            for (query, named) in [(0, "row 3 "), (1, "row 3 "), (2, "row 3 "), (5, "row 5 ")] {
                let options = format!("--json --chips 3 --row {query}");
                fails(search(&options).arg(file.path()), &[named, "NaN or an infinity"]);
            }
        }
    }
}

#[test]
fn bad_options_are_refused_with_their_cause() {
    for (options, words) in [
        ("--chips 0", ["--chips", "1..=64"]),
        ("--chips 65", ["--chips", "1..=64"]),
        ("--backend abacus", ["--backend", "cpu, opencl, cuda, hip"]),
        ("--row 5", ["no row 5", "0 to 4"]),
        ("--row 18446744073709551615", ["no row 18446744073709551615", "0 to 4"]),
        ("--row -1", ["--row", "'-1'"]),
        ("--top many", ["--top", "'many'"]),
        ("--tensor wte", ["\"wte\"", "matrix"]),
    ] {
        fails(search(options).arg(fixture("f32.safetensors")), &words);
    }
    fails(&mut search("--tensor wte"), &["FILE"]);
}

#[test]
fn bad_files_are_refused_with_their_cause() {
    for (name, cause) in [
        ("absent.npy", "No such file"),
        ("3d.npy", "wrong shape [5, 3, 1]"),
        ("no-rows.npy", "no rows"),
        ("bool.npy", "unsupported dtype"),
        ("model.safetensors", "--tensor"),
        ("..", "a directory"),
    ] {
        fails(search("--json").arg(fixture(name)), &[name, cause]);
    }
    let [file, _] = saved(&[[1.0; 4]; 4]);
    file.as_file().set_len(130).unwrap();
    fails(search("--json").arg(file.path()), &["truncated"]);
}

#[test]
fn it_runs_under_a_limit_on_addresses_or_names_the_limit() {
    let file = fixture("compressed.npz");
    let expected = Answer::of(search("").arg(&file));
    for (kibibytes, chips) in [(450_000, 2), (600_000, 2), (1_000_000, 16), (4_000_000, 16)] {
        let mut command = limited(&format!("-v {kibibytes}"), &format!("--chips {chips}"));
        assert_eq!(Answer::of(command.arg(&file)), expected);
    }
    fails(limited("-v 100000", "").arg(&file), &["OUT_OF_MEMORY", "ulimit -v"]);
}

#[test]
fn an_archive_that_cannot_be_unpacked_names_the_way_out() {
    let without_tmpdir = |name| {
        let mut command = search("");
        command.env("TMPDIR", "/no/such").arg(fixture(name));
        command
    };
    fails(&mut without_tmpdir("compressed.npz"), &["cannot unpack", "TMPDIR"]);
    assert_eq!(Answer::of(&mut without_tmpdir("stored.npz")).rows.len(), 5);
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_a_full_disk_does_not() {
    let (_, writer) = io::pipe().unwrap();
    succeeds(search("--top 20000").stdout(writer));
    for options in ["", "--json"] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        fails(search(options).stdout(full), &["cannot print", "No space left"]);
    }
}
