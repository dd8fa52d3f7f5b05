//! Kernels' parameters, results, errors and panics, in the typed and the dynamic form.

use std::collections::BTreeMap;

use chipfork::{Access, Code, Context, Error, Out, WorkerId};
use chipfork_tests::{Gate, GateKey, Rig, assert_says, builder, failure};
use serde::{Deserialize, Serialize};

use crate::support::{add, sum};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Point,
    Polygon { name: String, corners: Vec<(f32, f32)>, tags: BTreeMap<u8, Option<char>> },
}

impl chipfork::Value for Shape {}

#[test]
fn buffers_and_values_can_come_in_any_order() -> chipfork::Result<()> {
    fn blend(a: f32, x: &[f32], label: String, y: &mut [f32], mut z: Out<i64>, b: i8) -> String {
        for ((x, y), z) in x.iter().zip(y).zip(z.iter_mut()) {
            *y += a * x;
            *z = *y as i64 + i64::from(b);
        }
        label + "!"
    }
    let rt = Rig::new(1, 0);
    let (x, y, z) =
        (rt.fork_shm_from(&[1.0, 2.0])?, rt.fork_shm_from(&[10.0; 2])?, rt.fork_shm(2)?);
    let task = rt.host(0)?.submit(&rt.kernel(blend)?, (2.0, &x, "done", &y, &z, -20))?;
    assert_eq!(task.wait()?, "done!");
    assert_eq!((y.to_vec()?, z.to_vec()?), (vec![12.0, 14.0], vec![-8, -6]));
    Ok(())
}

#[test]
fn any_serde_value_goes_there_and_back() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let echo = rt.kernel(|shape: Shape| shape)?;
    let tags = BTreeMap::from([(1, Some('é')), (2, None)]);
    let polygon = Shape::Polygon { name: "Δ".into(), corners: vec![(0.5, -1.0); 3], tags };
    for shape in [Shape::Point, polygon] {
        assert_eq!(rt.host(0)?.submit(&echo, (&shape,))?.wait()?, shape);
    }
    Ok(())
}

#[test]
fn parameters_and_results_of_every_size_arrive_whole() -> chipfork::Result<()> {
    let noise = |len: usize| (0..len).map(|index| (index % 251 + len) as u8).collect::<Vec<_>>();
    for slots in [2, 1024] {
        let rt = Rig::start(builder(1, 0).ring_slots(slots));
        let echo = rt.dynamic_kernel(|context| Ok(context.parameters().to_vec()))?;
        // Every length around what a slot and a timeline's cell hold, and then far more.
        let lens = (0..600).chain([4096, 65_535, 65_536, 65_537, 3_000_001, 5]);
        let submit = |len| Ok((len, rt.host(0)?.submit_dynamic(&echo, &[], &noise(len))?));
        for (len, task) in lens.map(submit).collect::<chipfork::Result<Vec<_>>>()?.into_iter().rev()
        {
            assert!(task.wait()? == noise(len), "{len} bytes through {slots} slots");
        }
    }
    Ok(())
}

#[test]
fn large_typed_values_spill_both_ways_and_give_their_room_back() -> chipfork::Result<()> {
    let rt = Rig::start(builder(1, 0).arena_bytes(4 << 20));
    let (host, double) = (rt.host(0)?, rt.kernel(|text: String| text.repeat(2))?);
    let text = "spill".repeat(200_000);
    for _ in 0..10 {
        assert!(host.submit(&double, (&text,))?.wait()? == text.repeat(2));
    }
    assert_says(&failure(host.submit(&double, (text.repeat(5),)), Code::OutOfMemory), &["arena"]);
    assert_eq!(host.submit(&double, ("a",))?.wait()?, "aa");
    Ok(())
}

#[test]
fn large_results_that_nobody_collects_do_not_stall_the_worker() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let gate = Gate::new(&rt);
    let kernel = rt.kernel(|gate: GateKey| {
        gate.touch();
        "x".repeat(1 << 20)
    })?;
    (0..8).try_for_each(|_| rt.host(0)?.submit(&kernel, (gate.key(),)).map(drop))?;
    gate.await_arrivals(8);
    rt.close()
}

fn parse(text: String) -> Result<u32, std::num::ParseIntError> {
    text.parse()
}

#[test]
fn an_error_comes_back_with_its_message_and_the_worker_lives() -> chipfork::Result<()> {
    let rt = Rig::new(0, 2);
    let (chip, pid, kernel) = (rt.chip(1)?, rt.chip(1)?.pid()?, rt.kernel(parse)?);
    let error = failure(chip.submit(&kernel, ("twelve",))?.wait(), Code::KernelFailed);
    assert_says(&error, &["invalid digit", "parse", "chip 1"]);
    assert_eq!(error.facts().worker, Some(WorkerId::Chip(1)));
    assert_eq!(error.facts().task.as_deref(), Some("parse"));
    assert_eq!((chip.submit(&kernel, ("12",))?.wait()?, chip.pid()?), (12, pid));

    let own = rt.kernel(|| Err::<(), _>(Error::new(Code::InvalidProgram, "no entry point")))?;
    assert_says(&failure(chip.submit(&own, ())?.wait(), Code::InvalidProgram), &["no entry point"]);
    rt.close()
}

