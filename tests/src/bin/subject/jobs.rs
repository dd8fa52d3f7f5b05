//! Running as a scheduler's job: its notices, and its limits on memory.

use std::ffi::CString;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use chipfork::{Code, Error, Event, RestartPolicy, Result};
use chipfork_tests::process::status_field;
use chipfork_tests::{PATIENCE, assert_says, builder, failure, process};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};

use crate::mounts::mount_privately;
use crate::support::{Start, compute, exercise, in_worker, replace};

crate::scenario::scenarios![
    the_supervisor_and_standbys_outlive_notices,
    workers_and_replacements_ignore_signals_from_their_fork_on,
    signals_that_cannot_be_ignored_are_refused,
    workers_are_killed_for_memory_before_the_application,
    only_the_default_arena_shrinks_to_fit_the_address_space,
    threads_leave_the_address_space_to_buffers,
    host_buffers_beyond_a_cgroup_v2_limit_warn_once,
    a_cgroup_v1_warns_before_pages_are_reserved,
];

const MIB: usize = 1 << 20;

fn the_supervisor_and_standbys_outlive_notices(start: Start) {
    use Signal as S;
    let runtime = start.try_with(builder(1, 0).standby(true)).unwrap();
    let (host, events) = (runtime.host(0).unwrap(), runtime.events().unwrap());
    let standby = host.wait_standby(PATIENCE).unwrap();
    for signal in [S::TERM, S::CONT, S::HUP, S::INT, S::QUIT, S::USR1, S::USR2, S::XCPU, S::ALARM] {
        process::signal(runtime.supervisor_pid().unwrap(), signal);
        process::signal(standby, signal);
    }
    // The standby must have taken its signals before it is promoted.
    chipfork_tests::eventually("no signal is pending", || {
        u64::from_str_radix(&status_field(standby, "ShdPnd"), 16) == Ok(0)
    });
    // Workers were not asked to ignore anything, and neither does a standby that has become one.
    for is_promoted in [false, true] {
        let pid = host.pid().unwrap();
        assert_eq!(pid == standby, is_promoted);
        process::signal(pid, S::TERM);
        let Ok(Event::Died { error, .. }) = events.next_timeout(PATIENCE) else { panic!() };
        assert_eq!(error.facts().signal, Some(libc::SIGTERM), "{error}");
        assert!(matches!(events.next_timeout(PATIENCE), Ok(Event::Replaced { .. })));
    }
}

/// Sends SIGTERM to the supervisor's children, even those that were forked a moment ago.
fn signal_children(supervisor: u32) {
    let children = format!("/proc/{supervisor}/task/{supervisor}/children");
    for child in std::fs::read_to_string(children).unwrap_or_default().split_whitespace() {
        let _ = kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), Signal::TERM);
    }
}

fn workers_and_replacements_ignore_signals_from_their_fork_on(start: Start) {
    for standby in [false, true] {
        let policy = RestartPolicy::worker().backoff(Duration::ZERO, Duration::ZERO);
        let options = builder(1, 2).restart(policy).standby(standby);
        let runtime = start.try_with(options.ignore_signals([libc::SIGTERM])).unwrap();
        let (supervisor, host) = (runtime.supervisor_pid().unwrap(), runtime.host(0).unwrap());
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let deadline = std::time::Instant::now() + PATIENCE;
                while !is_done.load(SeqCst) && std::time::Instant::now() < deadline {
                    signal_children(supervisor);
                    std::thread::sleep(Duration::from_micros(50));
                }
            });
            for incarnation in 1..=4 {
                replace(&runtime, host);
                process::signal(host.pid().unwrap(), Signal::TERM);
                compute(&runtime).unwrap();
                assert_eq!(host.wait_ready(PATIENCE).unwrap(), incarnation);
            }
            is_done.store(true, SeqCst);
        });
        runtime.close().unwrap();
    }
}

fn signals_that_cannot_be_ignored_are_refused(start: Start) {
    let named = [(libc::SIGKILL, "SIGKILL"), (libc::SIGSEGV, "crash"), (libc::SIGCHLD, "children")];
    for (signal, word) in named.into_iter().chain([0, -1, 32, 65].map(|it| (it, "no signal"))) {
        let started = start.try_with(builder(1, 0).ignore_signals([libc::SIGTERM, signal]));
        assert_says(&failure(started, Code::InvalidArgument), &[word]);
    }
    let unusual = [libc::SIGCONT, libc::SIGTSTP, libc::SIGRTMAX()];
    start.try_with(builder(1, 0).ignore_signals(unusual)).unwrap().close().unwrap();
}

fn oom_score_of(pid: u32) -> i32 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap();
    text.trim().parse().unwrap()
}

