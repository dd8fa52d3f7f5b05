//! The example in which cudarc borrows a chip's context, stream and memory.

use std::process::Command;

use chipfork::Code;
use chipfork_tests::command::succeeds;
use chipfork_tests::failure;

use crate::calls::library;
use crate::rig::{CUDA, Rig};

#[path = "../../../../examples/short/cudarc.rs"]
#[allow(dead_code)]
mod example;

const IS_ALONE: &str = "CUDARC_EXAMPLE_IS_ALONE";

/// The driver logs any use of a freed address or a destroyed stream, a second free, and the release
/// of a context's last reference. The rig fails the test if it has.
#[test]
fn cudarc_frees_and_destroys_nothing_of_ours_even_when_it_panics() {
    if std::env::var_os(IS_ALONE).is_none() {
        // cudarc looks only where the dynamic loader does, which reads its path at a program's start.
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(library(), folder.path().join("libcuda.so")).unwrap();
        let mut alone = Command::new(std::env::current_exe().unwrap());
        alone.arg("cudarc_example::").env(IS_ALONE, "1").env("LD_LIBRARY_PATH", folder.path());
        return assert!(succeeds(&mut alone).contains("1 passed"));
    }
    let rig = Rig::with(CUDA, |builder| example::with_chips(builder, 2));
    let pad = rig.kernel(example::pad).unwrap();
    for chip in rig.chips() {
        // Large enough to be the driver's own allocations, and no parts of a slab.
        let [short, long] = [1 << 17, 1 << 18].map(|len| chip.device_malloc::<f32>(len).unwrap());
        let (state, allocations) = (chip.state().unwrap(), rig.count(chip.index(), "allocations"));
        failure(chip.submit(&pad, (&state, &long, &short)).unwrap().wait(), Code::KernelFailed);
        for value in [1.0, 2.0] {
            chip.fill(&short, value).unwrap();
            chip.fill(&long, 9.0).unwrap();
            chip.submit(&pad, (&state, &short, &long)).unwrap();
            let seam = long.slice(short.len() - 1..=short.len()).unwrap();
            assert_eq!(seam.to_vec().unwrap(), [value, 0.0]);
        }
        assert_eq!(rig.count(chip.index(), "allocations"), allocations);
        assert_eq!(chip.state::<()>().unwrap().incarnation(), 0);
    }
    rig.close().unwrap();
}
