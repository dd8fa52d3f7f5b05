//! Setting up the supervisor, which starts with only one inherited socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use chipfork_protocol::{Error, Header, Plane, PlaneFiles, Result, codec};
use chipfork_shm::heap::Heap;
use chipfork_shm::{Carver, Mapping, Notifier, Protection, Socket, named};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::pipe::{PipeFlags, pipe_with};

use super::control::{Boot, BootReply, Inheritance, Outbox, Setup};
use super::descriptor_store::DescriptorStore;
use super::leaked_fds::LeakedFd;
use super::output::Output;
use super::signals::{ignore_notices, keep_handlers};
use super::spawn::WorkerTemplate;
use super::standby::Standby;
use super::watch::Supervisor;
use super::worker_table::WorkerTable;
use super::{process, terminal};

static HEAP: OnceLock<Arc<Heap>> = OnceLock::new();

/// In the supervisor and its forks: the runtime's heap, if it has one.
pub(crate) fn inherited_heap() -> Option<Arc<Heap>> {
    HEAP.get().cloned()
}

/// Runs the supervisor, and in each of its forks a worker. Returns the status to exit with.
pub(super) fn supervise(socket: Socket, inheritance: Inheritance) -> i32 {
    let send_reply = |reply: &BootReply, fds: &[BorrowedFd<'_>]| {
        socket.send(&codec::encode(reply).unwrap_or_default(), fds)
    };
    let supervisor = match prepare(&socket, inheritance) {
        Ok(Some((supervisor, ends))) => {
            // If the application is gone, the loop finds that out and cleans up.
            let _ = send_reply(&BootReply::Connected, &ends.each_ref().map(AsFd::as_fd));
            supervisor
        }
        failed => {
            let _ =
                send_reply(&failed.err().map_or(BootReply::AddressTaken, BootReply::Failed), &[]);
            return 1;
        }
    };
    drop(socket);
    supervisor.run()
}

fn failed<E: Into<io::Error>>(action: &str) -> impl FnOnce(E) -> Error {
    move |cause| Error::system(action, cause)
}

/// Returns the supervisor and the application's ends of the connection, or `None` if the arena's
/// address is taken.
fn prepare(
    socket: &Socket,
    inheritance: Inheritance,
) -> Result<Option<(Supervisor, [OwnedFd; 3])>> {
    process::set_name("chipfork-super");
    // First, since a fork of the application may have few descriptors free.
    let store = DescriptorStore::new();
    process::detach_stdin().map_err(failed("open /dev/null"))?;
    if inheritance.is_program {
        keep_handlers();
    }
    let signals = take_signals().map_err(failed("watch for signals"))?;
    terminal::detach();
    let frame = socket.receive().map_err(failed("hear from the application"))?;
    let mut frame = frame.ok_or_else(|| Error::malformed("start: the application said nothing"))?;
    let boot: Boot = codec::decode(&frame.bytes)?;
    let heap = frame.fds.pop_if(|_| boot.has_heap);
    let [setup, commands, progress, arena, notifier] =
        frame.fds.try_into().map_err(|_| Error::out_of_descriptors("start the supervisor"))?;

    let arena = match Mapping::of_file_at(arena, boot.arena_len, boot.arena_address) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
        mapped => Carver::new(mapped.map_err(failed("map the arena"))?).take(boot.arena_len / 8),
    };
    let notifier = Notifier::from(notifier);
    if let Some(file) = heap {
        let heap = Heap::attach(file).map_err(failed("map the heap"))?;
        heap.set_notifier(&notifier).map_err(failed("copy an eventfd"))?;
        let _ = HEAP.set(heap);
    }
    let plane = Plane::attach(&PlaneFiles { commands, progress }, Protection::ReadWrite);
    let plane = plane.map_err(failed("map the control plane"))?;
    let setup = read_all(setup).map_err(failed("read the setup"))?;
    let (setup, leaked_fds): (Setup, Vec<LeakedFd>) = codec::decode(&setup)?;
    leaked_fds.into_iter().for_each(LeakedFd::close);
    #[cfg(target_env = "gnu")]
    super::malloc::limit_arenas();

    let (their_liveness_pipe, liveness_pipe) =
        pipe_with(PipeFlags::CLOEXEC).map_err(failed("make a pipe"))?;
    // Before the sockets, which the relay must not inherit.
    let output = Output::open(&setup.output, &plane.layout)?;

    // Made here, so that no fork of the application can hold a copy of our ends.
    let (notices, their_notices) = Socket::pair().map_err(failed("make a socket"))?;
    let (requests, their_requests) = Socket::pair().map_err(failed("make a socket"))?;

    named::sweep();
    // Without a usable /dev/shm there are no named objects to protect, and all else works.
    let lease = named::Lease::take(plane.get(Header::Family)).ok();
    let standbys = if plane.get(Header::Standbys) == 0 { 0 } else { plane.layout.workers() };
    let supervisor = Supervisor {
        workers: WorkerTable::new(plane.layout),
        standbys: std::iter::repeat_with(Standby::default).take(standbys).collect(),
        template: WorkerTemplate {
            setup,
            inheritance,
            plane,
            arena,
            notifier,
            output,
            liveness_pipe,
        },
        store,
        outbox: Outbox::default(),
        dropped_logs: 0,
        ending: None,
        signals,
        notices,
        requests,
        _lease: lease,
    };
    Ok(Some((supervisor, [their_notices.into(), their_requests.into(), their_liveness_pipe])))
}

fn read_all(file: OwnedFd) -> io::Result<Vec<u8>> {
    let file = std::fs::File::from(file);
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

fn take_signals() -> io::Result<SignalFd> {
    let watched = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGCONT]);
    process::reset_signal_actions();
    ignore_notices();
    watched.thread_set_mask()?;
    // The parent-death signal comes when the *thread* that started us ends, so it only prompts a check
    // of our parent. We use SIGCONT because it also wakes a stopped process.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::CONT))?;
    // Processes that kernels start become our children when their worker dies, so that we can reap
    // them. Older versions of gVisor do not know this option, and leave those processes to init.
    match rustix::process::set_child_subreaper(Some(rustix::process::getpid())) {
        Err(rustix::io::Errno::INVAL) => {}
        outcome => outcome?,
    }
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    Ok(signals)
}
