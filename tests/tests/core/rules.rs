//! Every rule but reach: the child refuses, the kernel never runs, and the submitter agrees.

use chipfork::Access::{Read, ReadWrite, Write};
use chipfork::{Access, Arg, Backing, Buffer, Code, ElementType, Grant, Pod, Worker};
use chipfork_tests::{PATIENCE, Rig, assert_says, failure, process};

use crate::referee::{Referee, in_child_and_submitter};
use crate::support::{BACKINGS, allocate, sum};

fn range<T: Pod>(buffer: &Buffer<T>, offset: u64, len: u64, access: Access) -> Arg {
    let mut arg = buffer.arg(access);
    (arg.offset, arg.len) = (offset, len);
    arg
}

/// Runs `test` on 64 bytes of each backing, which chip 0 has used before and so has in its cache.
fn on_each_backing<T: Pod>(test: impl Fn(&Referee, &Worker, Buffer<T>) -> chipfork::Result<()>) {
    in_child_and_submitter(|rt| {
        BACKINGS.into_iter().try_for_each(|backing| {
            println!("on {backing}");
            let buffer = allocate::<T>(rt, backing, 64 / size_of::<T>())?;
            rt.admits(rt.chip(0)?, &[buffer.arg(ReadWrite)]);
            test(rt, rt.chip(0)?, buffer)
        })
    });
}

#[test]
fn a_freed_buffer_is_stale_even_once_its_slot_is_taken() {
    on_each_backing::<u8>(|rt, chip, buffer| {
        let (stale, backing) = (buffer.arg(Read), buffer.backing());
        drop(buffer);
        let refusal = rt.refuses(chip, &[stale], Code::StaleHandle);
        assert_eq!(refusal.facts().buffer, Some(stale.buffer));

        let successor = allocate::<u8>(rt, backing, 64)?;
        assert_eq!(successor.id().slot, stale.buffer.slot);
        rt.admits(chip, &[successor.arg(Read)]);
        rt.refuses(chip, &[stale], Code::StaleHandle);
        Ok(())
    });
}

#[test]
fn a_window_stays_stale_past_65536_reuses_of_its_slot() {
    in_child_and_submitter(|rt| {
        let (owner, peer, sum) = (rt.chip(0)?, rt.chip(1)?, rt.kernel(sum)?);
        let mut stale: Vec<Arg> = Vec::new();
        for reuse in 0u32..=(1 << 16) + 1 {
            let is_near = |edge: u32| reuse.abs_diff(edge) <= 1;
            // The cheapest kind of buffer turns the slot over between the counts that matter.
            if ![0, 1 << 8, 1 << 16].into_iter().any(is_near) {
                assert_eq!(rt.fork_shm::<u8>(0)?.id().slot, stale[0].buffer.slot);
                continue;
            }
            let window = owner.vmm_window::<u32>(1, &[(1, Grant::Read)])?;
            owner.fill(&window, reuse)?.wait()?;
            assert_eq!(peer.submit(&sum, (&window,))?.wait()?, reuse);
            for earlier in &stale {
                assert_eq!(earlier.buffer.slot, window.id().slot);
                rt.refuses(peer, &[*earlier], Code::StaleHandle);
            }
            stale.push(window.arg(Read));
        }
        Ok(())
    });
}

#[test]
fn another_runtimes_buffer_is_foreign() {
    let other = Rig::new(0, 1);
    on_each_backing::<u8>(|rt, chip, own| {
        let foreign = allocate::<u8>(&other, own.backing(), 64)?;
        let refusal = rt.refuses(chip, &[own.arg(Read), foreign.arg(Write)], Code::ForeignRuntime);
        assert_says(&refusal, &["buffer argument 1", "another runtime"]);
        assert_eq!(refusal.facts().argument, Some(1));
        Ok(())
    });
}

