//! Launches as steps of a graph.

use chipfork::{Code, LaunchArg, Result};
use chipfork_tests::{assert_says, failure};

use crate::rig::{CUDA, HIP, Rig, single};

#[test]
fn launches_on_two_streams_take_each_replays_inputs_in_order() -> Result<()> {
    for driver in [CUDA, HIP] {
        let rig = Rig::new(driver);
        let streams = [rig.chip(0)?.stream(0)?, rig.chip(0)?.stream(1)?];
        for word in [rig.chip(0)?.device_malloc::<u32>(1)?, rig.fork_shm(1)?] {
            let mut recording = rig.record()?;
            let salt = recording.input::<u32>();
            for step in 0..6 {
                let stream = &streams[step / 2 % 2];
                let arguments = [LaunchArg::read_write(&word), LaunchArg::input(salt)];
                rig.launch(stream, "mix", single(), &arguments);
                rig.mix(stream, &word, step as u32);
            }
            let (graph, mut expected) = (recording.finish()?, 0u32);
            for value in [1000, 2000, 3000] {
                graph.launch(&[salt.set(&value)])?;
                let salts = (0..6).flat_map(|step| [value, step]);
                expected =
                    salts.fold(expected, |word, salt| word.wrapping_mul(31).wrapping_add(salt));
            }
            assert_eq!(word.to_vec()?, [expected]);
        }
        rig.close()?;
    }
    Ok(())
}

#[test]
fn inputs_of_odd_sizes_arrive_between_values_and_wrong_sizes_fail_the_launch() -> Result<()> {
    let rig = Rig::new(CUDA);
    let (chip, bytes) = (rig.chip(0)?, Vec::from_iter(1..=23u8));
    let (out, mut recording) = (chip.device_malloc::<u32>(30)?, rig.record()?);
    let (first, last) = (recording.input::<u8>(), recording.input::<[u8]>());
    let arguments = [
        LaunchArg::write(&out),
        LaunchArg::input(first),
        LaunchArg::bytes(&bytes[1..9]),
        LaunchArg::bytes(&bytes[9..11]),
        LaunchArg::input(last),
    ];
    rig.launch(chip, "echo", single(), &arguments);
    let graph = recording.finish()?;
    let run = |bytes: &[u8]| graph.launch(&[first.set(&1), last.set_bytes(bytes)])?.wait();

    assert_says(&failure(run(&[]), Code::InvalidArgument), &["step 0", "no bytes"]);
    failure(run(&[0; 1 << 16]), Code::LimitExceeded);
    failure(run(&[0; 4]), Code::InvalidProgram);
    run(&bytes[11..])?;
    assert_eq!(out.to_vec()?[7..], Vec::from_iter(1..=23));
    rig.close()
}

#[test]
fn a_fault_in_a_queued_step_fails_the_launch_and_the_replacement_runs_graphs() -> Result<()> {
    let rig = Rig::new(CUDA);
    let (chip, word) = (rig.chip(0)?, rig.fork_shm::<u32>(1)?);
    let [faulty, sound] = [true, false].map(|faults| {
        let recording = rig.record().unwrap();
        chip.fill(&word, 1).unwrap();
        if faults {
            rig.launch(chip, "fault", single(), &[]);
        }
        rig.mix(chip, &word, 2);
        recording.finish().unwrap()
    });
    failure(faulty.launch(&[])?.wait(), Code::WorkerDied);
    failure(word.to_vec(), Code::UpstreamFailed);
    sound.launch(&[])?.wait()?;
    assert_eq!(word.to_vec()?, [33]);
    Ok(())
}
