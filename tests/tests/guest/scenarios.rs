//! Scenarios that check themselves. Each is a function of the same name in the subject.

use std::process::Command;

use chipfork_tests::skip;

use crate::subject::{PROGRAM, STARTS, Subject};

/// Makes a test of each scenario, which runs it under each of the `starts`.
macro_rules! scenarios {
    ($starts:expr => $($name:ident,)*) => {$(
        #[test]
        fn $name() {
            for start in $starts {
                Subject::start(&[stringify!($name), start], None).await_success();
            }
        }
    )*};
}

scenarios! { STARTS =>
    handlers_masks_and_dispositions_are_unchanged,
    the_runtimes_threads_take_no_signals,
    workers_have_default_signal_state,
    sigchld_may_be_ignored,
    the_application_may_reap_any_child,
    the_applications_children_are_never_reaped,
    a_dead_supervisor_raises_no_sigpipe,
    a_fast_interval_timer_disturbs_nothing,
    signals_to_the_applications_group_never_reach_a_starting_runtime,
    a_handled_ctrl_c_leaves_a_long_wait_alone,

    standard_streams_may_be_closed,
    kernels_print_where_the_application_redirected,
    standard_input_is_not_consumed,
    buffered_output_and_exit_handlers_come_once,
    a_kernels_child_gets_no_descriptor_of_the_runtime,
    the_terminal_stops_no_worker,

    constructors_run_once_for_workers,
    the_marker_is_hidden_from_a_kernels_children,
    processes_have_readable_names_and_their_own_groups,

    a_copy_that_uses_the_runtime_is_refused,
    a_copy_that_drops_everything_harms_nothing,
    a_copy_that_drops_a_graph_or_a_recording_harms_neither,
    a_copy_may_start_its_own_runtime,
    a_living_copy_does_not_delay_close,
    a_copy_counts_only_its_own_threads,
    a_named_object_outlives_workers_and_copies_that_exit,
    two_runtimes_close_in_either_order,

    more_workers_than_cores_pass_work_around,
    pidfd_calls_may_be_forbidden,
    the_user_need_not_be_root,
    a_wall_clock_that_leaps_ahead_ends_no_wait_early,
    a_wall_clock_that_leaps_back_delays_no_deadline,

    twenty_thousand_buffers_live_within_128_descriptors,
    thirty_workers_live_within_128_descriptors,
    windows_beyond_the_descriptor_limit_are_refused,
    an_application_without_a_free_descriptor_keeps_working,
    a_start_without_enough_descriptors_fails_cleanly,
    only_the_supervisor_raises_its_descriptor_limit,

    the_supervisor_and_standbys_outlive_notices,
    workers_and_replacements_ignore_signals_from_their_fork_on,
    signals_that_cannot_be_ignored_are_refused,
    workers_are_killed_for_memory_before_the_application,
    only_the_default_arena_shrinks_to_fit_the_address_space,
    threads_leave_the_address_space_to_buffers,
    host_buffers_beyond_a_cgroup_v2_limit_warn_once,
    a_cgroup_v1_warns_before_pages_are_reserved,

    a_small_dev_shm_refuses_at_allocation,
    a_trace_ends_at_the_file_size_limit,
    a_trace_ends_on_a_full_disk,
}

scenarios! { ["exec"] =>
    a_constructor_keeps_its_descriptor,
    a_constructor_may_start_a_thread,
    a_stuck_subscriber_hangs_no_fork_start,
    an_inherited_pipe_is_not_held_open,
    other_threads_may_hold_stdout_and_a_mutex,
    the_starting_thread_may_exit,
}

#[test]
fn main_does_not_run_again() {
    for start in STARTS {
        let subject = Subject::start(&["main_does_not_run_again", start], None);
        subject.await_success();
        assert_eq!(subject.output(), "main\n");
    }
}

#[test]
fn a_launch_through_the_loader_is_refused() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let Some(loader) = files.find(|file| file.contains("/ld-") && file.contains(".so")) else {
        return skip("the program is linked statically");
    };
    let arguments = [PROGRAM, "a_launch_through_the_loader_is_refused", "exec"];
    Subject::spawn(Command::new(loader).args(arguments), None).await_success();
}
