//! The suite that every backend must pass.

use chipfork::backend::OpenCl;
use chipfork::conformance::{self, Outcome};

use crate::support::{Mode, pocl};

/// Every check must pass, but for those that need one of the `lacking` capabilities.
fn assert_conforms(mode: Mode, lacking: &[&str]) {
    let Some(_) = pocl(mode) else { return };
    let report = conformance::run(OpenCl::default(), 2, || pocl(mode).unwrap());
    let is_expected = |outcome: &Outcome| match outcome {
        Outcome::NotSupported(capability) => lacking.contains(capability),
        other => *other == Outcome::Passed,
    };
    assert!(report.checks.iter().all(|check| is_expected(&check.outcome)), "{report}");
}

#[test]
fn in_place_it_passes_every_check() {
    assert_conforms(Mode::InPlace, &[]);
}

#[test]
fn staged_it_passes_every_check_that_needs_no_shared_memory() {
    assert_conforms(Mode::Staged, &["windows", "host_addressable"]);
}
