//! The suite passes good backends, and fails the right checks of bad ones.

use std::time::Duration;

use chipfork::backend::Backend;
use chipfork::conformance::{self, Outcome, Report};
use chipfork::{Cpu, Runtime};
use chipfork_tests::deadline;

use crate::flawed::Flaw;
use crate::toy::Toy;

fn run(backend: impl Backend + Clone, chips: usize) -> Report {
    let _deadline = deadline::start();
    conformance::run(backend, chips, Runtime::builder)
}

fn names(report: &Report, is_wanted: impl Fn(&Outcome) -> bool) -> Vec<&'static str> {
    report.checks.iter().filter(|check| is_wanted(&check.outcome)).map(|check| check.name).collect()
}

fn failed(report: &Report) -> Vec<&'static str> {
    names(report, |outcome| matches!(outcome, Outcome::Failed(_)))
}

fn skipped(report: &Report) -> Vec<&'static str> {
    names(report, |outcome| matches!(outcome, Outcome::Skipped(_)))
}

/// The capabilities that were found missing.
fn lacked(report: &Report) -> Vec<&'static str> {
    let lacked = report.checks.iter().filter_map(|check| match check.outcome {
        Outcome::NotSupported(capability) => Some(capability),
        _ => None,
    });
    lacked.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

#[track_caller]
fn assert_fails(report: &Report, name: &str, words: &str) {
    let is_so = matches!(report.outcome(name), Some(Outcome::Failed(why)) if why.contains(words));
    assert!(is_so && !report.conforms, "{name} did not fail with {words:?}:\n{report}");
}

#[track_caller]
fn assert_fails_only(report: &Report, name: &str, words: &str) {
    assert_fails(report, name, words);
    assert_eq!(failed(report), [name], "{report}");
}

#[test]
fn cpu_backend_conforms_on_more_chips_than_a_pair() {
    let report = run(Cpu, 3);
    assert!(report.conforms && skipped(&report).is_empty() && report.chips.len() == 3, "{report}");
    assert_eq!(lacked(&report), ["modules", "native_stream", "source_language"]);
}

#[test]
fn example_backend_conforms_without_any_capability() {
    let report = run(Toy { chips: 2 }, 2);
    assert!(report.conforms && skipped(&report).is_empty(), "{report}");
    assert_eq!(
        lacked(&report),
        ["host_addressable", "modules", "native_stream", "source_language", "windows"]
    );
    let passed = names(&report, |outcome| *outcome == Outcome::Passed);
    assert!(
        !passed.iter().any(|name| name.contains("windows") || name.contains("device_kernels")),
        "{report}"
    );
}

#[test]
fn checks_that_need_two_chips_are_skipped_on_one() {
    let report = run(Cpu, 1);
    assert!(report.conforms, "{report}");
    for name in ["ownership.other_chip", "windows.grants", "collectives.host_memory"] {
        assert_eq!(report.outcome(name), Some(&Outcome::Skipped("it needs two chips".into())));
    }
    assert_eq!(report.outcome("windows.export"), Some(&Outcome::Passed));
}

#[test]
fn memory_that_is_not_zeroed_is_found() {
    assert_fails(&run(Flaw::DirtyMemory, 1), "memory.zeroed", "element 60 of 61 is 205, not 0");
}

#[test]
fn finish_that_returns_early_is_found() {
    assert_fails(&run(Flaw::EarlyFinish, 1), "streams.completion", "one of 1 copies");
}

#[test]
fn fence_that_returns_early_is_found() {
    assert_fails_only(&run(Flaw::EarlyFence, 1), "streams.completion", "one of 3 copies");
}

#[test]
fn fill_that_runs_over_its_end_is_found() {
    assert_fails_only(&run(Flaw::OverlongFill, 1), "copies.fill", "from byte 6");
}

#[test]
fn capabilities_that_are_stated_but_missing_fail() {
    let report = run(Flaw::StatesEverything, 1);
    for (name, capability) in [
        ("windows.growth", "windows"),
        ("host_kernels.device_memory", "host_addressable"),
        ("host_kernels.native_stream", "native_stream"),
        ("device_kernels.grid", "source_language"),
        ("device_kernels.bad_module", "modules"),
    ] {
        assert_fails(&report, name, &format!("`{capability}` is stated, but missing"));
    }
    assert_fails(&report, "host_kernels.addresses", "no registered host memory");
    assert!(lacked(&report).is_empty(), "{report}");
}

#[test]
fn capability_that_works_but_is_not_stated_fails() {
    let report = run(Flaw::HidesHostAddresses, 1);
    assert_fails_only(&report, "host_kernels.device_memory", "`host_addressable` is not stated");
}

#[test]
fn language_of_a_backends_own_is_checked_only_for_its_errors() {
    let report = run(Flaw::CompilesWithoutLog, 1);
    assert_fails_only(&report, "device_kernels.compile_error", "no compiler's log");
    let skipped = Outcome::Skipped("the suite has no kernels in toy".into());
    assert_eq!(report.outcome("device_kernels.grid"), Some(&skipped));
}

#[test]
fn panic_or_death_in_a_backend_fails_one_check() {
    assert_fails_only(&run(Flaw::PanicsWhenExhausted, 1), "memory.exhaustion", "memory is endless");
    assert_fails_only(&run(Flaw::DiesOnFree, 1), "memory.zeroed", "");
}

#[test]
fn a_hang_fails_its_check_and_the_others_go_on() {
    let _deadline = deadline::start();
    let report = conformance::run_within(
        Flaw::HangsOnNativeStream,
        1,
        Runtime::builder,
        Duration::from_secs(10),
    );
    assert_fails_only(&report, "host_kernels.native_stream", "did not end within 10s");
    assert_eq!(report.outcome("death.replacement"), Some(&Outcome::Passed));
}

#[test]
fn suite_gives_up_on_a_backend_that_always_hangs() {
    let _deadline = deadline::start();
    let report = conformance::run_within(
        Flaw::HangsOnAllocate,
        1,
        Runtime::builder,
        Duration::from_millis(200),
    );
    assert_eq!(failed(&report), ["memory.sizes", "memory.zeroed", "memory.accounting"]);
    assert_eq!(names(&report, |outcome| *outcome == Outcome::Passed), ["start"]);
}

#[test]
fn nothing_passes_if_the_chips_do_not_start() {
    for (report, words) in [
        (run(Flaw::HasNoDriver, 1), "libtoy"),
        (run(Flaw::CrashesWhenListed, 1), "exited with status 3"),
        (run(Flaw::ListsOtherChips, 1), "is listed as"),
        (run(Toy { chips: 0 }, 1), "lists no chips"),
        (run(Toy { chips: 1 }, 2), "there is no toy 1"),
        (run(Cpu, 0), "at least one chip"),
    ] {
        assert_fails_only(&report, "start", words);
        assert_eq!(skipped(&report).len(), report.checks.len() - 1);
        assert!(!report.to_string().contains('\u{1b}'));
    }
}
