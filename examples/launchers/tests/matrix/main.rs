//! Reading matrices. The fixtures in `data/matrix` are written by `data/generate.py`.

mod npz;
mod sharded;

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use chipfork_examples::matrix::{Cause, Matrix};
use tempfile::NamedTempFile;

fn within_deadline(test: fn()) {
    let (running, finished) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _running = running;
        test();
    });
    let outcome = finished.recv_timeout(Duration::from_secs(120));
    assert_ne!(outcome, Err(RecvTimeoutError::Timeout), "the test hung");
    thread.join().expect("the test failed");
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/matrix").join(name)
}

/// Every fixture that holds the 5 × 3 matrix, and no other.
fn readable_fixtures() -> Vec<String> {
    let mut names = vec!["version-2.npy".to_owned(), "version-3.npy".to_owned()];
    for float in ["f16", "f32", "f64"] {
        names.extend(["le-c", "le-f", "be-c", "be-f"].map(|how| format!("{float}-{how}.npy")));
    }
    names.extend(["f16", "bf16", "f32", "f64", "one-matrix"].map(|s| format!("{s}.safetensors")));
    names
}

fn fixture_rows(range: Range<usize>) -> Vec<f32> {
    (range.start * 3..range.end * 3).map(|index| (index as f32 - 4.0) / 4.0).collect()
}

