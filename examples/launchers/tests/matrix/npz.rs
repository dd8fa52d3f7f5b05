//! Archives from `numpy.savez` and `numpy.savez_compressed`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Command;

use chipfork_examples::matrix::Matrix;
use chipfork_test_support::command::succeeds;
use tempfile::NamedTempFile;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::{
    assert_refused, file_with, fixture, fixture_rows, npy_header, npy_with, within_deadline,
};

/// Offsets in an entry of a zip's central directory.
const METHOD: usize = 10;
const UNPACKED_SIZE: usize = 24;

fn archive_of(members: &[(&str, &[u8])]) -> NamedTempFile {
    let mut writer = ZipWriter::new(NamedTempFile::new().unwrap());
    for (name, bytes) in members {
        writer.start_file(*name, SimpleFileOptions::default()).unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap()
}

/// Overwrites a field of the last entry.
fn forge(archive: &NamedTempFile, field: usize, value: &[u8]) {
    let bytes = fs::read(archive).unwrap();
    let entry = bytes.windows(4).rposition(|magic| magic == b"PK\x01\x02").unwrap();
    archive.as_file().write_all_at(value, (entry + field) as u64).unwrap();
}

#[test]
fn every_kind_of_archive_reads_the_saved_values() {
    within_deadline(|| {
        for name in ["archive", "stored", "compressed", "zip64", "piped", "one-matrix"] {
            let matrix = Matrix::open(&fixture(&format!("{name}.npz")), None).unwrap();
            assert_eq!(matrix.read_rows(0..5).unwrap(), fixture_rows(0..5), "{name}");
            assert_eq!(matrix.read_rows(3..4).unwrap(), fixture_rows(3..4), "{name}");
        }
    });
}

#[test]
fn a_name_picks_its_array_or_is_explained() {
    within_deadline(|| {
        let archive = fixture("one-matrix.npz");
        for name in ["matrix", "matrix.npy"] {
            assert_eq!(Matrix::open(&archive, Some(name)).unwrap().rows(), 5);
        }
        for (name, expected) in [
            ("other", "no tensor is named \"other\"; the usable matrices are: matrix"),
            ("dates", "tensor dates: unsupported dtype '<M8[ns]'"),
            ("labels", "(strings)"),
            ("records", "a structured array"),
            ("settings", "a 0-D array"),
        ] {
            assert_refused(&archive, Some(name), expected);
        }
        assert_refused(fixture("integers.npz"), None, "choose a tensor with --tensor");
    });
}

#[test]
fn a_damaged_array_is_not_passed_over() {
    within_deadline(|| {
        let whole = fs::read(fixture("f32-le-c.npy")).unwrap();
        let archive = archive_of(&[("good.npy", &whole), ("cut.npy", &whole[..150])]);
        assert_refused(&archive, None, "tensor cut: the file is truncated");
        assert_eq!(Matrix::open(archive.path(), Some("good")).unwrap().rows(), 5);
    });
}

#[test]
fn truncation_at_any_byte_is_reported() {
    within_deadline(|| {
        for name in ["compressed.npz", "zip64.npz"] {
            let bytes = fs::read(fixture(name)).unwrap();
            let file = file_with(&bytes);
            for size in (1..bytes.len() as u64).rev() {
                file.as_file().set_len(size).unwrap();
                assert_refused(&file, None, "truncated");
            }
        }
    });
}

#[test]
fn a_changed_byte_is_refused_or_changes_no_value() {
    within_deadline(|| {
        for name in ["stored.npz", "compressed.npz", "zip64.npz"] {
            let bytes = fs::read(fixture(name)).unwrap();
            let file = file_with(&bytes);
            for (offset, byte) in (0..).zip(bytes) {
                file.as_file().write_all_at(&[byte ^ (1 << (offset % 8))], offset).unwrap();
                if let Ok(matrix) = Matrix::open(file.path(), None) {
                    let values = matrix.read_rows(0..5).unwrap();
                    assert_eq!(values, fixture_rows(0..5), "{name}: byte {offset}");
                }
                file.as_file().write_all_at(&[byte], offset).unwrap();
            }
        }
    });
}

#[test]
fn sizes_that_lie_are_refused() {
    within_deadline(|| {
        let npy = |shape, data: &[u8]| {
            fs::read(npy_with(&npy_header("|u1", "False", shape), data)).unwrap()
        };
        // Far more data than the header describes, declared and then concealed.
        let archive = archive_of(&[("a.npy", &npy("(1, 1)", &[0; 100_000]))]);
        assert_refused(&archive, None, "accounts for only");
        forge(&archive, UNPACKED_SIZE, &(npy("(1, 1)", &[0]).len() as u32).to_le_bytes());
        assert_refused(&archive, None, "does not unpack to its stated");

        for (shape, bytes, expected) in [
            ("(100, 100)", 10_000, "does not unpack to"),
            ("(50000, 50000)", 2_500_000_000, "cannot unpack to"),
        ] {
            let header = npy(shape, &[]);
            let archive = archive_of(&[("a.npy", &header)]);
            forge(&archive, UNPACKED_SIZE, &(header.len() as u32 + bytes).to_le_bytes());
            assert_refused(&archive, None, expected);
        }
    });
}

#[test]
fn an_array_without_room_is_refused_before_it_is_unpacked() {
    if std::env::var_os("CHIPFORK_TEST_CHILD").is_some() {
        return assert_refused(
            fixture("compressed.npz"),
            None,
            "unpacks to 188 bytes, but a temporary file can have only 0",
        );
    }
    // The limit would apply to the other tests too, so this one runs again in a process of its own.
    let mut command = Command::new("sh");
    command.args(["-ec", r#"ulimit -f 0; exec "$0" an_array_without_room"#]);
    command.arg(std::env::current_exe().unwrap()).env("CHIPFORK_TEST_CHILD", "1");
    assert!(succeeds(&mut command).contains("1 passed"));
}

#[test]
fn another_compression_is_named() {
    within_deadline(|| {
        let (archive, bzip2) = (file_with(&fs::read(fixture("compressed.npz")).unwrap()), 12);
        forge(&archive, METHOD, &[bzip2]);
        assert_refused(&archive, None, "not supported");
    });
}
