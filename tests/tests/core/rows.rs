//! A flat buffer, seen as rows of `[T; N]`.

use chipfork::{Access, Code, Context, DeviceRef, Out, WorkerInfo, f16};
use chipfork_tests::{Rig, assert_says, builder, failure};

use crate::support::{BACKINGS, allocate};

fn transpose(from: &[[u32; 3]], mut to: Out<[u32; 2]>) {
    to.iter_mut().enumerate().for_each(|(column, row)| *row = [from[0][column], from[1][column]]);
}

#[test]
fn kernels_and_the_application_see_rows_on_every_backing() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    let (chip, transpose) = (rt.chip(0)?, rt.kernel(transpose)?);
    for backing in BACKINGS {
        let (from, to) = (allocate::<u32>(&rt, backing, 9)?, allocate::<u32>(&rt, backing, 6)?);
        let rows = from.rows::<3>()?;
        chip.fill(&rows, [4, 5, 6])?;
        rows.slice(1..2)?.upload(&[[1, 2, 3]])?;
        chip.submit(&transpose, (rows.slice(1..)?, to.rows()?))?;
        assert_eq!(to.to_vec()?, [1, 4, 2, 5, 3, 6]);
        assert_eq!(to.rows::<1>()?.rows::<3>()?.to_vec()?, [[[1], [4], [2]], [[5], [3], [6]]]);
        assert_eq!(rows.cast::<u32>()?.to_vec()?, [4, 5, 6, 1, 2, 3, 4, 5, 6]);
    }
    Ok(())
}

#[test]
fn a_row_can_be_longer_than_any_element() -> chipfork::Result<()> {
    const N: usize = 1500;
    let rt = Rig::new(0, 1);
    let tokio = tokio::runtime::Builder::new_current_thread().build()?;
    let mark = rt.kernel(|rows: &mut [[f32; N]]| rows[1][N - 1] = rows[0][0])?;
    for backing in BACKINGS {
        let rows = allocate::<f32>(&rt, backing, 2 * N)?.rows::<N>()?;
        rows.upload(&[[1.0; N], [2.0; N]])?;
        rt.chip(0)?.submit(&mark, (&rows,))?;
        assert_eq!(rows.to_vec()?[1][N - 2..], [2.0, 1.0]);
        assert_eq!(tokio.block_on(rows.to_vec_async())?[1][N - 1], 1.0);
        failure(rt.chip(0)?.fill(&rows, [0.0; N]), Code::NotSupported);
    }
    Ok(())
}

#[test]
fn rows_can_be_nested_bound_or_left_on_the_device() -> chipfork::Result<()> {
    fn shapes(
        context: &Context,
        _: &(),
        cube: &[[[f16; 2]; 3]],
        pairs: DeviceRef<[[u8; 2]; 2]>,
    ) -> [usize; 3] {
        [cube.len(), pairs.count(), context.bound::<[f16; 4]>("flat").unwrap().len()]
    }
    let rt = Rig::start(builder(0, 1).init_chips(|_: &WorkerInfo, (): ()| Ok::<_, String>(()), ()));
    let (chip, flat, records) = (rt.chip(0)?, rt.fork_shm::<f16>(12)?, rt.fork_shm::<[u8; 2]>(8)?);
    let state = chip.state::<()>()?;
    state.bind("flat", &flat)?;
    let task = chip.submit(&rt.kernel(shapes)?, (&state, flat.rows()?.rows()?, records.rows()?))?;
    assert_eq!(task.wait()?, [2, 4, 3]);
    Ok(())
}

#[test]
fn a_collective_takes_rows_beside_arrays() -> chipfork::Result<()> {
    let rt = Rig::new(0, 2);
    let group = rt.group(0..2)?;
    let pair = [rt.fork_shm_from(&[1u32, 2])?.rows()?, rt.fork_shm_from(&[[3u32, 4]])?];
    let all = [rt.fork_shm::<[u32; 2]>(2)?, rt.fork_shm::<u32>(4)?.rows()?];
    group.all_gather(&pair, &all)?.wait()?;
    group.broadcast(&pair, 0)?.wait()?;
    assert_eq!((all[1].to_vec()?, pair[1].to_vec()?), (vec![[1, 2], [3, 4]], vec![[1, 2]]));
    Ok(())
}

#[test]
fn rows_must_be_whole_and_of_the_buffers_type() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let (host, words) = (rt.host(0)?, rt.fork_shm::<u32>(4)?);
    assert_says(&failure(words.rows::<3>(), Code::Misaligned), &["4 elements", "rows of 3"]);
    failure(words.rows::<0>(), Code::InvalidArgument);

    let kernels = [
        (rt.kernel(|_: &[[u32; 3]]| ())?.dynamic(), Code::Misaligned),
        (rt.kernel(|_: &[[f32; 2]]| ())?.dynamic(), Code::TypeMismatch),
        (rt.kernel(|_: &[[u64; 1]]| ())?.dynamic(), Code::TypeMismatch),
        (rt.kernel(|_: &[[u32; 0]]| ())?.dynamic(), Code::TypeMismatch),
        (rt.kernel(|_: &[std::num::Wrapping<u32>]| ())?.dynamic(), Code::TypeMismatch),
    ];
    for (kernel, code) in kernels {
        failure(host.submit_dynamic(&kernel, &[words.arg(Access::Read)], &[])?.wait(), code);
    }
    Ok(())
}
