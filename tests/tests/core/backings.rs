//! What each backing is, and the ways to its contents.
#![allow(unsafe_code)]

use std::io::Write;
use std::ops::Bound;
use std::os::unix::fs::FileExt;

use chipfork::{Backing, Buffer, Code, Grant, Pod, Runtime};
use chipfork_tests::{Rig, assert_says, builder, failure};
use tempfile::NamedTempFile;

use crate::support::{BACKINGS, add, address, allocate, path_of, sum};

#[test]
fn every_backing_carries_data_to_a_kernel_and_back() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    for backing in BACKINGS {
        let values = allocate::<u32>(&rt, backing, 3)?;
        assert_eq!(values.backing(), backing);
        assert_eq!(values.owner(), (!backing.is_host()).then_some(0));
        assert_eq!(values.name().is_some(), backing == Backing::PosixShm);
        values.upload(&[1, 2, 3])?;
        rt.chip(0)?.submit(&rt.kernel(add)?, (&values, 10))?;
        let mut copy = [0; 3];
        values.download(&mut copy)?;
        assert_eq!(copy, [11, 12, 13], "{backing}");
    }
    Ok(())
}

#[test]
fn transfers_of_several_megabytes_are_exact_even_through_a_small_arena() -> chipfork::Result<()> {
    let pattern: Vec<u32> = (0..700_001).collect();
    for arena in [1 << 30, 1 << 16] {
        let rt = Rig::start(builder(0, 1).arena_bytes(arena));
        for backing in [Backing::DeviceMalloc, Backing::VmmWindow] {
            let values = allocate::<u32>(&rt, backing, pattern.len() + 2)?;
            values.slice(1..=pattern.len())?.upload(&pattern)?;
            assert!(values.to_vec()? == [&[0], &pattern[..], &[0]].concat(), "{backing}");
        }
    }
    Ok(())
}

#[test]
fn a_transfer_of_another_length_is_refused() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    for backing in BACKINGS {
        let values = allocate::<u32>(&rt, backing, 3)?;
        assert_says(&failure(values.upload(&[1; 4]), Code::InvalidArgument), &["3", "4"]);
        assert_says(&failure(values.download(&mut [0; 2]), Code::InvalidArgument), &["3", "2"]);
        assert_eq!(values.to_vec()?, [0; 3]);
    }
    Ok(())
}

#[test]
fn memory_that_is_used_again_reads_as_zero() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    for backing in BACKINGS {
        for len in [1, 100, 5000, 300_000].map(|len| [len; 2]).concat() {
            let bytes = allocate::<u8>(&rt, backing, len)?;
            assert!(bytes.to_vec()? == vec![0; len], "{len} bytes of {backing}");
            rt.chip(0)?.fill(&bytes, 0xff)?.wait()?;
        }
    }
    Ok(())
}

#[test]
fn fork_shm_has_one_address_in_every_process() -> chipfork::Result<()> {
    let rt = Rig::new(1, 1);
    let values = rt.fork_shm::<u32>(8)?;
    let own = address(&values.read()?);
    for worker in [rt.host(0)?, rt.chip(0)?] {
        assert_eq!(worker.submit(&rt.kernel(address)?, (&values,))?.wait()?, own);
    }
    Ok(())
}

#[test]
fn slices_name_part_of_the_same_memory() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    for backing in BACKINGS {
        let values = allocate::<u32>(&rt, backing, 6)?;
        let middle = values.slice(1..5)?;
        middle.upload(&[1, 2, 3, 4])?;
        rt.chip(0)?.submit(&rt.kernel(add)?, (middle.slice(1..=2)?, 10))?;
        assert_eq!(values.to_vec()?, [0, 1, 12, 13, 4, 0], "{backing}");
        assert_eq!(middle.slice(3..)?.to_vec()?, [4]);
        assert_eq!((middle.id(), middle.slice(4..)?.len()), (values.id(), 0));
    }
    Ok(())
}

#[test]
fn a_slice_cannot_leave_its_parent() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let part = rt.fork_shm::<u32>(8)?.slice(..4)?;
    use Bound::{Excluded, Included, Unbounded};
    for range in [
        (Unbounded, Excluded(5)),
        (Included(5), Unbounded),
        (Included(3), Excluded(2)),
        (Unbounded, Included(usize::MAX)),
        (Excluded(usize::MAX), Unbounded),
    ] {
        assert_says(&failure(part.slice(range), Code::OutOfBounds), &["within the 4"]);
    }
    Ok(())
}

