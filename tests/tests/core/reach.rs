//! Who may reach what: every backing, from every endpoint, with every access.
#![allow(unsafe_code)]

use chipfork::{Access, Backing, Buffer, Code, Error, Grant, Worker, WorkerId};
use chipfork_tests::{Rig, assert_says, failure};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::referee::{Referee, in_child_and_submitter};
use crate::support::{BACKINGS, allocate, allocate_on};

const OWNER: usize = 1;
const GRANTS: [(usize, Grant); 2] = [(0, Grant::Read), (2, Grant::ReadWrite)];
/// A host worker with the owner's index, the owner, its two peers, and a chip with no grant.
const ENDPOINTS: [WorkerId; 5] = {
    use WorkerId::{Chip, Host};
    [Host(OWNER), Chip(OWNER), Chip(0), Chip(2), Chip(3)]
};

#[derive(Clone, Copy)]
enum Reach {
    Full,
    ReadOnly,
    /// With the words that say why.
    Never(&'static str),
}

const REASONS: [&str; 3] = ["is a host endpoint", "is a different chip", "has no grant"];
const TABLE: [(Backing, [Reach; 5]); 4] = {
    use Reach::{Full, Never, ReadOnly};
    let (host, stranger, ungranted) = (Never(REASONS[0]), Never(REASONS[1]), Never(REASONS[2]));
    [
        (Backing::ForkShm, [Full; 5]),
        (Backing::PosixShm, [Full; 5]),
        (Backing::DeviceMalloc, [host, Full, stranger, stranger, stranger]),
        (Backing::VmmWindow, [host, Full, ReadOnly, Full, ungranted]),
    ]
};

/// One cell of the table, with a buffer that holds two ones.
struct Case<'a> {
    rt: &'a Referee,
    worker: &'a Worker,
    buffer: Buffer<u8>,
    reach: Reach,
    access: Access,
}

fn for_each_case(accesses: &[Access], test: impl Fn(&Case<'_>) -> chipfork::Result<()>) {
    in_child_and_submitter(|rt| {
        for (backing, row) in TABLE {
            for (endpoint, reach) in ENDPOINTS.into_iter().zip(row) {
                let index = endpoint.index();
                let worker = if endpoint.is_chip() { rt.chip(index)? } else { rt.host(index)? };
                for &access in accesses {
                    println!("{backing} from {endpoint} with {access:?}");
                    let buffer = allocate_on(rt, OWNER, &GRANTS, backing, 2)?;
                    buffer.upload(&[1, 1])?;
                    test(&Case { rt, worker, buffer, reach, access })?;
                }
            }
        }
        Ok(())
    });
}

impl Case<'_> {
    /// Checks the table's verdict on a task that writes nines if it writes, and returns its value.
    fn judge<R: std::fmt::Debug>(
        &self,
        submit: impl FnOnce() -> chipfork::Result<chipfork::Task<R>>,
    ) -> chipfork::Result<Option<R>> {
        let (code, words) = match self.reach {
            Reach::Never(why) => (Code::UnsupportedEndpointRelation, why),
            Reach::ReadOnly if self.access.writes() => (Code::AccessDenied, "may only read"),
            _ => {
                let value = submit()?.wait()?;
                assert_eq!(self.buffer.to_vec()?, [if self.access.writes() { 9 } else { 1 }; 2]);
                return Ok(Some(value));
            }
        };
        self.check_refusal(&self.rt.refusal(code, submit), words);
        self.buffer.mark_valid()?;
        assert_eq!(self.buffer.to_vec()?, [1, 1]);
        Ok(None)
    }

    fn check_refusal(&self, error: &Error, words: &str) {
        let (facts, endpoint, backing) = (error.facts(), self.worker.id(), self.buffer.backing());
        let named = [self.buffer.id().to_string(), backing.to_string(), endpoint.to_string()];
        assert_says(error, &[words, "of chip 1", &named[0], &named[1], &named[2]]);
        for other in REASONS.into_iter().filter(|reason| *reason != words) {
            assert!(!error.message().contains(other), "{error}");
        }
        assert_eq!(
            (facts.buffer, facts.backing, facts.owner, facts.worker),
            (Some(self.buffer.id()), Some(backing), Some(OWNER), Some(endpoint))
        );
    }
}

