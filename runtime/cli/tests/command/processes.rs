//! Which runtimes a pid leads to, and who may look.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use chipfork_tests::{Gate, Rig, eventually, process, skip};
use serde_json::json;

use crate::support::{
    CHIPFORK, Subject, assert_holds, assert_refused, command, inspect, inspect_all, inspect_text,
    pid_of, run, unshared,
};

const NOBODY: u32 = 65_534;

fn inspection(pid: u32) -> Command {
    command(&["inspect", &pid.to_string()])
}

/// A subject with one hung worker. Its numbers are its supervisor's pid and that worker's.
fn hung_application() {
    let rt = Rig::new(1, 0);
    let (gate, host) = (Gate::new(&rt), rt.host(0).unwrap());
    gate.hold(host);
    Subject::ready(&[rt.supervisor_pid().unwrap(), host.pid().unwrap()]);
}

#[test]
fn runtime_is_inspected_while_all_its_processes_are_stopped() {
    let subject = Subject::start(hung_application);
    let [application, supervisor, worker] = [subject.pid(), subject.numbers[0], subject.numbers[1]];
    [application, supervisor, worker].into_iter().for_each(process::stop);
    let expected = format!(
        "application pid {application} (stopped), supervisor pid {supervisor} (stopped)
host worker 0: ready, pid {worker} (stopped), incarnation 0
  stream 0: 0 ended, 0 queued
    > #1 `held`: running
"
    );
    assert_holds(&inspect_text(application), &[&expected]);
    assert_eq!(process::state(application), Some('T'));
}

#[test]
fn death_that_a_stopped_application_has_not_heard_of_is_shown() {
    let subject = Subject::start(hung_application);
    let worker = subject.numbers[1];
    process::stop(subject.pid());
    process::kill(worker);
    eventually("the worker is dead", || !process::is_running(worker));
    let seen = inspect(subject.pid())["workers"][0].take();
    assert_eq!(seen["status"], "ready");
    assert_eq!(seen["process"], json!({"pid": worker, "stopped": false, "exited": true}));
}

#[test]
fn application_leads_to_all_its_open_runtimes_and_its_children_to_their_own() {
    let subject = Subject::start(|| {
        let runtimes = [Rig::new(1, 0), Rig::new(2, 0), Rig::new(3, 0)];
        runtimes[2].close().unwrap();
        let pids = |rt: &Rig| [rt.supervisor_pid().unwrap(), rt.host(0).unwrap().pid().unwrap()];
        Subject::ready(&[pids(&runtimes[0]), pids(&runtimes[1])].concat());
    });
    let all = inspect_all(subject.pid());
    assert_eq!(all.len(), 2);
    for (pids, workers) in subject.numbers.chunks(2).zip(1..) {
        let runtime = inspect(pids[0]);
        assert!(all.contains(&runtime));
        assert_eq!(runtime["workers"].as_array().unwrap().len(), workers);
        assert_eq!(pid_of(&runtime["application"]), subject.pid());
        assert_eq!(inspect(pids[1]), runtime);
    }
}

#[test]
fn fork_that_inherited_the_descriptors_has_no_runtime() {
    let subject = Subject::start(|| {
        let _rt = Rig::new(1, 0);
        // SAFETY: the child makes system calls only. It ends when the test closes its input.
        let fork = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
            pid
        };
        Subject::ready(&[fork.try_into().unwrap()]);
    });
    let fork = subject.numbers[0];
    let links = std::fs::read_dir(format!("/proc/{fork}/fd")).unwrap().flatten();
    let mut links = links.filter_map(|entry| entry.path().read_link().ok());
    assert!(links.any(|link| link.to_string_lossy().contains("chipfork-commands")));
    assert_refused(&mut inspection(fork), &["INVALID_ARGUMENT", "has no chipfork runtime"]);
}

#[test]
fn missing_process_or_runtime_is_named() {
    let subject = Subject::start(|| Subject::ready(&[]));
    let pid = subject.pid();
    assert_refused(&mut inspection(pid), &[&format!("process {pid} has no chipfork runtime")]);
    process::kill(pid);
    eventually("it is a zombie", || !process::is_running(pid));
    for pid in [pid, 0, u32::MAX] {
        assert_refused(&mut inspection(pid), &[&format!("there is no process {pid}")]);
    }
    for pid in ["self", "-1", "4294967296", ""] {
        assert_eq!(run(&mut command(&["inspect", pid])).status.code(), Some(2), "{pid:?}");
    }
}

#[test]
fn only_the_same_user_may_inspect_and_root_is_no_exception() {
    if !rustix::process::geteuid().is_root() && !Subject::is_this_process() {
        return skip("only root can run processes as another user");
    }
    let mut as_nobody = Command::new("/proc/self/exe");
    as_nobody.uid(NOBODY).gid(NOBODY).current_dir("/");
    let subject = Subject::start_as(as_nobody, hung_application);
    for pid in [subject.pid(), subject.numbers[1]] {
        assert_refused(
            &mut inspection(pid),
            &["ACCESS_DENIED", "belongs to user 65534, and this is user 0"],
        );
    }

    // Through a descriptor, since the directories above the program may be root's alone.
    let program = std::fs::File::open(CHIPFORK).unwrap();
    let by_nobody = |pid: u32| {
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        command.uid(NOBODY).gid(NOBODY).args(["inspect", &pid.to_string()]);
        command
    };
    let output = run(&mut by_nobody(subject.pid()));
    assert_holds(&String::from_utf8_lossy(&output.stdout), &["`held`: running"]);
    assert_refused(&mut by_nobody(std::process::id()), &["ACCESS_DENIED", "belongs to user 0"]);
}

#[test]
fn runtime_in_a_container_is_shown_with_the_pids_of_the_outside() {
    if Subject::is_this_process() {
        return hung_application();
    }
    let Some(mut contained) = unshared(&["--pid", "--kill-child", "--mount-proc"]) else { return };
    contained.arg(std::env::current_exe().unwrap());
    let subject = Subject::start_as(contained, hung_application);
    let children = format!("/proc/{0}/task/{0}/children", subject.pid());
    let Ok(application) = std::fs::read_to_string(children) else {
        return skip("this kernel does not list a process's children");
    };

    let worker = pid_of(&inspect(application.trim().parse().unwrap())["workers"][0]["process"]);
    let status = std::fs::read_to_string(format!("/proc/{worker}/status")).unwrap();
    assert_holds(&status, &["chipfork-host0", &format!("\t{worker}\t{}\n", subject.numbers[1])]);
    assert_eq!(inspect(worker)["workers"][0]["streams"][0]["current"]["name"], "held");
}