#[test]
fn bytes_can_be_seen_as_any_type_and_any_type_as_bytes() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    for backing in BACKINGS {
        let bytes = allocate::<u8>(&rt, backing, 12)?;
        let words = bytes.slice(4..)?.cast::<u32>()?;
        rt.chip(0)?.submit(&rt.kernel(add)?, (&words, 0x0101_0101))?;
        assert_eq!(bytes.to_vec()?, [0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1], "{backing}");
        failure(bytes.slice(2..6)?.cast::<u32>(), Code::Misaligned);
        failure(bytes.slice(..6)?.cast::<u32>(), Code::Misaligned);

        let floats = allocate::<f32>(&rt, backing, 1)?;
        floats.upload(&[1.5])?;
        assert_eq!(floats.cast::<u8>()?.to_vec()?, 1.5f32.to_ne_bytes());
        assert_says(&failure(floats.cast::<u32>(), Code::TypeMismatch), &["f32", "u32"]);
        failure(floats.cast::<u8>()?.cast::<u32>(), Code::TypeMismatch);
    }
    Ok(())
}

#[test]
fn elements_can_be_records() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    let reverse = rt.kernel(|points: &mut [[u16; 3]]| points.reverse())?;
    for backing in BACKINGS {
        let points = allocate::<[u16; 3]>(&rt, backing, 3)?;
        points.upload(&[[1, 2, 3], [4, 5, 6], [7, 8, 9]])?;
        rt.chip(0)?.submit(&reverse, (points.slice(1..)?,))?;
        assert_eq!(points.to_vec()?, [[1, 2, 3], [7, 8, 9], [4, 5, 6]], "{backing}");
        failure(allocate::<()>(&rt, backing, 1), Code::NotSupported);
    }
    Ok(())
}

#[test]
fn other_programs_reach_posix_shm_by_its_name() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let values = rt.posix_shm::<u32>(1)?;
    let file = std::fs::File::options().write(true).open(path_of(&values)).unwrap();
    file.write_all_at(&5u32.to_ne_bytes(), 0).unwrap();
    rt.host(0)?.submit(&rt.kernel(add)?, (&values, 1))?.wait()?;
    assert_eq!(std::fs::read(path_of(&values)).unwrap(), 6u32.to_ne_bytes());
    Ok(())
}

fn named_object(contents: &[u8]) -> NamedTempFile {
    let mut object = NamedTempFile::new_in("/dev/shm").unwrap();
    object.write_all(contents).unwrap();
    object
}

fn attach<T: Pod>(rt: &Runtime, object: &NamedTempFile) -> chipfork::Result<Buffer<T>> {
    // SAFETY: the object is this test's, which touches it only between tasks.
    unsafe { rt.attach(object.path().file_name().unwrap().to_str().unwrap()) }
}

#[test]
fn an_attached_object_is_shared_and_stays_its_creators() -> chipfork::Result<()> {
    let rt = Rig::new(1, 1);
    let object = named_object(&5u32.to_ne_bytes());
    let values = attach::<u32>(&rt, &object)?;
    assert_eq!((values.backing(), values.len()), (Backing::PosixShm, 1));
    for worker in [rt.host(0)?, rt.chip(0)?] {
        worker.submit(&rt.kernel(add)?, (&values, 1))?;
    }
    drop(values);
    rt.close()?;
    assert_eq!(std::fs::read(object.path()).unwrap(), 7u32.to_ne_bytes());
    Ok(())
}

#[test]
fn an_attached_object_is_not_confused_with_a_later_one_of_its_name() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let object = named_object(&5u32.to_ne_bytes());
    let values = attach::<u32>(&rt, &object)?;
    named_object(&6u32.to_ne_bytes()).persist(object.path()).unwrap();
    assert_eq!(rt.host(0)?.submit(&rt.kernel(sum)?, (&values,))?.wait()?, 5);
    Ok(())
}

#[test]
fn attaching_takes_only_an_object_of_whole_elements() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let empty = attach::<u32>(&rt, &named_object(&[]))?;
    assert_eq!(rt.host(0)?.submit(&rt.kernel(sum)?, (&empty,))?.wait()?, 0);

    let object = named_object(&[0; 6]);
    assert_says(&failure(attach::<u32>(&rt, &object), Code::Misaligned), &["6 bytes", "u32"]);
    std::fs::remove_file(object.path()).unwrap();
    let missing = failure(attach::<u8>(&rt, &object), Code::Io);
    assert_eq!(missing.facts().errno, Some(libc::ENOENT));
    assert_eq!(missing.facts().path.as_deref(), object.path().to_str());
    Ok(())
}

#[test]
fn a_window_is_granted_only_to_peers_that_exist() -> chipfork::Result<()> {
    let rt = Rig::new(0, 2);
    for (peer, words) in [(0, "owns the window"), (2, "no chip 2"), (usize::MAX, "no chip")] {
        let window = rt.chip(0)?.vmm_window::<u8>(1, &[(peer, Grant::Read)]);
        assert_says(&failure(window, Code::InvalidArgument), &[words]);
    }
    Ok(())
}