#[test]
fn kernels_run_exactly_where_the_table_says() {
    for_each_case(&[Access::Read, Access::Write, Access::ReadWrite], |case| {
        let Case { rt, worker, buffer, access, .. } = case;
        let (args, parameters) = ([buffer.arg(*access)], rt.parameters(Some(*access)));
        let entries = rt.gate.arrivals();
        if let Some(seen) = case.judge(|| worker.submit_dynamic(&rt.probe, &args, &parameters))? {
            assert_eq!(seen, if access.reads() { vec![1, 1] } else { vec![] });
            assert_eq!(rt.gate.arrivals(), entries + 1);
        }
        Ok(())
    });
}

#[test]
fn copies_follow_the_same_table() {
    for_each_case(&[Access::Read, Access::Write], |case| {
        let Case { rt, worker, buffer, .. } = case;
        let other = rt.fork_shm_from(&[9, 9])?;
        let (from, to) = if case.access.writes() { (&other, buffer) } else { (buffer, &other) };
        let copied = case.judge(|| worker.copy(from, to))?.is_some();
        other.mark_valid()?;
        assert_eq!(other.to_vec()?, [if copied && case.access.reads() { 1 } else { 9 }; 2]);
        Ok(())
    });
}

#[test]
fn fills_follow_the_same_table() {
    for_each_case(&[Access::Write], |case| {
        case.judge(|| case.worker.fill(&case.buffer, 9)).map(drop)
    });
}

#[test]
fn an_empty_range_is_no_way_around_the_table() {
    in_child_and_submitter(|rt| {
        for backing in [Backing::DeviceMalloc, Backing::VmmWindow] {
            let empty = allocate_on::<u8>(rt, OWNER, &[], backing, 0)?;
            rt.admits(rt.chip(OWNER)?, &[empty.arg(Access::ReadWrite)]);
            rt.refuses(rt.chip(0)?, &[empty.arg(Access::Read)], Code::UnsupportedEndpointRelation);
        }
        Ok(())
    });
}

#[test]
fn a_mapping_that_is_cached_spares_no_check() {
    in_child_and_submitter(|rt| {
        let window = rt.chip(OWNER)?.vmm_window::<u8>(2, &[(0, Grant::ReadWrite)])?;
        let (peer, read, write) =
            (rt.chip(0)?, window.arg(Access::Read), window.arg(Access::Write));
        rt.admits(peer, &[write]);
        window.set_grant(0, Some(Grant::Read))?;
        rt.admits(peer, &[read]);
        rt.refuses(peer, &[write], Code::AccessDenied);
        window.mark_valid()?;
        window.set_grant(0, None)?;
        rt.refuses(peer, &[read], Code::UnsupportedEndpointRelation);
        window.set_grant(0, Some(Grant::ReadWrite))?;
        rt.admits(peer, &[write]);
        Ok(())
    });
}

#[test]
fn the_application_is_a_host_endpoint() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    for backing in BACKINGS {
        let buffer = allocate::<u8>(&rt, backing, 2)?;
        for view in [buffer.read().map(drop), buffer.write().map(drop)] {
            if backing.is_host() {
                view?;
            } else {
                let refusal = failure(view, Code::UnsupportedEndpointRelation);
                assert_says(&refusal, &["the application", REASONS[0], "download"]);
            }
        }
    }
    Ok(())
}

fn write_anyway(values: &[u32]) {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    // SAFETY: none. This is the mistake under test, and it ends the worker's process.
    unsafe { (std::hint::black_box(values.as_ptr() as usize) as *mut u32).write_volatile(9) };
}

#[test]
fn a_kernel_that_writes_a_read_only_window_faults_and_the_data_is_intact() -> chipfork::Result<()> {
    let rt = Rig::new(0, 2);
    let window = rt.chip(0)?.vmm_window::<u32>(2, &[(1, Grant::Read)])?;
    window.upload(&[1, 2])?;
    let task = rt.chip(1)?.submit(&rt.kernel(write_anyway)?, (&window,))?;
    assert_eq!(failure(task.wait(), Code::WorkerDied).facts().signal, Some(libc::SIGSEGV));
    assert_eq!(window.to_vec()?, [1, 2]);
    Ok(())
}
