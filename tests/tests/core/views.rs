//! The application's views of host memory, beside tasks.

use chipfork::{Access, Backing, Code};
use chipfork_tests::{Gate, Rig, assert_says, builder, eventually, failure};

use crate::support::{add, allocate, set, set_after, sum, sum_after};

#[test]
fn a_view_refuses_conflicting_tasks_until_it_is_dropped() -> chipfork::Result<()> {
    for checks in [true, false] {
        let rt = Rig::start(builder(1, 0).check_on_submit(checks));
        let (host, add, set, sum) =
            (rt.host(0)?, rt.kernel(add)?, rt.kernel(set)?, rt.kernel(sum)?);
        for backing in [Backing::ForkShm, Backing::PosixShm] {
            let values = allocate::<u32>(&rt, backing, 2)?;
            let mut writing = values.write()?;
            assert_says(&failure(host.submit(&sum, (&values,)), Code::BufferBusy), &["view"]);
            writing.copy_from_slice(&[1, 2]);
            drop(writing);

            let reading = values.read()?;
            failure(host.submit(&add, (&values, 1)), Code::BufferBusy);
            failure(host.submit(&set, (values.slice(1..)?, 1)), Code::BufferBusy);
            failure(host.fill(&values, 1), Code::BufferBusy);
            assert_eq!(host.submit(&sum, (&values,))?.wait()?, 3);
            drop(reading);

            host.submit(&add, (&values, 1))?;
            assert_eq!(*values.read()?, [2, 3]);
        }
    }
    Ok(())
}

#[test]
fn views_and_transfers_conflict_only_where_one_writes() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let values = rt.fork_shm_from(&[1u32, 2, 3, 4])?;
    let (left, right) = (values.slice(..2)?, values.slice(2..)?);
    let reading = left.read()?;
    assert_eq!(*values.read()?, [1, 2, 3, 4]);
    failure(values.write(), Code::BufferBusy);
    failure(values.upload(&[0; 4]), Code::BufferBusy);
    rt.host(0)?.submit(&rt.kernel(add)?, (&right, 10))?;

    let writing = right.write()?;
    failure(values.read(), Code::BufferBusy);
    failure(values.to_vec(), Code::BufferBusy);
    assert_eq!((&*reading, &*writing), (&[1, 2][..], &[13, 14][..]));
    Ok(())
}

#[test]
fn reading_waits_for_writers_and_writing_for_readers_too() -> chipfork::Result<()> {
    let rt = Rig::start(builder(2, 0).ring_slots(1 << 16));
    let (gate, written, read) = (Gate::new(&rt), rt.fork_shm::<u32>(1)?, rt.fork_shm_from(&[3])?);
    rt.host(0)?.submit(&rt.kernel(set_after)?, (gate.key(), &written, 5))?;
    let reader = rt.host(1)?.submit(&rt.kernel(sum_after)?, (gate.key(), &read))?;
    gate.await_arrivals(2);
    assert_eq!(*read.read()?, [3]);
    failure(written.wait_timeout(Access::Read, Default::default()), Code::DeadlineExceeded);
    failure(read.wait_timeout(Access::Write, Default::default()), Code::DeadlineExceeded);

    let add = rt.kernel(add)?;
    std::thread::scope(|scope| {
        let seen = scope.spawn(|| written.read().unwrap()[0]);
        scope.spawn(|| read.write().unwrap()[0] = 4);
        // A view that waits already keeps its rivals out, which shows when both are waiting.
        for buffer in [&written, &read] {
            eventually("the view waits", || {
                let rival = rt.hosts()[0].submit(&add, (buffer, 0));
                rival.is_err_and(|error| error.code() == Code::BufferBusy)
            });
        }
        gate.open();
        assert_eq!(seen.join().unwrap(), 5);
    });
    assert_eq!((reader.wait()?, read.to_vec()?), (3, vec![4]));
    Ok(())
}
