//! Kernels' new parameters, items, late answers, stopping, async calls and pools.

use std::future::poll_fn;

use chipfork::param::{List, Optional, Read, StateRef, Str};
use chipfork::{Access, Answer, Code, Context, Error, Event, Items, Json, Kernel, Later, Permit, PoolTask, Result, Stream, WorkerInfo};
use serde_json::{Value, json};

use crate::support::*;

fn sums(base: &i32, title: &str, tables: Vec<&[[i32; 2]]>, extra: Option<&[i32]>) -> Json<Value> {
    let sum: i32 = tables.into_iter().flatten().map(|row| row[1]).sum();
    Json(json!({ title: base + sum + extra.map_or(0, |extra| extra[0]) }))
}

pub fn parameters() -> Checked {
    let rt = chips(1).init_chips(|_: &WorkerInfo, base: i32| Ok::<_, Error>(base), 100).start()?;
    let (chip, state) = (rt.chip(0)?, rt.chip(0)?.state::<i32>()?);
    let sums: Kernel<(StateRef<i32>, Str, List<Read<[i32; 2]>>, Optional<Read<i32>>), Json<Value>> = rt.kernel(sums)?;
    let (a, b) = (rt.fork_shm_from(&[1, 2, 3, 4])?, rt.fork_shm_from(&[10, 20])?);
    assert_eq!(done(chip.submit(&sums, (&state, "all", [a.rows()?, b.rows()?], None)))?.0, json!({"all": 126}));
    assert_eq!(done(chip.submit(&sums, (&state, "a".to_owned(), vec![a.rows()?], Some(&b))))?.0, json!({"a": 116}));
    fails(a.rows::<3>(), Code::Misaligned);
    let clear = rt.kernel(|all: Vec<&mut [i32]>, to: Json<i32>| all.into_iter().for_each(|x| x.fill(to.0)))?;
    fails(done(chip.submit(&clear, ([&b, &b], Json(0)))), Code::AliasedWrite);

    // A durable binding stays valid, and a boxed error keeps the code of its cause.
    let half_done = rt.kernel(|context: &Context, _: &i32| -> std::result::Result<(), Box<dyn std::error::Error>> {
        context.bound_mut::<i32>("cache")?[0] = 7;
        Err(Box::new(Error::invalid("half done")))
    })?;
    state.bind_durable("cache", &a)?;
    let error = fails(done(chip.with_label("request 7")?.submit(&half_done, (&state,))), Code::InvalidArgument);
    assert_eq!((error.facts().label.as_deref(), a.to_vec()?), (Some("request 7"), vec![7, 2, 3, 4]));
    fails(chip.with_label(&"x".repeat(257)), Code::LimitExceeded);
    let durable = chipfork::Arg::new(b.id(), 0, 8, chipfork::ElementType::I32, Access::ReadWriteDurable);
    let refuse = rt.dynamic_kernel(|_| Err(Error::invalid("no")))?;
    fails(done(chip.submit_dynamic(&refuse, &[durable], &[])), Code::InvalidArgument);
    assert_eq!(b.to_vec()?, [10, 20]);
    Ok(rt.close()?)
}

fn answer_in_thread(context: &Context, until_stopped: bool) -> Result<Later<u32>> {
    let answer: Answer<u32> = context.answer_later()?;
    let (later, (stop, stopped)) = (Later::of(&answer), std::sync::mpsc::channel());
    answer.on_stop(move || drop(stop.send(())));
    std::thread::spawn(move || {
        answer.emit("first").unwrap();
        assert!(!until_stopped || stopped.recv().is_ok() && answer.should_stop());
        answer.send(Ok(42));
    });
    Ok(later)
}

