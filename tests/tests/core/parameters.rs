//! Kernels' borrowed text and state, optional buffers and lists of buffers.

use std::rc::Rc;

use chipfork::param::{Function, List, Optional, Read, Val};
use chipfork::{Access, Buffer, Code, Context, DeviceMut, DeviceRef, Kernel, Out, WorkerInfo};
use chipfork_tests::{Gate, Rig, assert_says, builder, failure};

use crate::support::{set_after, spoil, sum};

fn total(parts: Vec<&[u32]>, extra: Option<&[u32]>) -> u32 {
    parts.into_iter().chain(extra).map(sum).sum()
}

fn number(first: u32, parts: Vec<&mut [u32]>) {
    parts.into_iter().zip(first..).for_each(|(part, number)| part.fill(number));
}

#[test]
fn a_kernel_borrows_text() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let (host, join) = (rt.host(0)?, rt.kernel(|a: &str, n: u8, b: &str| format!("{a}{n}{b}"))?);
    let long = "é".repeat(100_000);
    assert_eq!(host.submit(&join, ("", 1, String::from("b")))?.wait()?, "1b");
    assert!(host.submit(&join, (&long, 2, "\0"))?.wait()? == format!("{long}2\0"));

    let len = rt.kernel(|text: &str| text.len())?.dynamic();
    for (claimed, bytes) in [(1, [0xff]), (2, [b'a']), (u64::MAX, [b'a'])] {
        let parameters = [&claimed.to_le_bytes()[..], &bytes].concat();
        failure(host.submit_dynamic(&len, &[], &parameters)?.wait(), Code::InvalidArgument);
    }
    Ok(())
}

#[test]
fn a_kernel_reads_the_state_with_or_without_a_context() -> chipfork::Result<()> {
    // `Rc` is neither `Send` nor `Sync`, like a `Context`.
    let hook = |_: &WorkerInfo, start: u32| Ok::<_, String>(Rc::new(start));
    let rt = Rig::start(builder(1, 0).init_hosts(hook, 5));
    let (host, state) = (rt.host(0)?, rt.host(0)?.state::<Rc<u32>>()?);
    state.bind("extra", &rt.fork_shm_from(&[100u32])?)?;
    host.submit(&rt.kernel(|state: &mut Rc<u32>| *state = Rc::new(**state + 1))?, (&state,))?;
    assert_eq!(host.submit(&rt.kernel(|state: &Rc<u32>| **state)?, (&state,))?.wait()?, 6);
    let add = rt.kernel(|context: &Context, state: &Rc<u32>| {
        context.bound::<u32>("extra").map(|extra| extra[0] + **state)
    })?;
    assert_eq!(host.submit(&add, (&state,))?.wait()?, 106);

    let both = rt.kernel(|_: &Rc<u32>, _: &mut Rc<u32>| ())?;
    let error = failure(host.submit(&both, (&state, &state))?.wait(), Code::InvalidArgument);
    assert_says(&error, &["taken already"]);
    Ok(())
}

#[test]
fn lists_and_optional_buffers_are_passed_in_every_form() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    let (chip, total) = (rt.chip(0)?, rt.kernel(total)?);
    let (one, ten) = (rt.fork_shm_from(&[1u32])?, rt.fork_shm_from(&[4u32, 6])?);
    let (both, none) = (vec![one.clone(), ten.clone()], Vec::<Buffer<u32>>::new());
    let window = chip.vmm_window::<u32>(1, &[])?;
    window.upload(&[100])?;
    assert_eq!(chip.submit(&total, (&none, None))?.wait()?, 0);
    assert_eq!(chip.submit(&total, (&both, Some(&one)))?.wait()?, 12);
    assert_eq!(chip.submit(&total, (&both[1..], &Some(window)))?.wait()?, 110);
    assert_eq!(chip.submit(&total, ([&ten, &ten, &one], None))?.wait()?, 21);
    assert_eq!(chip.submit(&total, (vec![&one; 4096], None))?.wait()?, 4096);
    failure(chip.submit(&total, (vec![&one; 4096], Some(&one))), Code::LimitExceeded);
    Ok(())
}

