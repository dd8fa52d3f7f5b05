//! Listing chips, and holding them to their identities.

use chipfork::backend::{Backend, BuiltIn, Device, list_chips};
use chipfork::{ChipInfo, Code, Cpu, RestartPolicy, Result, Runtime, WorkerStatus};
use chipfork_tests::{PATIENCE, Rig, assert_says, deadline, eventually, failure, process};
use serde::{Deserialize, Serialize};

use crate::flawed::Flaw;
use crate::puppet::puppets;

/// Its one chip tells where it was listed.
#[derive(Serialize, Deserialize)]
struct Witness;

impl Backend for Witness {
    fn list(&self) -> Result<Vec<ChipInfo>> {
        let mut chip = ChipInfo::default();
        chip.identity = std::process::id().to_string();
        chip.name = std::env::var("VISIBLE_CHIPS").unwrap_or_default();
        Ok(vec![chip])
    }

    fn open(&self, index: usize) -> Result<Box<dyn Device>> {
        Cpu.open(index)
    }
}

#[test]
fn chips_are_listed_in_a_process_that_has_the_builders_environment_and_ends() {
    let _deadline = deadline::start();
    let chips = Runtime::builder().env("VISIBLE_CHIPS", "3,1").list_chips(Witness).unwrap();
    assert_eq!(chips[0].name, "3,1");
    assert!(!process::is_running(chips[0].identity.parse().unwrap()));
}

#[test]
fn listed_chip_is_the_one_that_opens() {
    let rig = Rig::new(0, 1);
    assert_eq!(&list_chips(BuiltIn::Cpu).unwrap()[0], rig.chips()[0].info());
}

#[test]
fn missing_or_crashing_driver_is_an_error_of_the_listing() {
    let _deadline = deadline::start();
    assert_says(&failure(list_chips(Flaw::HasNoDriver), Code::NotSupported), &["libtoy"]);
    assert_eq!(
        failure(list_chips(Flaw::CrashesWhenListed), Code::WorkerDied).facts().status,
        Some(3)
    );
}

#[test]
fn two_chips_with_one_identity_fail_the_start() {
    let _deadline = deadline::start();
    let (builder, strings, _file) = puppets();
    strings.twins.set(1);
    assert_says(
        &failure(builder.start(), Code::StartFailed),
        &["puppet-0", "list each device once"],
    );
}

#[test]
fn replacement_that_finds_another_device_takes_no_task() {
    for (shift, words) in
        [(1, "puppet-1 is chip 1 already"), (7, "puppet-7 where its predecessor had puppet-0")]
    {
        let (builder, strings, _file) = puppets();
        let rig = Rig::start(builder.restart(RestartPolicy::worker().budget(1, 4 * PATIENCE)));
        let chip = &rig.chips()[0];
        strings.shift.set(shift);
        process::kill(chip.pid().unwrap());
        eventually("the chip is given up", || chip.status() == WorkerStatus::Gone);
        assert_says(&chip.device_malloc::<u8>(1).unwrap_err(), &[words]);
        assert_eq!(rig.chips()[1].device_malloc::<u8>(1).unwrap().to_vec().unwrap(), [0]);
    }
}