pub fn streaming() -> Checked {
    let rt = chips(1).start()?;
    let (chip, pid) = (rt.chip(0)?, rt.chip(0)?.pid()?);
    let count = rt.kernel(|context: &Context, end: u64| (0..end).try_for_each(|item| context.emit(&item)))?;
    let mut items: Items<u64> = chip.submit(&count, (5,))?.items();
    items.wait_ready(PATIENCE)?;
    block_on(poll_fn(|context| items.poll_ready(context)));
    assert_eq!((items.next_timeout(PATIENCE)?, block_on(items.recv()).transpose()?), (Some(0), Some(1)));
    assert_eq!(items.collect::<Result<Vec<_>>>()?, [2, 3, 4]);
    // Dropping the reader ends an endless kernel.
    assert_eq!(chip.submit(&count, (u64::MAX,))?.items::<u64>().next_timeout(PATIENCE)?, Some(0));

    let late = rt.kernel(answer_in_thread)?;
    assert_eq!(done(chip.submit(&late, (false,)))?, 42);
    let task = chip.submit(&late, (true,))?;
    let mut items = task.items::<String>();
    assert_eq!(items.next_timeout(PATIENCE)?.as_deref(), Some("first"));
    task.stop();
    task.wait_ready(PATIENCE)?;
    block_on(poll_fn(|context| task.poll_ready(context)));
    fails(task.wait(), Code::Cancelled);

    let in_bytes = rt.dynamic_kernel(|context| {
        context.emit_bytes(b"a")?;
        let answer = context.answer_later::<[u8]>()?;
        answer.emit_bytes(b"b")?;
        answer.send_bytes(Ok(b"reply"));
        Ok(Vec::new())
    })?;
    let task = chip.submit_dynamic(&in_bytes, &[], &[])?;
    assert_eq!(task.item_bytes().collect::<Result<Vec<_>>>()?, [b"a", b"b"]);
    assert_eq!((task.wait_timeout(PATIENCE)?, chip.pid()?), (b"reply".to_vec(), pid));
    Ok(rt.close()?)
}

pub fn awaiting() -> Checked {
    let rt = chips(1).start()?;
    let (chip, group, signal, events) = (rt.chip(0)?, rt.group([0])?, rt.signal()?, rt.events()?);
    let double = rt.kernel(|x: &mut [u32]| x[0] *= 2)?;
    let host = block_on(rt.fork_shm_async::<u32>(1))?;
    let device = block_on(chip.device_malloc_async::<u32>(1))?;
    let recording = rt.record()?;
    chip.submit(&double, (&device,))?;
    let graph = recording.finish()?.with_label("graph")?;
    block_on(async {
        device.upload_async(&[1]).await?;
        let permit: Permit<'_, Stream> = chip.ready().await?;
        permit.submit(&double, (&device,))?;
        drop(permit);
        group.ready().await?.submit(&double, [(&device,)])?;
        graph.ready().await?.launch(&[])?;
        assert_eq!(device.to_vec_async().await?, [8]);
        chip.copy(&device, &host)?;
        chip.write_value(&signal, 3)?;
        host.ready(Access::Read).await?;
        let mut copy = [0];
        host.download_async(&mut copy).await?;
        assert_eq!((copy, signal.ready(2).await?), ([8], 3));
        rt.sync_async().await
    })?;
    rt.close()?;
    let last: Option<Event> = block_on(events.recv());
    Ok(assert!(last.is_none()))
}

pub fn pools() -> Checked {
    let rt = chips(0).hosts(1).start()?;
    let (pool, gate, pid) = (rt.pool(rt.hosts())?, rt.signal()?, rt.kernel(std::process::id)?);
    let fragile = rt.kernel(|context: &Context, least: u32| assert!(context.worker().incarnation >= least || unsafe { libc::_exit(1) }))?;
    pool.with_retries(1).submit(&fragile, (1,))?.wait_timeout(PATIENCE)?;
    fails(pool.submit(&fragile, (2,))?.wait_timeout(PATIENCE), Code::WorkerDied);
    let echo = rt.dynamic_kernel(|context| Ok(context.parameters().to_vec()))?;
    assert_eq!(block_on(pool.submit_dynamic(&echo, &[], b"echo")?)?, b"echo");

    rt.host(0)?.wait_value(&gate, 1)?;
    let held: [PoolTask<u32>; 3] = [(); 3].map(|()| pool.submit(&pid, ()).unwrap());
    assert!(!held[2].is_finished() && held[2].cancel() && pool.cancel_queued() == 2);
    gate.set(1)?;
    pool.wait_idle(PATIENCE)?;
    held.iter().for_each(|task| drop(fails(task.wait(), Code::Cancelled)));

    pool.replace_workers_after(1)?;
    let [first, second] = [(); 2].map(|()| pool.submit(&pid, ()).unwrap());
    first.wait_ready(PATIENCE)?;
    block_on(poll_fn(|context| second.poll_ready(context)));
    assert_ne!(first.wait()?, second.wait()?);
    Ok(rt.close()?)
}
