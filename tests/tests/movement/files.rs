//! Reading and writing file ranges, and files that are no good for it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use chipfork::{Code, Error, FilePosition};
use chipfork_tests::{Rig, assert_says, failure};
use rustix::fs::{CWD, FileType, Mode};

use crate::support::{Place, assert_same, bytes, hold, scratch};

const FILE_LEN: usize = 70_001;

/// A file offset, an offset in the buffer, and a length: on, off and across the edges of blocks.
const RANGES: [(usize, usize, usize); 9] = [
    (0, 0, 0),
    (0, 0, 1),
    (0, 0, 4096),
    (0, 0, 65_537),
    (1, 0, 8192),
    (4096, 3, 8192),
    (512, 512, 12_345),
    (4095, 4095, 20_011),
    (69_994, 1, 7),
];

/// The same position with direct I/O allowed, and without.
fn both_ways(path: &Path, offset: usize) -> [FilePosition; 2] {
    let position = FilePosition::new(path, offset as u64);
    [position.clone(), position.buffered()]
}

#[test]
fn any_range_of_a_file_is_read_into_any_backing() {
    let (rig, directory) = (Rig::new(0, 2), scratch());
    let (path, contents) = (directory.path().join("file"), bytes(FILE_LEN, 1));
    fs::write(&path, &contents).unwrap();
    let blank = bytes(FILE_LEN, 2);
    for (place, stream) in Place::ALL.into_iter().zip([0, 1, 2, 3, 0]) {
        let (buffer, stream) =
            (place.holding(&rig, &blank), rig.chips()[0].stream(stream).unwrap());
        for (offset, at, len) in RANGES {
            let mut expected = blank.clone();
            expected[at..at + len].copy_from_slice(&contents[offset..offset + len]);
            for position in both_ways(&path, offset) {
                buffer.upload(&blank).unwrap();
                let task = stream.read_file(&position, &buffer.slice(at..at + len).unwrap());
                assert_eq!(task.unwrap().wait().unwrap(), len as u64);
                assert_same(&buffer.to_vec().unwrap(), &expected, (place, position, at, len));
            }
        }
    }
}

#[test]
fn any_backing_is_written_to_any_range_of_a_file_and_the_rest_stays() {
    let (rig, directory) = (Rig::new(0, 2), scratch());
    let (path, mut expected) = (directory.path().join("file"), bytes(FILE_LEN, 1));
    fs::write(&path, &expected).unwrap();
    let mut seeds = 2..;
    for place in Place::ALL {
        for (offset, at, len) in RANGES {
            for position in both_ways(&path, offset) {
                let contents = bytes(FILE_LEN, seeds.next().unwrap());
                let part = place.holding(&rig, &contents).slice(at..at + len).unwrap();
                let task = rig.chips()[0].write_file(&part, &position).unwrap();
                assert_eq!(task.wait().unwrap(), len as u64);
                expected[offset..offset + len].copy_from_slice(&contents[at..at + len]);
                assert_same(&fs::read(&path).unwrap(), &expected, (place, position, at, len));
            }
        }
    }
}

#[test]
fn a_read_that_meets_the_end_returns_fewer_bytes_and_leaves_the_rest() {
    let (rig, directory) = (Rig::new(0, 1), scratch());
    let (chip, blank) = (&rig.chips()[0], vec![0xee; 16_384]);
    let window = chip.vmm_window::<u8>(blank.len(), &[]).unwrap();
    for size in [0, 1, 4096, 5000, 8704] {
        let (path, contents) = (directory.path().join(size.to_string()), bytes(size, 1));
        fs::write(&path, &contents).unwrap();
        for offset in [0, 1, 4096, size, 1 << 40] {
            let rest = contents.get(offset..).unwrap_or_default();
            for position in both_ways(&path, offset) {
                window.upload(&blank).unwrap();
                let moved = chip.read_file(&position, &window).unwrap().wait().unwrap();
                assert_eq!(moved, rest.len() as u64, "{position:?}");
                let expected = [rest, &blank[rest.len()..]].concat();
                assert_same(&window.to_vec().unwrap(), &expected, position);
            }
        }
    }
}

#[test]
fn a_write_creates_its_file_and_counts_in_bytes() {
    let (rig, directory) = (Rig::new(1, 0), scratch());
    let (host, words) = (&rig.hosts()[0], rig.fork_shm_from(&[0x0101u16, 0x0202]).unwrap());
    let path = directory.path().join(OsStr::from_bytes(b"not \xff unicode"));
    let write = |len, offset| {
        let task = host.write_file(&words.slice(..len).unwrap(), &FilePosition::new(&path, offset));
        (task.unwrap().wait().unwrap(), fs::read(&path).unwrap())
    };
    assert_eq!(write(0, 0), (0, vec![]));
    assert_eq!(write(2, 3), (4, vec![0, 0, 0, 1, 1, 2, 2]));
}