#[test]
fn every_kind_of_buffer_can_be_optional_or_in_a_list() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    let (chip, data) = (rt.chip(0)?, rt.fork_shm::<u32>(4)?);
    let [a, b, c, d] = [0, 1, 2, 3].map(|index| data.slice(index..=index).unwrap());
    let write =
        rt.kernel(|outs: Vec<Out<u32>>, out: Option<Out<u32>>, x: Option<&mut [u32]>| {
            outs.into_iter().chain(out).zip(1..).for_each(|(mut out, value)| out.fill(value));
            x.into_iter().for_each(|x| x[0] += 9);
        })?;
    // What is only written need not be valid.
    failure(chip.submit(&rt.kernel(spoil)?, (data.slice(..3)?, "no"))?.wait(), Code::KernelFailed);
    chip.submit(&write, ([&b, &a], Some(&c), Some(&d)))?.wait()?;
    assert_eq!(data.to_vec()?, [2, 1, 3, 9]);

    let count = rt.kernel(
        |a: Vec<DeviceRef<u32>>,
         b: Option<DeviceRef<u32>>,
         c: Vec<DeviceMut<u32>>,
         d: Option<DeviceMut<u32>>| {
            (a.len(), b.map(|it| it.count()), c.len(), d.map(|it| it.count()))
        },
    )?;
    let counts = chip.submit(&count, ([&a, &a], None, [&b], Some(&data.slice(2..)?)))?.wait()?;
    assert_eq!(counts, (2, None, 1, Some(2)));
    Ok(())
}

#[test]
fn bytes_in_a_list_or_option_are_told_from_values() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let (host, bytes) = (rt.host(0)?, rt.fork_shm_from(b"ab")?);
    let join = rt
        .kernel(|parts: Vec<&[u8]>, end: Option<&[u8]>| [&parts.concat(), end.unwrap()].concat())?;
    assert_eq!(host.submit(&join, ([&bytes, &bytes], Some(&bytes)))?.wait()?, b"ababab");
    type Parameters = (Optional<Read<u8>>, List<Read<u8>>);
    let named: Kernel<Parameters, _> =
        rt.kernel(|first: Option<&[u8]>, rest: Vec<&[u8]>| (first.is_some(), rest.len()))?;
    assert_eq!(host.submit(&named, (None, [&bytes]))?.wait()?, (false, 1));
    let values = rt.kernel(|list: Vec<u8>, option: Option<u8>| (list, option))?;
    assert_eq!(host.submit(&values, (vec![1], None))?.wait()?, (vec![1], None));
    Ok(())
}

#[test]
fn a_task_follows_the_writers_of_each_buffer_in_its_list() -> chipfork::Result<()> {
    let rt = Rig::new(2, 0);
    let (gate, total) = (Gate::new(&rt), rt.kernel(total)?);
    let (early, late) = (rt.fork_shm_from(&[1u32])?, rt.fork_shm::<u32>(1)?);
    rt.host(0)?.submit(&rt.kernel(set_after)?, (gate.key(), &late, 7))?;
    let task = rt.host(1)?.submit(&total, ([&early, &late], None))?;
    gate.await_arrivals(1);
    assert!(!task.is_finished());
    gate.open();
    assert_eq!(task.wait()?, 8);

    failure(rt.host(0)?.submit(&rt.kernel(spoil)?, (&late, "no"))?.wait(), Code::KernelFailed);
    failure(rt.host(1)?.submit(&total, ([&early], Some(&late)))?.wait(), Code::UpstreamFailed);
    Ok(())
}