fn workers_are_killed_for_memory_before_the_application(start: Start) {
    let own = oom_score_of(std::process::id());
    let runtime = start.runtime();
    replace(&runtime, runtime.chip(0).unwrap());
    for pid in [runtime.host(0).unwrap().pid(), runtime.chip(0).unwrap().pid()] {
        assert_eq!(oom_score_of(pid.unwrap()), (own + 1000).min(1000));
    }
    let others = [std::process::id(), runtime.supervisor_pid().unwrap()];
    assert_eq!(others.map(oom_score_of), [own; 2]);
}

fn only_the_default_arena_shrinks_to_fit_the_address_space(start: Start) {
    setrlimit(Resource::As, Rlimit { current: Some(2 << 30), maximum: Some(2 << 30) }).unwrap();
    let error = failure(start.try_with(builder(1, 2).arena_bytes(4 << 30)), Code::OutOfMemory);
    assert_says(&error, &["arena_bytes", "ulimit -v"]);
    let runtime = start.runtime();
    let _buffer = runtime.fork_shm::<u8>(256 * MIB).unwrap();
    assert_says(&failure(runtime.fork_shm::<u8>(1024 * MIB), Code::OutOfMemory), &["arena_bytes"]);
    assert!(in_worker!(runtime, || Vec::<u8>::new().try_reserve(256 * MIB).is_ok()));
    exercise(&runtime);
}

fn threads_leave_the_address_space_to_buffers(start: Start) {
    setrlimit(Resource::As, Rlimit { current: Some(1 << 30), maximum: Some(1 << 30) }).unwrap();
    // If glibc gave each stream's thread its 64 MiB, not even the threads would fit.
    let runtime = start.try_with(builder(1, 1).streams_per_chip(16)).unwrap();
    let _buffer = runtime.chip(0).unwrap().device_malloc::<u8>(200 * MIB).unwrap();
}

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn note(warning: &str) -> Result<()> {
    WARNINGS.lock().unwrap().push(warning.into());
    Ok(())
}

/// Puts stand-ins in the place of this process's control groups. They lie in a private `/tmp`.
fn pretend(membership: &str, filesystem: &str, files: &[(&str, String)]) {
    mount_privately(c"tmpfs", c"/tmp", 0, c"");
    let mounts = format!("1 0 0:1 / /tmp/groups rw - {filesystem}\n");
    let own = [("cgroup", format!("{membership}\n")), ("mountinfo", mounts)];
    for (name, contents) in own.iter().chain(files) {
        let path = Path::new("/tmp").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }
    for (name, _) in own {
        let [source, target] =
            ["/tmp", "/proc/self"].map(|place| CString::new(format!("{place}/{name}")).unwrap());
        mount_privately(&source, &target, libc::MS_BIND, c"");
    }
}

fn host_buffers_beyond_a_cgroup_v2_limit_warn_once(start: Start) {
    let files = [
        ("groups/job/memory.max", format!("{}\n", 64 * MIB)),
        ("groups/job/memory.stat", format!("anon {}\nfile {}\n", 16 * MIB, 40 * MIB)),
        ("groups/job/step/memory.max", "max\n".into()),
    ];
    pretend("0::/job/step", "cgroup2 cgroup2 rw", &files);
    let runtime = start.try_with(builder(1, 0).on_warning(note)).unwrap();
    // Neither freed buffers count, nor refused ones.
    for _ in 0..4 {
        runtime.fork_shm::<u8>(40 * MIB).unwrap();
    }
    failure(runtime.fork_shm::<u8>(1 << 50), Code::OutOfMemory);
    let _kept = (runtime.fork_shm::<u8>(46 * MIB).unwrap(), runtime.posix_shm::<u8>(MIB).unwrap());
    assert!(WARNINGS.lock().unwrap().is_empty());

    let _more = [2, 100].map(|size| runtime.fork_shm::<u8>(size * MIB).unwrap());
    let warnings = WARNINGS.lock().unwrap();
    assert_eq!(warnings.len(), 1);
    for words in ["take 49 MiB", "limit is 64 MiB", "use 16 MiB"] {
        assert!(warnings[0].contains(words), "{}", warnings[0]);
    }
}

fn a_cgroup_v1_warns_before_pages_are_reserved(start: Start) {
    let files = [
        ("groups/memory.limit_in_bytes", "9223372036854771712\n".into()),
        ("groups/job/memory.limit_in_bytes", format!("{}\n", 16 * MIB)),
    ];
    pretend("4:memory:/job", "cgroup cgroup rw,memory", &files);
    crate::mounts::mount_dev_shm(c"tmpfs", 0, c"size=32m");
    let refuse = |warning: &str| {
        assert_eq!(chipfork_shm::named::available_bytes().unwrap(), 32 << 20);
        Err(Error::new(Code::Cancelled, warning))
    };
    let runtime = start.try_with(builder(1, 2).on_warning(refuse)).unwrap();
    failure(runtime.posix_shm::<u8>(64 * MIB), Code::OutOfMemory);
    assert_says(&failure(runtime.posix_shm::<u8>(17 * MIB), Code::Cancelled), &["limit is 16 MiB"]);
    exercise(&runtime);
}
