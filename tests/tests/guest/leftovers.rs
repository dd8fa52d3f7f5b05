//! However the application or its supervisor ends, nothing stays behind.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::subject::{PrivateShm, STARTS, Subject};

/// Runs `test` on a resident subject of each start.
fn with_residents(phase: &str, test: impl Fn(&Subject)) {
    let shm = PrivateShm::new().ok();
    for start in STARTS {
        test(&Subject::resident(start, phase, shm.as_ref()));
    }
}

/// Runs `test` on many subjects, at moments spread from before the start until after it.
pub fn at_each_moment_of_a_start(shm: Option<&PrivateShm>, test: impl Fn(&Subject)) {
    const MOMENTS: u32 = 24;
    for start in STARTS {
        let begin = || {
            let subject = Subject::start(&["resident", start, "idle"], shm);
            subject.await_line("starting");
            (subject, Instant::now())
        };
        let (subject, began) = begin();
        subject.await_line("ready");
        let whole = began.elapsed().min(Duration::from_millis(200));
        test(&subject);
        for moment in 0..MOMENTS {
            let (subject, _) = begin();
            // Any moment must do. Most steps come early, so most moments do too.
            std::thread::sleep(whole * moment.pow(2) / MOMENTS.pow(2));
            test(&subject);
        }
    }
}

fn kill_application(subject: &Subject) {
    subject.session.signal(subject.pid(), Signal::KILL);
    subject.await_nothing_but(&[]);
}

#[test]
fn application_killed_while_workers_start() {
    with_residents("starting", kill_application);
}

#[test]
fn application_killed_while_workers_idle() {
    with_residents("idle", kill_application);
}

#[test]
fn application_killed_while_workers_loop() {
    with_residents("looping", kill_application);
}

#[test]
fn application_killed_at_any_moment_of_a_start() {
    at_each_moment_of_a_start(PrivateShm::new().ok().as_ref(), kill_application);
}

#[test]
fn application_killed_while_supervisor_and_workers_are_stopped() {
    with_residents("idle", |subject| {
        let supervisor = subject.supervisor();
        subject
            .session
            .children_of(supervisor)
            .into_iter()
            .for_each(|pid| subject.session.stop(pid));
        subject.session.stop(supervisor);
        kill_application(subject);
    });
}

#[test]
fn application_killed_while_a_forked_copy_holds_its_sockets() {
    with_residents("looping", |subject| {
        let copy = subject.ask("copy").parse().unwrap();
        subject.session.signal(subject.pid(), Signal::KILL);
        subject.await_nothing_but(&[copy]);
    });
}

#[test]
fn application_exits_without_closing_and_keeps_its_status() {
    with_residents("looping", |subject| {
        subject.tell("exit");
        assert_eq!(subject.await_exit().exit_status(), Some(42));
        subject.await_nothing_but(&[]);
    });
}

#[test]
fn application_execs_without_closing() {
    with_residents("looping", |subject| {
        subject.tell("exec");
        subject.await_nothing_but(&[subject.pid()]);
    });
}

#[test]
fn ctrl_c_during_a_long_wait_ends_the_application_without_noise() {
    with_residents("looping", |subject| {
        subject.tell("wait");
        subject.await_line("waiting");
        kill_process_group(Pid::from_raw(subject.pid() as i32).unwrap(), Signal::INT).unwrap();
        assert_eq!(subject.await_exit().terminating_signal(), Some(libc::SIGINT));
        subject.await_nothing_but(&[]);
        assert!(subject.output().ends_with("waiting\n"), "{}", subject.output());
    });
}

#[test]
fn close_ends_looping_workers_and_their_children_before_it_returns() {
    with_residents("looping", |subject| {
        assert!(subject.ask("close").starts_with("CLOSED"));
        assert_eq!(subject.session.members().len(), 1);
        subject.await_nothing_but(&[subject.pid()]);
    });
}

#[test]
fn a_killed_workers_children_die_with_it() {
    with_residents("idle", |subject| {
        let worker = subject.session.children_of(subject.supervisor())[0];
        let child = subject.session.children_of(worker)[0];
        subject.session.signal(worker, Signal::KILL);
        chipfork_tests::eventually("the child is reaped", || {
            chipfork_tests::process::state(child).is_none()
        });
        kill_application(subject);
    });
}

#[track_caller]
fn assert_blames_supervisor(outcome: &str, signal: &str) {
    assert!(outcome.contains("the supervisor") && outcome.contains(signal), "{outcome}");
}

#[test]
fn supervisor_killed_while_workers_start() {
    with_residents("starting", |subject| {
        subject.session.signal(subject.supervisor(), Signal::KILL);
        assert_blames_supervisor(&subject.await_line("start: "), "SIGKILL");
        subject.await_nothing_but(&[subject.pid()]);
    });
}

#[test]
fn supervisor_killed_while_workers_idle() {
    with_residents("idle", |subject| {
        subject.session.signal(subject.supervisor(), Signal::KILL);
        subject.await_nothing_but(&[subject.pid()]);
        assert_blames_supervisor(&subject.ask("compute"), "SIGKILL");
        subject.ask("close");
    });
}

#[test]
fn supervisor_killed_or_aborted_while_workers_loop() {
    for (signal, name) in [(Signal::KILL, "SIGKILL"), (Signal::ABORT, "SIGABRT")] {
        with_residents("looping", |subject| {
            subject.tell("wait");
            subject.await_line("waiting");
            let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
            let supervisor = Pid::from_raw(subject.supervisor() as i32);
            rustix::process::prlimit(supervisor, rustix::process::Resource::Core, no_core).unwrap();
            subject.session.signal(subject.supervisor(), signal);
            let outcome = subject.await_line("wait: ");
            assert!(outcome.starts_with("WORKER_DIED"), "{outcome}");
            assert_blames_supervisor(&outcome, name);
            subject.await_nothing_but(&[subject.pid()]);
        });
    }
}

#[test]
fn supervisor_killed_at_any_moment_of_a_start() {
    at_each_moment_of_a_start(PrivateShm::new().ok().as_ref(), |subject| {
        let mut children = Vec::new();
        chipfork_tests::eventually("there is a supervisor", || {
            children = subject.session.children_of(subject.pid());
            !children.is_empty()
        });
        subject.session.signal(children[0], Signal::KILL);
        subject.await_nothing_but(&[subject.pid()]);
        // Either the start has failed, or the next call does.
        subject.tell("compute");
        chipfork_tests::eventually("the application hears of it", || {
            subject.output().contains("the supervisor")
        });
    });
}

#[test]
fn supervisor_killed_while_workers_fork() {
    for start in STARTS.repeat(20) {
        let subject = Subject::start(&["forking", start], None);
        subject.await_line("forking");
        subject.session.signal(subject.supervisor(), Signal::KILL);
        subject.await_processes(&[subject.pid()]);
    }
}

#[test]
fn a_stopped_supervisor_does_not_hang_close() {
    let shm = PrivateShm::new().ok();
    let subjects = STARTS.map(|start| Subject::resident(start, "looping", shm.as_ref()));
    for subject in &subjects {
        subject.session.stop(subject.supervisor());
        subject.tell("close");
    }
    for subject in &subjects {
        assert!(subject.await_line("close: ").starts_with("CLOSED"));
        subject.await_nothing_but(&[subject.pid()]);
    }
}