#[test]
fn file_offsets_around_two_and_four_gibibytes_are_exact() {
    let (rig, directory) = (Rig::new(0, 2), scratch());
    let (chip, path) = (&rig.chips()[0], directory.path().join("sparse"));
    for offset in [(1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, (1 << 32) + 1] {
        let (contents, position) = (bytes(8200, offset), FilePosition::new(&path, offset));
        let [source, back] =
            [&contents, &vec![0; 8200]].map(|it| Place::OwnWindow.holding(&rig, it));
        chip.write_file(&source, &position).unwrap();
        chip.read_file(&position, &back).unwrap();
        assert_same(&back.to_vec().unwrap(), &contents, offset);

        let (file, mut stored) = (fs::File::open(&path).unwrap(), vec![0; 8200]);
        file.read_exact_at(&mut stored, offset).unwrap();
        assert_same(&stored, &contents, offset);
        assert_eq!(file.metadata().unwrap().len(), offset + 8200);
    }
    let buffer = rig.fork_shm::<u8>(2).unwrap();
    for position in [u64::MAX, i64::MAX as u64 - 1].map(|offset| FilePosition::new(&path, offset)) {
        failure(chip.read_file(&position, &buffer), Code::OutOfBounds);
        failure(chip.write_file(&buffer, &position), Code::OutOfBounds);
    }
}

#[test]
fn transfers_are_ordered_with_kernels_by_their_buffers() {
    let (rig, directory) = (Rig::new(0, 1), scratch());
    let chip = &rig.chips()[0];
    let [input, output] = ["in", "out"].map(|name| directory.path().join(name));
    let [reader, writer] = [1, 2].map(|index| chip.stream(index).unwrap());
    let (buffer, reverse) = (chip.device_malloc(4).unwrap(), |text: &mut [u8]| text.reverse());

    let release = hold(&rig, &reader);
    for offset in [0, 4] {
        reader.read_file(&FilePosition::new(&input, offset), &buffer).unwrap();
        chip.submit(&rig.kernel(reverse).unwrap(), (&buffer,)).unwrap();
        writer.write_file(&buffer, &FilePosition::new(&output, offset)).unwrap();
    }
    // The worker opens a file only when the task runs.
    fs::write(&input, "chipfork").unwrap();
    release.set(1).unwrap();
    rig.sync().unwrap();
    assert_eq!(fs::read_to_string(&output).unwrap(), "pihckrof");
}

#[test]
fn a_relative_path_starts_at_the_applications_directory() {
    let rig = Rig::new(1, 0);
    let (host, manifest) = (&rig.hosts()[0], fs::read("Cargo.toml").unwrap());
    host.submit(&rig.kernel(|| std::env::set_current_dir("/")).unwrap(), ()).unwrap();
    let buffer = rig.fork_shm::<u8>(manifest.len()).unwrap();
    host.read_file(&FilePosition::new("Cargo.toml", 0), &buffer).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), manifest);
}

/// The `IO` error of one transfer, which must name the path and leave the worker alive.
#[track_caller]
fn refusal(rig: &Rig, path: &Path, writing: bool) -> Error {
    let (chip, position) = (&rig.chips()[0], FilePosition::new(path, 0));
    let (pid, window) = (chip.pid().unwrap(), chip.vmm_window::<u8>(8192, &[]).unwrap());
    let task = if writing {
        chip.write_file(&window, &position)
    } else {
        chip.read_file(&position, &window)
    };
    let error = failure(task.unwrap().wait(), Code::Io);
    assert_says(&error, &[path.to_str().unwrap()]);
    assert_eq!(error.facts().path.as_deref(), path.to_str());
    // A failed read spoils its buffer; a failed write loses nothing.
    assert_eq!(window.to_vec().is_ok(), writing);
    assert_eq!(chip.pid().unwrap(), pid);
    error
}

#[test]
fn a_missing_file_a_directory_and_a_full_disk_give_their_errno() {
    let (rig, directory) = (Rig::new(0, 1), scratch());
    let missing = directory.path().join("missing");
    for (path, writing, errno) in [
        (&*missing, false, libc::ENOENT),
        (&missing.join("file"), true, libc::ENOENT),
        (directory.path(), false, libc::EISDIR),
        (directory.path(), true, libc::EISDIR),
        (Path::new("/dev/full"), true, libc::ENOSPC),
    ] {
        let error = refusal(&rig, path, writing);
        assert_eq!(error.facts().errno, Some(errno), "{error}");
    }
    assert!(!missing.exists());
    rig.close().unwrap();
}

#[test]
fn a_fifo_is_refused_for_what_it_is_without_waiting_for_its_other_end() {
    let (rig, directory) = (Rig::new(0, 1), scratch());
    let path = directory.path().join("pipe");
    rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
    for writing in [false, true] {
        assert_says(&refusal(&rig, &path, writing), &["regular file"]);
    }
}

#[test]
fn a_failed_read_keeps_its_buffer_from_being_written_out() {
    let (rig, directory) = (Rig::new(0, 1), scratch());
    let (chip, output) = (&rig.chips()[0], directory.path().join("out"));
    let buffer = chip.device_malloc::<u8>(4).unwrap();
    chip.read_file(&FilePosition::new(directory.path().join("missing"), 0), &buffer).unwrap();
    let write = chip.stream(1).unwrap().write_file(&buffer, &FilePosition::new(&output, 0));
    let error = failure(write.unwrap().wait(), Code::UpstreamFailed);
    assert_eq!(error.cause().unwrap().facts().errno, Some(libc::ENOENT));
    assert!(!output.exists());
}
