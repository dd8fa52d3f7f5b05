//! Programs in C and C++. Those in `programs/` check themselves.

use std::path::Path;

use chipfork_test_support::needs;

use crate::prefix::{Prefix, ROOT, WITH_CHIPFORK, built_library};

#[track_caller]
fn prints(source: &str, expected: &str) {
    if let Some(prefix) = Prefix::install() {
        assert_eq!(prefix.build_and_run(source, &[]), expected);
    }
}

#[track_caller]
fn passes(program: &str) {
    prints(&format!("tests/c/programs/{program}"), "");
}

fn with_library() -> Option<Prefix> {
    let prefix = Prefix::install()?;
    let flags = format!("-shared -fPIC {WITH_CHIPFORK}");
    prefix.build("tests/c/programs/library.c", "library.so", &flags);
    Some(prefix)
}

#[test]
fn the_c_example_scales_a_vector() {
    prints("examples/scale.c", "2 4 6\n");
}

#[test]
fn the_manual_shows_the_c_example() {
    let read = |path| std::fs::read_to_string(Path::new(ROOT).join(path)).unwrap();
    assert!(read("../../docs/c.md").contains(&read("examples/scale.c")));
}

#[test]
fn each_c_program_of_the_manual_prints_what_its_page_shows() {
    let Some(prefix) = Prefix::install() else { return };
    assert!(!chipfork_manual::C.is_empty());
    for program in chipfork_manual::C {
        let source = prefix.path().join(program.name).with_extension("c");
        std::fs::write(&source, program.source).unwrap();
        let output = prefix.build_and_run(source.to_str().unwrap(), &[]);
        assert_eq!(output, program.output, "{}", program.name);
    }
}

#[test]
fn the_cpp_example_sums_from_four_threads() {
    prints("examples/threads.cpp", "500500\n1500500\n2500500\n3500500\n");
}

#[test]
fn a_program_that_is_not_position_independent_runs_its_own_kernel() {
    let Some(prefix) = Prefix::install() else { return };
    let flags = format!("-fno-pie -no-pie {WITH_CHIPFORK}");
    assert_eq!(prefix.run(prefix.build("examples/scale.c", "fixed", &flags), &[""; 0]), "2 4 6\n");
}

#[test]
fn a_program_run_through_the_loader_is_told_to_run_directly() {
    let Some(prefix) = Prefix::install() else { return };
    prefix.build("examples/scale.c", "scale", WITH_CHIPFORK);
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let loader = maps.split_whitespace().find(|field| field.contains("/ld-")).unwrap();
    let refusal = prefix.run("sh", &["-c", r#"! "$0" ./scale 2>&1"#, loader]);
    assert!(refusal.starts_with("NOT_SUPPORTED") && refusal.contains("directly"), "{refusal}");
}

#[test]
fn data_moves_between_all_backings() {
    passes("memory.c");
}

#[test]
fn tasks_stop_and_have_labels_and_workers_restart() {
    passes("stopping.c");
}

#[test]
fn hooks_and_kernels_talk_to_their_peers() {
    passes("comm.c");
}

#[test]
fn tasks_reply_fail_and_end_early() {
    passes("tasks.c");
}

#[test]
fn a_killed_worker_is_replaced_as_its_policy_says() {
    passes("deaths.c");
}

#[test]
fn workers_ignore_the_signals_that_are_named() {
    passes("notices.c");
}

#[test]
fn a_crashed_workers_output_has_a_prefix_and_a_file() {
    prints("tests/c/programs/output.c", "[chip 0] one\n[chip 0] two\n");
}

#[test]
fn a_pinned_standby_takes_over() {
    passes("standby.c");
}

#[test]
fn persistent_memory_outlives_its_worker() {
    passes("persistent.c");
}

#[test]
fn kernels_stream_items_and_answer_late() {
    passes("streaming.c");
}

#[test]
fn a_callback_or_descriptor_tells_once_that_a_task_is_ready() {
    passes("completion.c");
}

#[test]
fn graphs_are_recorded_and_launched_with_inputs() {
    passes("graphs.c");
}

#[test]
fn offered_memory_is_claimed_and_destroyed_once() {
    passes("offers.c");
}

#[test]
fn injected_faults_and_kills_reach_the_caller() {
    passes("faults.c");
}

#[test]
fn refusals_and_failures_are_those_that_the_header_names() {
    passes("claims.c");
}

#[test]
fn a_state_has_bindings_and_a_destructor() {
    prints("tests/c/programs/state.c", "destroyed incarnation 1\n");
}

#[test]
fn groups_run_tasks_and_collectives() {
    passes("groups.c");
}

#[test]
fn structs_of_other_sizes_work_and_bad_values_are_refused() {
    passes("refusals.c");
}

#[test]
fn a_cpp_kernel_that_throws_or_crashes_fails_only_its_task_and_loses_no_output() {
    prints("tests/c/programs/exceptions.cpp", "constructed\nlast words\n");
}

#[test]
fn device_source_runs_on_opencl() {
    if !needs::pocl() {
        return;
    }
    let Some(prefix) = Prefix::install() else { return };
    assert_eq!(prefix.build_and_run("tests/c/programs/opencl.c", &[needs::POCL_ICD]), "");
}

#[test]
fn a_driver_that_a_constructor_initialises_is_named_only_if_the_start_fails() {
    let Some(prefix) = Prefix::install() else { return };
    prefix.build("tests/c/programs/mock_cuda.c", "lib/libcuda.so.1", "-shared -fPIC");
    let flags = format!("-Llib -l:libcuda.so.1 {WITH_CHIPFORK}");
    assert_eq!(
        prefix.run(prefix.build("tests/c/programs/driver.c", "driver", &flags), &[""; 0]),
        ""
    );
}

#[test]
fn without_chipfork_main_the_helper_supervises_and_main_runs_once() {
    let Some(prefix) = with_library() else { return };
    assert_eq!(prefix.build_and_run("tests/c/programs/unserved.c", &[]), "main\nteardown\n");
}

#[test]
fn a_c_library_loaded_by_dlopen_runs_its_own_kernel() {
    let Some(prefix) = with_library() else { return };
    let host = prefix.build("tests/c/programs/host.c", "host", "");
    assert_eq!(prefix.run(host, &["./library.so"]), "main\n6\n");
}

#[test]
fn a_rust_library_loaded_by_dlopen_starts_a_runtime_only_with_a_supervisor_command() {
    let Some(prefix) = Prefix::install() else { return };
    let host = prefix.build("tests/c/programs/host.c", "host", "");
    // A copy, since another build may replace the original between the two loads.
    std::fs::copy(built_library("libchipfork_plugin.so"), prefix.path().join("plugin.so")).unwrap();
    assert_eq!(prefix.run(&host, &["./plugin.so", "supervised"]), "main\nOk(6)\n");
    let refusal = prefix.run(&host, &["./plugin.so"]);
    assert!(refusal.starts_with("main\nErr(NOT_SUPPORTED"), "{refusal}");
    assert!(refusal.contains("supervisor_command"), "{refusal}");
}
