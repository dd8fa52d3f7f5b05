//! The communicator, testing on ranks, and what groups have gained.

use chipfork::testing::{Ranks, on_ranks};
use chipfork::{Call, Code, Communicator, Context, ElementType, Error, Received, ReduceOp, Request, Result, WorkerInfo};

use crate::support::*;

/// What `call` leaves in an array that starts as `data`.
fn after<const N: usize>(mut data: [i32; N], call: impl FnOnce(&mut [i32]) -> Result<()>) -> [i32; N] {
    call(&mut data).unwrap();
    data
}

fn talk(context: &Context) -> Result<usize> {
    let comm: Communicator = context.comm();
    let (rank, other) = (comm.rank()?, 1 - context.rank());
    let own = [[6, 1], [3, 2]][rank];
    assert_eq!((rank, comm.size()?, comm.subset(&[1, 0])?.rank()?), (context.rank(), 2, other));
    comm.channel(1).barrier()?;
    use ReduceOp::{Avg, BitAnd, BitOr, BitXor, Product, Sum};
    for (op, expected) in [(Avg, [4, 1]), (Product, [18, 2]), (BitAnd, [2, 0]), (BitOr, [7, 3]), (BitXor, [5, 3])] {
        assert_eq!(after(own, |data| comm.all_reduce(data, op)), expected);
    }
    assert_eq!(after(own, |data| comm.reduce(data, Sum, 1)), [[6, 1], [9, 3]][rank]);
    assert_eq!(after(own, |data| comm.broadcast(data, 1)), [3, 2]);
    assert_eq!(after([0; 4], |to| comm.all_gather(&own, to)), [6, 1, 3, 2]);
    assert!(after([0; 4], |to| comm.gather(&own, to, 1)) == [6, 1, 3, 2] || rank == 0);
    assert_eq!(after([0], |to| comm.scatter(&own, to, 1)), [[3], [2]][rank]);
    assert_eq!(after([0], |to| comm.reduce_scatter(&own, to, Sum)), [[9], [3]][rank]);
    assert_eq!(after([0; 2], |to| comm.all_to_all(&own, to)), [[6, 3], [1, 2]][rank]);
    let (counts, theirs) = ([[0, 2], [2, 0]][rank], [[3, 2], [6, 1]][rank]);
    assert_eq!(after([0; 2], |to| comm.all_to_all_uneven(&own, &counts, to, &counts)), theirs);
    fails(comm.broadcast(&mut [0], 2), Code::InvalidArgument);

    let (sending, mut room) = (comm.isend(own.to_vec(), other, 7)?, [0; 3]);
    let received: Received = comm.recv(&mut room, None, 7)?;
    assert_eq!((received.source, received.count, &room[..2]), (other, 2, &theirs[..]));
    assert_eq!(sending.finish()?.0, own);
    let receiving: Request<Vec<i32>> = comm.irecv(vec![0; 2], other, 8)?;
    comm.send(&own, other, 8)?;
    assert_eq!(Some(receiving.wait()?), receiving.test()?);
    assert_eq!(receiving.finish()?.0, theirs);
    Ok(rank)
}

fn talk_in_spans(context: &Context, _: &mut [i32], _: &mut [i32]) -> Result<()> {
    let (comm, other, [a, b]) = (context.comm(), 1 - context.rank(), [context.span(0)?, context.span(1)?]);
    unsafe {
        let sending: Request = comm.isend_span(a, ElementType::I32, other, 0, ())?;
        comm.recv_span(b, ElementType::I32, Some(other), 0)?;
        sending.wait()?;
        let receiving = comm.irecv_span(a, ElementType::I32, None, 0, "owner")?;
        comm.send_span(b, ElementType::I32, other, 0)?;
        assert_eq!(receiving.finish()?.0, "owner");
        comm.call(Call::AllReduce { data: a, op: ReduceOp::Sum }, ElementType::I32)
    }
}

pub fn communicator() -> Checked {
    assert_eq!(on_ranks(2, talk), [0, 1]);
    let _: fn(usize) -> Ranks = Ranks::new;
    let ranks = Ranks::start(chips(2).init_chips(|worker: &WorkerInfo, (): ()| worker.comm().barrier(), ())).with_timeout(PATIENCE);
    assert_eq!(ranks.run(|context| context.comm().size()), [2, 2]);
    let [a, b, c, d] = [1, 0, 20, 0].map(|value| ranks.fork_shm_from(&[value]).unwrap());
    ranks.try_run_with(talk_in_spans, [(&a, &b), (&c, &d)])?;
    assert_eq!([a, b, c, d].map(|buffer| buffer.to_vec().unwrap()[0]), [21, 20, 21, 1]);
    fails(ranks.try_run(|context| context.comm().broadcast(&mut [0], context.rank())), Code::InvalidProgram);
    Ok(())
}

pub fn groups() -> Checked {
    let rt = chips(2).start()?;
    let (group, gate) = (rt.group(0..2)?.with_label("ranks")?, rt.signal()?);
    let (flags, parts) = ([rt.fork_shm_from(&[1u8, 1])?, rt.fork_shm_from(&[0u8, 1])?], group.vmm_windows::<u8>(1)?);
    all_done(group.reduce_scatter_as(&flags, &parts, ElementType::BOOL, ReduceOp::Product))?;
    all_done(group.all_reduce_as(&flags, ElementType::BOOL, ReduceOp::Sum))?;
    assert_eq!([parts[0].to_vec()?, parts[1].to_vec()?, flags[1].to_vec()?].concat(), [0, 1, 1, 1]);

    let rank = rt.kernel(|context: &Context| context.emit(&context.rank()).map(|()| context.rank()))?;
    let task = group.submit(&rank, [(), ()])?;
    let (mut items, mut bytes) = (task.items::<usize>(1)?, task.item_bytes(0)?);
    assert!(items.next_timeout(PATIENCE)? == Some(1) && bytes.next_timeout(PATIENCE)?.is_some());
    task.wait_ready(PATIENCE)?;
    block_on(std::future::poll_fn(|context| task.poll_ready(context)));
    assert_eq!((task.is_ready(), task.size(), task.wait_rank(1, PATIENCE)?), (true, 2, 1));

    // One rank's answer comes while the other is held.
    let rank = rt.kernel(|context: &Context| context.rank())?;
    rt.chip(0)?.wait_value(&gate, 1)?;
    assert_eq!(done(group.submit(&rank, [(), ()])?.result_of(1))?, 1);
    rt.chip(1)?.wait_value(&gate, 1)?;
    let stopped = group.submit(&rank, [(), ()])?;
    stopped.stop();
    gate.set(1)?;
    assert_eq!(fails(stopped.wait_timeout(PATIENCE), Code::Cancelled).facts().label.as_deref(), Some("ranks"));
    Ok(rt.close()?)
}