#[test]
fn another_runtimes_kernel_or_state_is_foreign() {
    let other = Rig::new(1, 0);
    in_child_and_submitter(|rt| {
        let (host, kernel) = (rt.host(0)?, rt.kernel(|_: &mut ()| ())?);
        let refusal = failure(host.submit(&other.kernel(|| ())?, ()), Code::ForeignRuntime);
        assert_says(&refusal, &["kernel"]);
        let state = other.host(0)?.state::<()>()?;
        assert_says(&failure(host.submit(&kernel, (&state,)), Code::ForeignRuntime), &["state"]);
        Ok(())
    });
}

#[test]
fn a_range_must_lie_within_its_buffer() {
    on_each_backing::<u8>(|rt, chip, buffer| {
        for (offset, len) in [(0, 64), (63, 1), (64, 0)] {
            rt.admits(chip, &[range(&buffer, offset, len, Read)]);
        }
        // The last three would be in bounds if cut to 32 bits.
        let outside =
            [(0, 65), (1, 64), (64, 1), (65, 0), (1 << 32, 1), (0, 1 << 32), (1 << 63, 0)];
        for (offset, len) in outside {
            for access in [Read, Write] {
                let arg = range(&buffer, offset, len, access);
                let refusal = rt.refuses(chip, &[arg], Code::OutOfBounds);
                assert_says(&refusal, &[&format!("{len} bytes at offset {offset}"), "has 64"]);
                buffer.mark_valid()?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_range_whose_end_wraps_is_refused() {
    on_each_backing::<u8>(|rt, chip, buffer| {
        for (offset, len) in [(u64::MAX, 1), (u64::MAX, 2), (8, u64::MAX), (1 << 63, 1 << 63)] {
            for access in [Read, Write] {
                rt.refuses(chip, &[range(&buffer, offset, len, access)], Code::OutOfBounds);
                buffer.mark_valid()?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_range_must_hold_whole_aligned_elements() {
    on_each_backing::<u64>(|rt, chip, buffer| {
        rt.admits(chip, &[range(&buffer, 8, 16, Read)]);
        for (offset, len) in [(1, 8), (4, 8), (0, 7), (8, 12), (4, 0)] {
            let refusal = rt.refuses(chip, &[range(&buffer, offset, len, Read)], Code::Misaligned);
            assert_says(&refusal, &["u64", &format!("{len} bytes at offset {offset}")]);
        }
        Ok(())
    });
}

#[test]
fn elements_must_be_of_the_buffers_type_or_bytes() {
    on_each_backing::<f32>(|rt, chip, buffer| {
        let seen_as = |element| [Arg::new(buffer.id(), 0, 64, element, Read)];
        rt.admits(chip, &seen_as(ElementType::U8));
        for element in [ElementType::U32, ElementType::F64, ElementType::of::<[f32; 1]>()?] {
            let refusal = rt.refuses(chip, &seen_as(element), Code::TypeMismatch);
            assert_says(&refusal, &["holds f32", &element.to_string()]);
        }
        Ok(())
    });
}

#[test]
fn a_written_range_may_overlap_no_other_argument() {
    on_each_backing::<u8>(|rt, chip, buffer| {
        let accesses = [Read, Write, ReadWrite];
        for (first, second) in accesses.map(|first| accesses.map(|second| (first, second))).concat()
        {
            let with =
                |offset, len| [range(&buffer, 8, 8, first), range(&buffer, offset, len, second)];
            for (offset, len) in [(0, 8), (16, 8), (12, 0)] {
                rt.admits(chip, &with(offset, len));
            }
            for (offset, len) in [(8, 8), (0, 9), (15, 8), (10, 1), (0, 64)] {
                if first.writes() || second.writes() {
                    let refusal = rt.refuses(chip, &with(offset, len), Code::AliasedWrite);
                    assert_says(&refusal, &["argument 0", "argument 1", "8..16"]);
                    buffer.mark_valid()?;
                } else {
                    rt.admits(chip, &with(offset, len));
                }
            }
        }
        Ok(())
    });
}

#[test]
fn every_argument_of_many_is_checked() {
    on_each_backing::<u8>(|rt, chip, buffer| {
        let args: Vec<_> = (0..64).map(|byte| range(&buffer, byte, 1, Write)).collect();
        rt.admits(chip, &args);
        for (offset, code) in [(17, Code::AliasedWrite), (64, Code::OutOfBounds)] {
            let args = [&args[..], &[range(&buffer, offset, 1, Read)]].concat();
            assert_eq!(rt.refuses(chip, &args, code).facts().argument, Some(64));
            buffer.mark_valid()?;
        }
        Ok(())
    });
}

#[test]
fn a_copy_may_not_overlap_itself() {
    on_each_backing::<u8>(|rt, chip, buffer| {
        let (source, destination) = (buffer.slice(..8)?, buffer.slice(7..15)?);
        source.upload(&[1; 8])?;
        rt.refusal(Code::AliasedWrite, || chip.copy(&source, &destination));
        buffer.mark_valid()?;
        assert_eq!(buffer.slice(8..15)?.to_vec()?, [0; 7]);
        Ok(())
    });
}

#[test]
fn a_bound_buffer_counts_as_an_argument() {
    on_each_backing::<u8>(|rt, chip, buffer| {
        let (state, parameters) = (chip.state::<()>()?, rt.parameters(None));
        let call =
            |access| chip.submit_dynamic_on(&state, &rt.probe, &[buffer.arg(access)], &parameters);
        state.bind("weights", &buffer.slice(..8)?)?;
        call(Read)?.wait()?;
        rt.refusal(Code::AliasedWrite, || call(Write));
        buffer.mark_valid()?;
        state.bind_mut("weights", &buffer.slice(..8)?)?;
        rt.refusal(Code::AliasedWrite, || call(Read));
        state.unbind("weights").map(drop)
    });
}

#[test]
fn what_one_rank_writes_no_other_may_name() {
    in_child_and_submitter(|rt| {
        let (group, parameters) = (rt.group([0, 1])?, rt.parameters(None));
        for backing in BACKINGS.into_iter().filter(|backing| *backing != Backing::DeviceMalloc) {
            let buffer = allocate::<u8>(rt, backing, 64)?;
            let submit = |first, offset, second| {
                let args = [[range(&buffer, 0, 8, first)], [range(&buffer, offset, 8, second)]];
                group.submit_dynamic(&rt.probe, &[(&args[0], &parameters), (&args[1], &parameters)])
            };
            let entries = rt.gate.arrivals() + 4;
            submit(Write, 8, Write)?.wait()?;
            submit(Read, 0, Read)?.wait()?;
            for (first, second) in [(Write, Write), (Write, Read), (Read, ReadWrite)] {
                let outcomes = match submit(first, 7, second) {
                    Ok(task) => task.into_ranks().into_iter().map(|rank| rank.wait()).collect(),
                    Err(refusal) => vec![Err(refusal)],
                };
                assert_eq!(outcomes.len(), if rt.submitter_checks { 1 } else { 2 });
                for outcome in outcomes {
                    assert_says(&failure(outcome, Code::AliasedWrite), &["another rank"]);
                }
                buffer.mark_valid()?;
            }
            rt.sync()?;
            assert_eq!(rt.gate.arrivals(), entries);
        }
        Ok(())
    });
}

#[test]
fn a_dead_workers_state_and_private_memory_are_refused_by_its_replacement() {
    in_child_and_submitter(|rt| {
        let (chip, parameters) = (rt.chip(0)?, rt.parameters(None));
        let (state, private) = (chip.state::<()>()?, chip.device_malloc::<u8>(8)?);
        let events = rt.events()?;
        process::kill(chip.pid()?);
        events.next_timeout(PATIENCE)?;
        assert_eq!(chip.wait_ready(PATIENCE)?, 1);
        // The death, which no task has reported.
        let _ = rt.sync();

        let call = |state: &chipfork::State<()>| {
            chip.submit_dynamic_on(state, &rt.probe, &[], &parameters)
        };
        assert_says(&rt.refusal(Code::StaleHandle, || call(&state)), &["state", "incarnation 0"]);
        rt.refuses(chip, &[private.arg(Write)], Code::BackingLost);
        call(&chip.state()?)?.wait().map(drop)
    });
}
