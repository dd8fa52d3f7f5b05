//! The copy holds the source's bytes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use chipfork_examples::copy::{self, FileCopy};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Scratch, noise};
use crate::{deadline, fails, pocl_environments, succeeds};

#[test]
fn every_size_around_a_chunk_and_a_round_of_buffers_is_exact() {
    let scratch = Scratch::new();
    for (chunk, sizes) in [
        ("--chunk 1", &[0, 1, 4, 301][..]),
        ("--chunk 1000", &[999, 1000, 1001, 3999, 4000, 4001, 8000, 123_457]),
        ("--chunk 4K", &[4096, 65_537]),
        ("--chunk 1GiB", &[5]),
        ("", &[9_000_001, 1 << 20, 0]),
    ] {
        for &size in sizes {
            let bytes = noise(size);
            scratch.write("source", &bytes);
            assert_eq!(succeeds(&mut scratch.chipcp(&format!("source copy {chunk}"))), "");
            assert!(scratch.read("copy") == bytes, "{size} bytes with {chunk:?}");
        }
    }
    scratch.assert_intact(&["copy", "source"]);
}

#[test]
fn a_copy_through_an_opencl_device_is_exact() {
    let (scratch, bytes) = (Scratch::new(), noise(5_000_001));
    scratch.write("source", &bytes);
    for environment in pocl_environments() {
        let chipcp = || scratch.chipcp("source copy --backend opencl --chunk 100001");
        succeeds(chipcp().envs(environment));
        assert!(scratch.read("copy") == bytes, "{environment:?}");
        fs::remove_file(scratch.path("copy")).unwrap();
        fails(chipcp().envs(environment).env("POCL_DEVICES", "none"), &["no OpenCL device"]);
        scratch.assert_intact(&["source"]);
    }
}

#[test]
fn a_file_over_2_gib_is_copied_in_bounded_memory() {
    let (scratch, size, mark) = (Scratch::new(), (1 << 31) + 23_456, noise(9000));
    // Reading its holes takes no memory, where a disk's would fill the page cache.
    let source = File::from(memfd_create("source", MemfdFlags::CLOEXEC).unwrap());
    source.set_len(size).unwrap();
    let places = [0, 0x7fff_f000 - 100, size - 9000];
    places.iter().for_each(|place| source.write_all_at(&mark, *place).unwrap());
    succeeds(scratch.shell(r#"ulimit -d 131072; "$0" /dev/stdin copy"#).stdin(source));

    let copy = File::open(scratch.path("copy")).unwrap();
    assert_eq!(copy.metadata().unwrap().len(), size);
    let (zeros, mut buffer, mut next) = (vec![0; 1 << 18], vec![0; 1 << 18], 0);
    let mut expect = |place, bytes: &[u8]| {
        copy.read_exact_at(&mut buffer[..bytes.len()], place).unwrap();
        assert!(buffer[..bytes.len()] == *bytes, "at {place}");
    };
    for place in places {
        for start in (next..place).step_by(zeros.len()) {
            expect(start, &zeros[..zeros.len().min((place - start) as usize)]);
        }
        expect(place, &mark);
        next = place + mark.len() as u64;
    }
}

#[test]
fn a_source_that_reports_size_zero_is_read_to_its_end() {
    let scratch = Scratch::new();
    // A new copy would be read-only, like its source.
    scratch.write("copy", b"");
    for chunk in ["", "--chunk 7"] {
        succeeds(&mut scratch.chipcp(&format!("/proc/version copy {chunk}")));
        assert_eq!(scratch.read("copy"), fs::read("/proc/version").unwrap());
    }
    succeeds(&mut scratch.chipcp("/proc/self/comm copy"));
    assert_eq!(scratch.read("copy"), b"chipcp\n");
    succeeds(&mut scratch.chipcp("/dev/null copy"));
    assert_eq!(scratch.read("copy"), b"");
}

#[test]
fn a_source_that_changes_size_or_name_is_copied_to_its_real_end() {
    let (scratch, _deadline) = (Scratch::new(), deadline::start());
    let rt = copy::runtime().start().unwrap();
    for size in [50_001, 200_003] {
        scratch.write("source", &noise(100_000));
        let copy = FileCopy::new(&scratch.path("source"), &scratch.path("copy")).unwrap();
        let mut source = Some(File::options().write(true).open(scratch.path("source")).unwrap());
        let (bytes, mut reported) = (noise(size), 0);
        let copied = copy.run(rt.chip(0).unwrap(), 1000, |so_far| {
            reported = so_far;
            if let Some(source) = source.take() {
                source.write_all_at(&bytes, 0).unwrap();
                source.set_len(size as u64).unwrap();
                fs::remove_file(scratch.path("source")).unwrap();
            }
        });
        assert_eq!([copied.unwrap(), reported], [size as u64; 2]);
        assert!(scratch.read("copy") == bytes);
    }
    rt.close().unwrap();
}

#[test]
fn absurd_chunks_are_refused() {
    let scratch = Scratch::new();
    for chunk in ["0", "0K", "1073741825", "2G", "99999999999999999G", "99999999999999999999999"] {
        fails(scratch.chipcp("new old --chunk").arg(chunk), &["--chunk", "1 to 1073741824 bytes"]);
    }
    for chunk in ["", "-1", "1.5M", "K", "4X", "1é"] {
        fails(scratch.chipcp("new old --chunk").arg(chunk), &["--chunk", "whole number of bytes"]);
    }
    scratch.assert_intact(&[]);
}
