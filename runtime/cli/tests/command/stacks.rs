//! Where a Rust worker is, and where it was when it panicked or crashed.
#![allow(unsafe_code)]

use chipfork::Code;
use chipfork_tests::process;
use chipfork_tests::{Gate, Rig, builder, eventually, failure};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::{Subject, assert_holds, command, inspect, run};

fn stacks_text(pid: u32) -> String {
    String::from_utf8(run(&mut command(&["inspect", "--stacks", &pid.to_string()])).stdout).unwrap()
}

#[test]
fn threads_of_a_hung_or_stopped_worker_are_listed() {
    let subject = Subject::start(|| {
        let rt = Rig::new(1, 0);
        let (gate, host) = (Gate::new(&rt), rt.host(0).unwrap());
        gate.hold(host);
        Subject::ready(&[host.pid().unwrap()]);
    });
    assert_holds(&stacks_text(subject.pid()), &["`held`", "(main stream): ", "(service stream): "]);
    assert!(inspect(subject.pid())["workers"][0].get("stack").is_none());
    process::stop(subject.numbers[0]);
    eventually("it is shown as stopped", || {
        stacks_text(subject.pid()).contains("(main stream): stopped")
    });
}

#[test]
fn a_panics_backtrace_shows_with_its_error_if_it_is_asked_for() {
    #[inline(never)]
    fn deep_in_the_model() {
        panic!("no luck");
    }
    fn forward() {
        deep_in_the_model();
    }
    for (setting, is_shown) in [("1", true), ("0", false)] {
        let rt = Rig::start(
            builder(1, 0).env("RUST_BACKTRACE", setting).env("RUST_LIB_BACKTRACE", setting),
        );
        let error = failure(
            rt.host(0).unwrap().submit(&rt.kernel(forward).unwrap(), ()).unwrap().wait(),
            Code::KernelFailed,
        );
        assert_eq!(format!("{error:?}").contains("deep_in_the_model"), is_shown, "{error:?}");
        assert_eq!(format!("{error:?}"), format!("{error:#}"));
        assert_eq!(error.to_string().lines().count(), 1);
    }
}

#[test]
#[cfg(target_env = "gnu")]
fn a_crash_gives_its_frames_and_only_to_the_task_that_ran() {
    fn segfault() {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        // SAFETY: nothing is mapped there, so the process ends before anything can follow.
        unsafe { std::ptr::dangling_mut::<u64>().write_volatile(1) };
    }
    let rt = Rig::new(1, 0);
    let (host, kernel) = (rt.host(0).unwrap(), rt.kernel(segfault).unwrap());
    let gate = rt.signal().unwrap();
    host.wait_value(&gate, 1).unwrap();
    let [first, queued] = [(); 2].map(|()| host.submit(&kernel, ()).unwrap());
    gate.set(1).unwrap();
    let error = failure(first.wait(), Code::WorkerDied);
    let stack = error.facts().stack.as_deref().unwrap();
    assert!(stack.starts_with("Stack of host worker 0:\n"), "{stack}");
    assert!(stack.matches("(+0x").count() > 3, "{stack}");
    assert_eq!(failure(queued.wait(), Code::WorkerDied).facts().stack, None);
}