#[test]
fn a_panic_comes_back_with_its_message_and_the_worker_lives() -> chipfork::Result<()> {
    fn explode(manner: u8) {
        match manner {
            0 => panic!("a literal"),
            1 => panic!("number {manner}"),
            2 => panic!("{}the end", "long ".repeat(50_000)),
            _ => std::panic::panic_any(manner),
        }
    }
    let rt = Rig::new(1, 0);
    let (host, pid, kernel) = (rt.host(0)?, rt.host(0)?.pid()?, rt.kernel(explode)?);
    for (manner, words) in (0..).zip(["a literal", "number 1", "long the end", "no message"]) {
        let error = failure(host.submit(&kernel, (manner,))?.wait(), Code::KernelFailed);
        assert_says(&error, &["panicked", file!(), words]);
    }
    assert_eq!(host.submit(&rt.kernel(std::process::id)?, ())?.wait()?, pid);
    rt.close()
}

#[test]
fn a_dynamic_kernel_takes_any_number_of_buffers() -> chipfork::Result<()> {
    fn gather(context: &Context<'_>) -> chipfork::Result<Vec<u8>> {
        let total = &mut context.write::<u32>(0)?[0];
        for position in 1..context.arg_count() {
            *total += sum(context.read(position)?);
        }
        Ok(context.parameters().iter().rev().copied().collect())
    }
    let rt = Rig::new(1, 0);
    let (host, kernel, one) = (rt.host(0)?, rt.dynamic_kernel(gather)?, rt.fork_shm_from(&[1u32])?);
    for inputs in [0, 1, 20, 4095, 4096] {
        let total = rt.fork_shm::<u32>(1)?;
        let args =
            [vec![total.arg(Access::ReadWrite)], vec![one.arg(Access::Read); inputs]].concat();
        let task = host.submit_dynamic(&kernel, &args, b"abc");
        if args.len() > 4096 {
            assert_says(&failure(task, Code::LimitExceeded), &["4097", "4096"]);
        } else {
            assert_eq!((task?.wait()?, total.to_vec()?), (b"cba".to_vec(), vec![inputs as u32]));
        }
    }
    Ok(())
}

#[test]
fn a_dynamic_call_of_a_typed_kernel_is_held_to_its_signature() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let (host, add) = (rt.host(0)?, rt.kernel(add)?.dynamic());
    let (values, floats) = (rt.fork_shm_from(&[1u32])?, rt.fork_shm::<f32>(1)?);
    let (good, amount) = (values.arg(Access::ReadWrite), 2u32.to_le_bytes());
    let mistakes: [(&[_], &[u8], Code); 7] = [
        (&[values.arg(Access::Read)], &amount, Code::AccessDenied),
        (&[values.arg(Access::Write)], &amount, Code::AccessDenied),
        (&[floats.arg(Access::ReadWrite)], &amount, Code::TypeMismatch),
        (&[], &amount, Code::InvalidArgument),
        (&[good, floats.arg(Access::Read)], &amount, Code::InvalidArgument),
        (&[good], &amount[..3], Code::InvalidArgument),
        (&[good], &[2, 0, 0, 0, 0], Code::InvalidArgument),
    ];
    for (args, parameters, code) in mistakes {
        failure(host.submit_dynamic(&add, args, parameters)?.wait(), code);
        values.mark_valid()?;
        floats.mark_valid()?;
    }
    host.submit_dynamic(&add, &[good], &amount)?;
    assert_eq!(values.to_vec()?, [3]);
    Ok(())
}

#[test]
fn a_kernel_cannot_borrow_an_argument_against_rusts_rules() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let kernel = rt.dynamic_kernel(|context| {
        for how in context.parameters() {
            match how {
                b'r' => context.read::<u8>(0).map(drop)?,
                _ => context.write::<u8>(0).map(drop)?,
            }
        }
        Ok(Vec::new())
    })?;
    let borrow = |access, ways: &[u8]| {
        let buffer = rt.fork_shm::<u8>(1)?;
        rt.host(0)?.submit_dynamic(&kernel, &[buffer.arg(access)], ways)?.wait()
    };
    borrow(Access::ReadWrite, b"rr")?;
    failure(borrow(Access::Read, b"w"), Code::AccessDenied);
    failure(borrow(Access::Write, b"r"), Code::AccessDenied);
    for ways in [b"rw", b"wr", b"ww"] {
        failure(borrow(Access::ReadWrite, ways), Code::AliasedWrite);
    }
    Ok(())
}

#[test]
fn kernels_run_on_main_streams_only() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    let (chip, kernel) = (rt.chip(0)?, rt.kernel(|| 7u8)?);
    assert_eq!(chip.stream(0)?.submit(&kernel, ())?.wait()?, 7);
    assert_says(
        &failure(chip.stream(1)?.submit(&kernel, ()), Code::NotSupported),
        &["main stream"],
    );
    Ok(())
}

#[test]
fn any_host_passes_over_busy_workers() -> chipfork::Result<()> {
    let rt = Rig::new(3, 1);
    let (gate, whoami) = (Gate::new(&rt), rt.kernel(std::process::id)?);
    let mut idle: Vec<_> = rt.hosts().iter().collect();
    for _ in 0..2 {
        let chosen = rt.any_host()?;
        gate.hold(chosen);
        idle.retain(|host| host.id() != chosen.id());
    }
    assert_eq!(idle.len(), 1);
    for _ in 0..20 {
        assert_eq!(rt.any_host()?.submit(&whoami, ())?.wait()?, idle[0].pid()?);
    }
    Ok(())
}
