//! A worker gives back the memory that nothing can use any more.

use chipfork::{Code, Error, Result, Worker};
use chipfork_tests::{Rig, process};

const MIB: usize = 1 << 20;

fn private_bytes(worker: &Worker) -> usize {
    (process::private_kib(worker.pid().unwrap()) as usize) << 10
}

#[test]
fn a_graphs_large_argument_and_result_do_not_stay_in_the_worker() -> Result<()> {
    let rig = Rig::new(1, 0);
    let host = rig.host(0)?;
    let echo =
        rig.kernel(
            |text: String, fails: bool| {
                if fails { Err(Error::new(Code::KernelFailed, "as asked")) } else { Ok(text) }
            },
        )?;
    let before = private_bytes(host);
    for fails in [false, true] {
        let recording = rig.record()?;
        host.submit(&echo, ("x".repeat(48 * MIB), fails))?;
        assert_eq!(recording.finish()?.launch(&[])?.wait().is_err(), fails);
        assert!(private_bytes(host) < before + 24 * MIB);
    }
    Ok(())
}

#[test]
fn small_device_buffers_take_memory_only_while_they_are_written_and_alive() -> Result<()> {
    let rig = Rig::new(0, 1);
    let chip = rig.chip(0)?;
    let before = private_bytes(chip);
    let mut buffers: Vec<_> =
        (0..500).map(|_| chip.device_malloc::<u8>(100 << 10)).collect::<Result<_>>()?;
    assert!(private_bytes(chip) < before + 16 * MIB);
    for buffer in &buffers {
        chip.fill(buffer, 1)?;
    }
    rig.sync()?;
    assert!(private_bytes(chip) > before + 40 * MIB);
    let last = buffers.pop().unwrap();
    drop(buffers);
    rig.sync()?;
    assert!(private_bytes(chip) < before + 16 * MIB);
    assert_eq!(last.to_vec()?, [1; 100 << 10]);
    Ok(())
}