fn file_with(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn npy_with(header: &str, data: &[u8]) -> NamedTempFile {
    let length = u32::try_from(header.len()).unwrap().to_le_bytes();
    file_with(&[b"\x93NUMPY\x02\x00", &length[..], header.as_bytes(), data].concat())
}

fn npy_header(descr: &str, fortran: &str, shape: &str) -> String {
    format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n")
}

fn safetensors_with(header: &str, data: &[u8]) -> NamedTempFile {
    file_with(&[&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat())
}

fn safetensors_header(shape: &str, end: u64) -> String {
    format!(r#"{{"m":{{"dtype":"F32","shape":{shape},"data_offsets":[0,{end}]}}}}"#)
}

fn grow(file: &NamedTempFile, bytes: u64) {
    let file = file.as_file();
    file.set_len(file.metadata().unwrap().len() + bytes).unwrap();
}

#[track_caller]
fn assert_refused(path: impl AsRef<Path>, tensor: Option<&str>, expected: &str) {
    let path = path.as_ref();
    let message = Matrix::open(path, tensor).expect_err(expected).to_string();
    assert!(message.starts_with(&format!("{}: ", path.display())), "{message}");
    assert!(message.contains(expected), "{expected:?} is not in {message:?}");
    assert!(message.len() < path.as_os_str().len() + 400, "too long: {message}");
    assert!(!message.contains(char::is_control), "{message:?}");
}

#[test]
fn every_range_of_every_layout_reads_the_saved_values() {
    within_deadline(|| {
        for name in readable_fixtures() {
            let matrix = Matrix::open(&fixture(&name), None).unwrap();
            assert_eq!((matrix.rows(), matrix.columns()), (5, 3), "{name}");
            for range in (0..=5).flat_map(|start| (start..=5).map(move |end| start..end)) {
                let values = matrix.read_rows(range.clone()).unwrap();
                assert_eq!(values, fixture_rows(range), "{name}");
            }
        }
    });
}

#[test]
fn integers_of_every_width_sign_and_order_keep_their_values() {
    within_deadline(|| {
        for (sign, size) in ['i', 'u'].into_iter().flat_map(|s| [1, 2, 4, 8].map(|n| (s, n))) {
            let count = 1i128 << (8 * size);
            let lowest = if sign == 'i' { -count / 2 } else { 0 };
            let expected = [lowest, lowest + count - 1, 1, 2, 3, 4].map(|value| value as f32);
            let check = |file, name: String| {
                let matrix = Matrix::open(&fixture(file), Some(&name)).unwrap();
                assert_eq!(matrix.read_rows(0..2).unwrap(), expected, "{name} in {file}");
            };
            check("integers.safetensors", format!("<{sign}{size}C"));
            for (endian, order) in [('<', 'C'), ('<', 'F'), ('>', 'C'), ('>', 'F')] {
                check("integers.npz", format!("{endian}{sign}{size}{order}"));
            }
        }
    });
}

#[test]
fn only_native_row_major_f32_has_an_offset() {
    within_deadline(|| {
        let native: &[&str] = if cfg!(target_endian = "little") {
            &[
                "f32-le-c.npy",
                "version-2.npy",
                "version-3.npy",
                "f32.safetensors",
                "one-matrix.safetensors",
            ]
        } else {
            &["f32-be-c.npy"]
        };
        for name in readable_fixtures() {
            let offset = Matrix::open(&fixture(&name), None).unwrap().f32_offset();
            assert_eq!(offset.is_some(), native.contains(&name.as_str()), "{name}");
            if let Some(offset) = offset {
                let mut values = [0.0_f32; 15];
                let file = File::open(fixture(&name)).unwrap();
                file.read_exact_at(bytemuck::cast_slice_mut(&mut values), offset).unwrap();
                assert_eq!(values[..], fixture_rows(0..5), "{name}");
            }
        }
    });
}

#[test]
fn tall_and_wide_matrices_read_correctly_across_batches() {
    within_deadline(|| {
        for (rows, columns) in [(4500, 70), (2100, 70), (3, 150_000), (1, 9), (9, 1)] {
            let value = |row: usize, column: usize| (row * columns + column) as f32;
            for fortran in ["False", "True"] {
                let data: Vec<_> = (0..rows * columns)
                    .map(|index| match fortran {
                        "True" => value(index % rows, index / rows),
                        _ => value(index / columns, index % columns),
                    })
                    .map(|value| f64::from(value).to_be_bytes())
                    .collect();
                let header = npy_header(">f8", fortran, &format!("({rows}, {columns})"));
                let file = npy_with(&header, data.as_flattened());
                let matrix = Matrix::open(file.path(), None).unwrap();
                for range in [0..rows, 1..rows, rows / 3..rows / 3 + 1, rows - 1..rows] {
                    let expected = (range.start * columns..range.end * columns).map(|i| i as f32);
                    let values = matrix.read_rows(range.clone()).unwrap();
                    assert!(values.into_iter().eq(expected), "{range:?} of {header}");
                }
            }
        }
    });
}

#[test]
fn a_row_of_a_huge_sparse_file_is_read_without_the_rest() {
    within_deadline(|| {
        const ROWS: usize = 1 << 33;
        const BYTES: u64 = ROWS as u64 * 2 * 4;
        for file in [
            npy_with(&npy_header("<f4", "False", &format!("({ROWS}, 2)")), &[]),
            npy_with(&npy_header("<f4", "True", &format!("({ROWS}, 2)")), &[]),
            safetensors_with(&safetensors_header(&format!("[{ROWS},2]"), BYTES), &[]),
        ] {
            let last = file.as_file().metadata().unwrap().len() + BYTES - 4;
            file.as_file().write_all_at(&7.0_f32.to_le_bytes(), last).unwrap();
            let matrix = Matrix::open(file.path(), None).unwrap();
            assert_eq!(matrix.read_rows(ROWS - 1..ROWS).unwrap(), [0.0, 7.0]);
        }
    });
}

#[test]
fn f64_rows_beyond_f32_keep_their_direction() {
    within_deadline(|| {
        for name in ["extremes-c.npy", "extremes-f.npy"] {
            let values = Matrix::open(&fixture(name), None).unwrap().read_rows(0..9).unwrap();
            let (rows, _) = values.as_chunks::<3>();
            for &[x, y, z] in &rows[..6] {
                let norm = (x * x + y * y + z * z).sqrt();
                let error = (x / norm - 0.6).abs() + (y / norm + 0.8).abs();
                assert!(error < 1e-6, "{name}: {x} {y} {z}");
            }
            assert_eq!(rows[6..8], [[3.0, -4.0, 0.0], [0.0; 3]]);
            let [nan, infinite, large] = rows[8];
            assert!(nan.is_nan() && infinite == f32::NEG_INFINITY && large.is_normal());
        }
    });
}

#[test]
fn npy_headers_from_python_2_and_other_writers_are_read() {
    within_deadline(|| {
        let data: Vec<_> = fixture_rows(0..5).into_iter().flat_map(f32::to_le_bytes).collect();
        for header in [
            &npy_header("<f4", "False", "(5L, 3L)"),
            " {'descr': '<f4',\n 'fortran_order': False,\r\n 'shape': (5, 3)}",
            r#"{"shape":(5,3,),"fortran_order":False,"descr":"<f4"}"#,
        ] {
            let file = npy_with(header, &data);
            let matrix = Matrix::open(file.path(), None).unwrap();
            assert_eq!(matrix.read_rows(0..5).unwrap(), fixture_rows(0..5));
        }
    });
}

#[test]
fn the_first_of_several_appended_arrays_is_read() {
    within_deadline(|| {
        let matrix = Matrix::open(&fixture("appended.npy"), None).unwrap();
        assert_eq!(matrix.read_rows(0..5).unwrap(), fixture_rows(0..5));
    });
}

#[test]
fn a_header_length_that_looks_like_a_pickle_is_still_safetensors() {
    within_deadline(|| {
        let header = format!("{:640}", safetensors_header("[1,1]", 4));
        let file = safetensors_with(&header, &2.0_f32.to_le_bytes());
        assert_eq!(Matrix::open(file.path(), None).unwrap().read_rows(0..1).unwrap(), [2.0]);
    });
}

#[test]
fn a_name_picks_its_tensor() {
    within_deadline(|| {
        let open = |name| Matrix::open(&fixture("model.safetensors"), Some(name)).unwrap();
        assert_eq!(open("wte").read_rows(0..5).unwrap(), fixture_rows(0..5));
        assert_eq!(open("layer.7").read_rows(0..1).unwrap(), [7.0, 7.0]);
    });
}

#[test]
fn a_bad_choice_of_tensor_is_explained() {
    within_deadline(|| {
        let model = fixture("model.safetensors");
        assert_refused(&model, None, "--tensor; the usable matrices are: wte, ids, layer.0,");
        assert_refused(&model, None, "layer.5 and 4 more");
        assert_refused(&model, Some("wpe"), "named \"wpe\"; the usable matrices are: wte,");
        assert_refused(&model, Some("bias"), "[3]: expected a 2-D matrix, found a 1-D array");
        assert_refused(&model, Some("mask"), "tensor mask: unsupported dtype BOOL");
        assert_refused(&model, Some("empty"), "has no rows");
        assert_refused(fixture("one-matrix.safetensors"), Some("__metadata__"), "no tensor is");
        assert_refused(
            fixture("no-matrix.safetensors"),
            None,
            "no usable matrix; tensor mask: wrong shape",
        );
        assert_refused(fixture("f32-le-c.npy"), Some("wte"), "leave out --tensor");
    });
}

#[test]
fn arrays_that_are_not_matrices_of_real_numbers_are_explained() {
    within_deadline(|| {
        for (name, expected) in [
            ("0d.npy", "found a 0-D array"),
            ("1d.npy", "wrong shape [15]: expected a 2-D matrix, found a 1-D array"),
            ("3d.npy", "wrong shape [5, 3, 1]"),
            ("no-rows.npy", "[0, 3]: the matrix has no rows"),
            ("no-columns.npy", "[5, 0]: the matrix has no columns"),
            ("bool.npy", "unsupported dtype '|b1' (booleans); expected float16,"),
            ("complex64.npy", "'<c8' (complex numbers)"),
            ("object.npy", "pickled Python objects"),
            ("structured.npy", "a structured array"),
        ] {
            assert_refused(fixture(name), None, expected);
        }
    });
}

#[test]
fn other_kinds_of_file_are_named() {
    within_deadline(|| {
        assert_refused(fixture("checkpoint.pt"), None, "PyTorch checkpoint");
        assert_refused(fixture("list.pickle"), None, "Python pickle");
        let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
        assert_refused(file_with(pointer), None, "Git LFS pointer");
        assert_refused(file_with(b"1.0,2.0\n3.0,4.0\n"), None, "neither a safetensors nor");
        assert_refused(file_with(b""), None, "the file is empty");

        let directory = tempfile::tempdir().unwrap();
        let fifo = directory.path().join("fifo");
        assert_refused(&directory, None, "a directory");
        assert_refused(&fifo, None, "No such file");
        assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
        assert_refused(&fifo, None, "a pipe");
    });
}

#[test]
fn absurd_npy_headers_are_refused() {
    within_deadline(|| {
        for (shape, expected) in [
            ("(4294967296, 4294967296)", "too large for any file"),
            ("(4611686018427387903, 1)", "too large for any file"),
            ("(99999999999999999999999, 1)", "cannot be larger than u64"),
            ("(1000000000, 1000000000)", "truncated"),
            ("(-1, 1)", "cannot be negative"),
            ("(1, 1)", "accounts for only"),
            ("(1, 2), \x1b[2J: 0", "invalid .npy header: expected"),
            ("(1, 2)} {", "invalid .npy header: expected"),
            (&"(".repeat(500_000), "too deeply nested"),
            (&"{".repeat(500_000), "too deeply nested"),
            (&"{".repeat(40), "too deeply nested"),
            (&format!("({})", "1,".repeat(100_000)), "too long"),
            (&format!("({})", "1,".repeat(400)), "400-D"),
        ] {
            assert_refused(npy_with(&npy_header("<f4", "False", shape), &[0; 8]), None, expected);
        }
        assert_refused(
            npy_with("{'shape': (1, 1), 'fortran_order': False}", &[0; 4]),
            None,
            "missing key 'descr'",
        );
        assert_refused(file_with(b"\x93NUMPY\x04\x00\0\0\0\0"), None, "unknown version 4.0");
        let huge = file_with(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{");
        grow(&huge, 1 << 32);
        assert_refused(huge, None, "claims 4294967295 bytes");
    });
}

#[test]
fn absurd_safetensors_headers_are_refused() {
    within_deadline(|| {
        for (shape, end, expected) in [
            ("[4294967296,4294967296]", 8, "overflow"),
            ("[1,3]", 8, "invalid shape"),
            ("[1,1]", 4, "accounts for only"),
            ("[-1,2]", 8, "invalid safetensors header"),
            ("[268435456,268435456]", 1 << 58, "truncated"),
            (&"[".repeat(500_000), 8, "recursion limit"),
        ] {
            let file = safetensors_with(&safetensors_header(shape, end), &[0; 8]);
            assert_refused(file, None, expected);
        }
        for length in [1 << 31, u64::MAX] {
            let huge = file_with(&[&length.to_le_bytes()[..], b"{\""].concat());
            grow(&huge, 1 << 32);
            assert_refused(huge, None, &format!("claims {length} bytes"));
        }
    });
}

#[test]
fn rows_outside_the_matrix_are_refused() {
    within_deadline(|| {
        let matrix = Matrix::open(&fixture("f32-le-c.npy"), None).unwrap();
        for (start, end) in [(0, 6), (6, 6), (3, 2), (0, usize::MAX)] {
            let message = matrix.read_rows(start..end).unwrap_err().to_string();
            let expected = format!("rows {start}..{end}: the matrix has 5 rows");
            assert!(message.ends_with(&expected), "{message}");
        }
    });
}

#[test]
fn truncation_at_any_byte_is_reported_with_the_sizes() {
    within_deadline(|| {
        for name in readable_fixtures() {
            let bytes = fs::read(fixture(&name)).unwrap();
            let (file, whole) = (file_with(&bytes), bytes.len() as u64);
            let shorter = whole - 1;
            file.as_file().set_len(shorter).unwrap();
            let both = format!("has {shorter} bytes, but its header calls for at least {whole}");
            assert_refused(&file, None, &both);

            for size in (1..whole).rev() {
                file.as_file().set_len(size).unwrap();
                match Matrix::open(file.path(), None).unwrap_err().cause {
                    Cause::TooShort { actual } => assert!(actual == size && size <= 8),
                    Cause::Truncated { needed, actual } => {
                        assert!(actual == size && size < needed && needed <= whole, "{name}");
                    }
                    other => panic!("{name} cut to {size} bytes: {other}"),
                }
            }
        }
    });
}

#[test]
fn a_file_that_shrinks_after_opening_is_reported() {
    within_deadline(|| {
        for name in readable_fixtures() {
            let file = file_with(&fs::read(fixture(&name)).unwrap());
            let matrix = Matrix::open(file.path(), None).unwrap();
            file.as_file().set_len(20).unwrap();
            let cause = matrix.read_rows(0..5).unwrap_err().cause;
            assert!(matches!(cause, Cause::Truncated { actual: 20, .. }), "{name}: {cause}");
        }
    });
}

#[test]
fn a_flipped_bit_is_refused_or_changes_at_most_one_value() {
    within_deadline(|| {
        let saved = fixture_rows(0..5);
        for name in ["f16-be-f.npy", "version-3.npy", "bf16.safetensors", "one-matrix.safetensors"]
        {
            let bytes = fs::read(fixture(name)).unwrap();
            let file = file_with(&bytes);
            for (offset, byte) in (0..).zip(bytes) {
                // The one change that leaves a valid header with another meaning: `<` and `>`.
                let flips = (0..8).map(|bit| byte ^ (1 << bit));
                for flipped in flips.filter(|new| !(b"<>".contains(&byte) && b"<>".contains(new))) {
                    file.as_file().write_all_at(&[flipped], offset).unwrap();
                    let Ok(matrix) = Matrix::open(file.path(), None) else { continue };
                    let place = format!("{name}: byte {offset} set to {flipped:#x}");
                    assert_eq!((matrix.rows(), matrix.columns()), (5, 3), "{place}");
                    let values = matrix.read_rows(0..5).unwrap();
                    let changed = values.iter().zip(&saved).filter(|(a, b)| a != b).count();
                    assert!(changed <= 1, "{place}");
                }
                file.as_file().write_all_at(&[byte], offset).unwrap();
            }
        }
    });
}
