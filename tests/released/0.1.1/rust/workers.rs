//! The new options, standbys, restarts and persistent memory.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use chipfork::backend::BuiltIn;
use chipfork::{Code, Context, ElementType, Error, Persistent, RestartPolicy, Result, Runtime, WorkerId, WorkerInfo};

use crate::support::*;

static WARMED: AtomicU8 = AtomicU8::new(0);

pub fn options() -> Checked {
    let cpu = unsafe { libc::sched_getcpu() };
    let rt = Runtime::builder()
        .chips(BuiltIn::Cpu.devices([0]), 1)
        .start_timeout(PATIENCE)
        .worker_cpus(WorkerId::Chip(0), [cpu as usize])
        .ignore_signals([libc::SIGTERM])
        .spin(Duration::from_micros(100))
        .output_dir("logs")
        .prefix_output(false)
        .standby(true)
        .warm_up(|step| Ok(WARMED.store(step[0], SeqCst)))
        .start()?;
    let report = rt.kernel(|| {
        println!("signalled: {}", unsafe { libc::raise(libc::SIGTERM) });
        chipfork::standby::record(&[9]).map(|()| (unsafe { libc::sched_getcpu() }, WARMED.load(SeqCst)))
    })?;
    let chip = rt.chip(0)?;
    assert_eq!(done(chip.submit(&report, ()))?, (cpu, 0));
    let standby = chip.wait_standby(PATIENCE)?;
    chip.restart()?;
    assert_eq!((done(chip.submit(&report, ()))?, chip.pid()?), ((cpu, 9), standby));
    rt.close()?;
    Ok(assert_eq!(std::fs::read_to_string("logs/chip0.log")?.matches("signalled: 0\n").count(), 2))
}

fn load(worker: &WorkerInfo, (): ()) -> Result<Persistent<u32>> {
    let weights = worker.persistent("weights", 2)?;
    if !weights.is_filled() {
        weights.write()?[0] = 10 + worker.incarnation;
        weights.mark_filled();
    }
    Ok(weights)
}

fn scratch(context: &Context) -> Result<(u32, u32)> {
    let worker = WorkerInfo::current().unwrap();
    let bytes: Persistent<u8> = worker.persistent_dynamic("scratch", ElementType::U16, 3)?;
    bytes.mark_filled();
    bytes.mark_unfilled();
    assert_eq!((bytes.name(), bytes.is_filled(), bytes.span().len), ("scratch", false, 6));
    fails(context.persistent::<i16>("scratch", 3), Code::TypeMismatch);
    let reading = bytes.read()?;
    fails(bytes.write(), Code::BufferBusy);
    drop(reading);
    bytes.free()?;
    assert!(!worker.free_persistent("scratch")?);
    let weight = context.persistent::<u32>("weights", 2)?.read()?[0];
    Ok((weight, worker.epoch))
}

pub fn restarts() -> Checked {
    let rt = chips(2).init_chips(load, ()).restart(RestartPolicy::group().restart_on_error(true)).start()?;
    let (group, chip) = (rt.group(0..2)?, rt.chip(1)?);
    let listed = rt.persistent()?.into_iter().find(|piece| piece.worker == chip.id()).unwrap();
    assert_eq!((listed.name.as_str(), listed.bytes, listed.filled), ("weights", 8, true));
    assert!(rt.inspect()?.persistent.contains(&listed));
    fails(chip.wait_standby(PATIENCE), Code::InvalidArgument);

    let scratch = rt.kernel(scratch)?;
    assert!(chip.free_persistent("weights")?);
    group.restart()?;
    assert_eq!(all_done(group.submit(&scratch, [(), ()]))?, [(10, 1), (11, 1)]);
    fails(all_done(group.submit(&rt.kernel(|| Err::<(), _>("bad batch"))?, [(), ()])), Code::KernelFailed);
    assert_eq!(all_done(group.submit(&scratch, [(), ()]))?, [(10, 2), (11, 2)]);
    Ok(drop(rt.close()))
}
