//! Sends and receives that must make progress whatever their ranks do meanwhile.

use std::sync::Arc;

use chipfork::backend::{Region, Span};
use chipfork::testing::on_ranks;
use chipfork::{Code, Context, ElementType};
use chipfork_tests::{Gate, GateKey, Rig, assert_says, eventually, failure};

use crate::support::{LONG, assert_starts_clean, check_sum, everyone, on_all, pattern};

#[test]
fn long_messages_cross_each_other_and_a_collective() {
    on_ranks(2, |context| {
        let (comm, rank) = (context.comm(), context.rank());
        let sends =
            [0, 1, 2].map(|tag| comm.isend(pattern(LONG, rank + tag), 1 - rank, tag as u32));
        check_sum(&comm, LONG, 0)?;
        let receives =
            [2, 1, 0].map(|tag| (tag, comm.irecv(vec![0u32; LONG + 1], None, tag as u32)));
        for (tag, request) in receives {
            let (data, received) = request?.finish()?;
            assert_eq!((received.source, received.count), (1 - rank, LONG));
            assert!(data[..LONG] == pattern(LONG, 1 - rank + tag));
        }
        sends.into_iter().try_for_each(|request| request?.wait().map(drop))
    });
}

#[test]
fn requests_move_while_their_ranks_do_not_call() {
    let rig = Rig::new(0, 2);
    let gate = Gate::new(&rig);
    let kernel = rig.kernel(|context: &Context<'_>, gate: GateKey| {
        let comm = context.comm();
        if context.rank() == 0 {
            drop(comm.isend(pattern(LONG, 1), 1, 0)?);
            let reply = comm.irecv(vec![0u32; LONG], 1, 0)?;
            gate.pass();
            assert!(reply.finish()?.0 == pattern(LONG, 1));
            return Ok(());
        }
        let mut data = vec![0u32; LONG];
        comm.recv(&mut data, 0, 0)?;
        comm.send(&data, 0, 0)?;
        gate.touch();
        Ok::<_, chipfork::Error>(())
    });
    let task = everyone(&rig).submit(&kernel.unwrap(), [(gate.key(),); 2]).unwrap();
    gate.await_arrivals(2);
    gate.open();
    task.wait().unwrap();
}

#[test]
fn more_short_messages_than_a_pipe_holds_reach_a_rank_at_a_barrier_in_order() {
    on_ranks(2, |context| {
        let (comm, lens) = (context.comm(), (0..40).map(|index| index * index * 10));
        if context.rank() == 0 {
            lens.clone().try_for_each(|len| comm.send(&pattern(len, len), 1, 0))?;
        }
        context.barrier()?;
        for len in lens.filter(|_| context.rank() == 1) {
            let mut data = vec![0u32; len];
            assert_eq!(comm.recv(&mut data, 0, 0)?.count, len);
            assert!(data == pattern(len, len));
        }
        Ok(())
    });
}

#[test]
fn a_message_outlives_its_senders_kernel_but_not_its_task() {
    let rig = Rig::new(0, 2);
    let gate = Gate::new(&rig);
    let kernel = rig.kernel(|context: &Context<'_>, gate: GateKey| {
        let (comm, mut data) = (context.comm(), [0usize]);
        if context.rank() == 0 {
            [7usize, 8].into_iter().try_for_each(|value| comm.send(&[value], 1, 0))?;
            gate.touch();
        } else {
            gate.pass();
            comm.recv(&mut data, 0, 0)?;
        }
        Ok::<_, chipfork::Error>(data[0])
    });
    let task = everyone(&rig).submit(&kernel.unwrap(), [(gate.key(),); 2]).unwrap();
    let next =
        crate::support::submit(&rig, &rig.group([0]).unwrap(), |it| check_sum(&it.comm(), 4, 0));
    gate.await_arrivals(2);
    let line = "waits in the delivery of what it has sent for chip 1";
    eventually("the sender's task is held", || rig.inspect().unwrap().to_string().contains(line));
    gate.open();
    assert_eq!(task.wait().unwrap(), [0, 7]);
    next.wait().unwrap();
    assert_starts_clean(&rig);
}

#[test]
fn testing_a_request_ends_with_its_message_or_its_senders_return() {
    let rig = Rig::new(0, 2);
    let task = on_all(&rig, |context| {
        let comm = context.comm();
        if context.rank() == 0 {
            return comm.barrier().and_then(|()| comm.send(&[5u8], 1, 0));
        }
        let [first, never] = [0, 1].map(|tag| comm.irecv(vec![0u8], 0, tag).unwrap());
        assert_eq!(first.test()?, None);
        comm.barrier()?;
        eventually("it arrives", || first.test().unwrap().is_some());
        eventually("its sender returns", || never.test().is_err());
        assert_eq!(first.finish()?.0, [5]);
        Ok(())
    });
    assert_says(&failure(task.wait(), Code::InvalidProgram), &["returned", "with tag 1"]);
}

#[test]
#[allow(unsafe_code)]
fn a_dropped_request_keeps_its_owner_until_the_task_ends() {
    static OWNER: std::sync::LazyLock<Arc<()>> = std::sync::LazyLock::new(Arc::default);
    let rig = Rig::new(0, 2);
    let task = on_all(&rig, |context| {
        let nothing = Span::new(Region::of_host(8), 0);
        // SAFETY: it has no bytes.
        drop(unsafe {
            context.comm().irecv_span(nothing, ElementType::U8, None, 0, OWNER.clone())
        }?);
        assert_eq!(Arc::strong_count(&OWNER), 2);
        std::mem::forget(context.comm().irecv(vec![0usize], None, 0)?);
        Ok(())
    });
    task.wait().unwrap();
    let owners = rig.kernel(|| Arc::strong_count(&OWNER)).unwrap();
    assert_eq!(rig.chips()[0].submit(&owners, ()).unwrap().wait().unwrap(), 1);
    assert_starts_clean(&rig);
}
