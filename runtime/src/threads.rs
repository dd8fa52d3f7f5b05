//! The runtime's own threads in the application, and keeping them out of a Fork start's way.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{PoisonError, RwLock, RwLockReadGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use chipfork_worker::{Error, Result};
use nix::sys::signal::{SigSet, SigmaskHow};

/// A thread that has been joined stays in `/proc` for a moment.
const EXIT_WAIT: Duration = Duration::from_millis(200);

static OWN_THREADS: AtomicUsize = AtomicUsize::new(0);
static FORK_GATE: RwLock<()> = RwLock::new(());

struct Counted;

impl Drop for Counted {
    fn drop(&mut self) {
        OWN_THREADS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Starts a thread that takes none of the application's signals.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let mask = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .map_err(|cause| Error::system("block signals", cause))?;
    OWN_THREADS.fetch_add(1, Ordering::Relaxed);
    let counted = Counted;
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
        let _counted = counted;
        work();
    });
    let _ = mask.thread_set_mask();
    thread.map_err(|cause| Error::system("start a thread", cause))
}

/// Our threads hold this whenever they might hold another lock.
pub(crate) fn working() -> RwLockReadGuard<'static, ()> {
    FORK_GATE.read().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `fork` while our threads rest, unless the application has more threads than this one.
pub(crate) fn while_alone<T>(fork: impl FnOnce() -> T) -> Result<T> {
    let _gate = FORK_GATE.write().unwrap_or_else(PoisonError::into_inner);
    let began = Instant::now();
    loop {
        let threads = std::fs::read_dir("/proc/self/task")
            .map_err(|cause| Error::system("count threads in /proc", cause))?;
        let threads = threads.count().saturating_sub(OWN_THREADS.load(Ordering::Relaxed));
        if threads <= 1 {
            return Ok(fork());
        }
        if began.elapsed() > EXIT_WAIT {
            let message = format!(
                "this process has {threads} threads, and a fork would copy whatever locks they hold; \
                 fork before starting threads, or use `Builder::start`"
            );
            return Err(Error::unsupported("Fork start with threads", message));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