#[test]
fn the_worker_itself_checks_each_entry() -> chipfork::Result<()> {
    let rt = Rig::start(builder(0, 2).check_on_submit(false));
    let (chip, total, number) = (rt.chip(0)?, rt.kernel(total)?, rt.kernel(number)?);
    let (shared, private) = (rt.fork_shm::<u32>(4)?, rt.chip(1)?.device_malloc::<u32>(1)?);
    for (list, extra) in [(vec![&shared, &private], None), (vec![&shared], Some(&private))] {
        let task = chip.submit(&total, (list, extra))?;
        let error = failure(task.wait(), Code::UnsupportedEndpointRelation);
        assert_eq!(error.facts().argument, Some(1));
    }
    let overlapping = [shared.slice(..2)?, shared.slice(3..)?, shared.slice(1..3)?];
    failure(chip.submit(&number, (1, &overlapping))?.wait(), Code::AliasedWrite);
    shared.mark_valid()?;
    let ranks = [(1, [shared.slice(..2)?]), (2, [shared.slice(1..)?])];
    failure(rt.group(0..2)?.submit(&number, ranks)?.wait(), Code::AliasedWrite);
    shared.mark_valid()?;
    assert_eq!(shared.to_vec()?, [0; 4]);
    Ok(())
}

#[test]
fn lists_and_text_work_in_groups_graphs_and_pools() -> chipfork::Result<()> {
    let rt = Rig::new(1, 2);
    let (data, total, number) = (rt.fork_shm::<u32>(3)?, rt.kernel(total)?, rt.kernel(number)?);
    let parts = [0, 1, 2].map(|index| data.slice(index..=index).unwrap());
    rt.group(0..2)?.submit(&number, [(1, &parts[..2]), (7, &parts[2..])])?.wait()?;
    assert_eq!(data.to_vec()?, [1, 2, 7]);
    assert_eq!(rt.pool(rt.hosts())?.submit(&total, (&parts, Some(&data)))?.wait()?, 20);

    let measure = rt.kernel(|text: &str, parts: Vec<&mut [u32]>, by: u32| {
        parts.into_iter().for_each(|part| part[0] += by * text.len() as u32);
    })?;
    let mut recording = rt.record()?;
    let (text, by) = (recording.input::<String>(), recording.input::<u32>());
    rt.chip(0)?.submit(&measure, (text, &parts[1..], by))?;
    let graph = recording.finish()?;
    graph.launch(&[text.set(&"abc".into()), by.set(&10)])?;
    graph.launch(&[text.set(&"a".into()), by.set(&100)])?;
    assert_eq!(data.to_vec()?, [1, 132, 137]);
    Ok(())
}

#[test]
fn a_dynamic_call_is_held_to_the_lengths_that_it_claims() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let (host, total, one) = (rt.host(0)?, rt.kernel(total)?.dynamic(), rt.fork_shm_from(&[1u32])?);
    let call = |len: u64, is_present: u8| {
        let parameters = [&len.to_le_bytes()[..], &[is_present]].concat();
        host.submit_dynamic(&total, &[one.arg(Access::Read); 2], &parameters)?.wait()
    };
    assert_eq!(call(1, 1)?, 2u32.to_le_bytes());
    for (len, is_present) in [(1, 0), (2, 1), (3, 0), (u64::MAX, 0), (1, 2)] {
        failure(call(len, is_present), Code::InvalidArgument);
    }
    let parameters = [&1u32.to_le_bytes()[..], &1u64.to_le_bytes()].concat();
    let task =
        host.submit_dynamic(&rt.kernel(number)?.dynamic(), &[one.arg(Access::Read)], &parameters)?;
    failure(task.wait(), Code::AccessDenied);
    Ok(())
}

#[test]
fn generic_code_and_explicit_types_can_make_kernels() -> chipfork::Result<()> {
    fn echo<V: chipfork::Value + 'static>(rt: &Rig, value: V) -> chipfork::Result<V> {
        rt.host(0)?.submit(&rt.kernel(|value: V| value)?, (value,))?.wait()
    }
    fn register<F: Function<M>, M>(rt: &Rig, function: F) -> Kernel<F::Params, F::Output> {
        rt.kernel::<F, M>(function).unwrap()
    }
    let rt = Rig::new(1, 0);
    assert_eq!(echo(&rt, 'x')?, 'x');
    let spelt = rt.kernel::<_, ((), u32, Val<u32>, u32)>(|x: u32| x + 1)?;
    let inferred = register(&rt, |context: &Context, x| context.rank() + usize::from(x));
    assert_eq!(rt.host(0)?.submit(&spelt, (1,))?.wait()?, 2);
    assert_eq!(rt.host(0)?.submit(&inferred, (3u8,))?.wait()?, 3);
    Ok(())
}
