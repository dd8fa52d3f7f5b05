//! A runtime's thread for telling C that tasks are ready.
//!
//! A waker may run on any thread that calls the library, while that holds a handle's lock or a
//! range. So wakers only queue their task here, and this thread, which holds nothing, calls C.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::mem::MaybeUninit;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle};

use chipfork::{Code, Error, Result};
use rustc_hash::FxHashMap;

/// What C code expects of a thread.
const STACK_BYTES: usize = 8 << 20;

/// A task, as the thread sees it.
pub(crate) trait Awaited: Send + Sync {
    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<()>;
    /// Called once it is ready. A failure then counts as seen.
    fn outcome(&self) -> Result<()>;
}

type Callback = Box<dyn FnOnce(&Result<()>) + Send>;

/// What to do once a task is ready.
pub(crate) enum Action {
    Call(Callback),
    /// Add 1 to this eventfd.
    Signal(File),
}

/// The thread starts with the first action, and ends when the runtime is closed and none is left.
pub(crate) struct Callbacks {
    process: u32,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By the task's address, since a task keeps only one waker.
    pending: FxHashMap<usize, (Arc<dyn Awaited>, Vec<Action>)>,
    /// The tasks to poll.
    woken: VecDeque<usize>,
    is_closed: bool,
    is_running: bool,
    thread: Option<JoinHandle<()>>,
}

struct TaskWaker {
    callbacks: Arc<Callbacks>,
    key: usize,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.callbacks.state().woken.push_back(self.key);
        self.callbacks.changed.notify_all();
    }
}

impl Callbacks {
    pub(crate) fn new() -> Arc<Self> {
        let (state, changed) = Default::default();
        Arc::new(Self { process: std::process::id(), state, changed })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_until(&self, holds: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_while(self.state(), |state| !holds(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    /// A fork has no such thread, and its copy of the lock may be held.
    fn is_forked_copy(&self) -> bool {
        self.process != std::process::id()
    }

    pub(crate) fn add(self: &Arc<Self>, task: Arc<dyn Awaited>, action: Action) -> Result<()> {
        if self.is_forked_copy() {
            let why = "the task belongs to the process that this one was forked from";
            return Err(Error::new(Code::Closed, why));
        }
        let mut state = self.state();
        if !state.is_running {
            let this = self.clone();
            state.thread = Some(spawn_without_signals(move || this.run())?);
            state.is_running = true;
        }
        let key = Arc::as_ptr(&task).addr();
        state.pending.entry(key).or_insert_with(|| (task, Vec::new())).1.push(action);
        state.woken.push_back(key);
        drop(state);
        self.changed.notify_all();
        Ok(())
    }

    /// After the close, which has ended every task: waits for their callbacks, unless it is in one.
    pub(crate) fn finish(&self) {
        if self.is_forked_copy() {
            return;
        }
        let mut state = self.state();
        state.is_closed = true;
        self.changed.notify_all();
        if state.thread.as_ref().is_some_and(|it| it.thread().id() == thread::current().id()) {
            return;
        }
        drop(state);
        let thread = self.wait_until(|state| !state.is_running).thread.take();
        let _ = thread.map(JoinHandle::join);
    }

    fn run(self: Arc<Self>) {
        loop {
            let mut state =
                self.wait_until(|it| !it.woken.is_empty() || it.is_closed && it.pending.is_empty());
            let Some(key) = state.woken.pop_front() else {
                state.is_running = false;
                return self.changed.notify_all();
            };
            let task = state.pending.get(&key).map(|(task, _)| task.clone());
            // Polling may run wakers, which take the lock.
            drop(state);
            let waker = Waker::from(Arc::new(TaskWaker { callbacks: self.clone(), key }));
            if task.is_some_and(|it| it.poll_ready(&mut Context::from_waker(&waker)).is_ready()) {
                let (task, actions) = self.state().pending.remove(&key).expect("found above");
                perform(task, actions);
            }
        }
    }
}

fn perform(task: Arc<dyn Awaited>, actions: Vec<Action>) {
    let is_wanted = actions.iter().any(|action| matches!(action, Action::Call(_)));
    let outcome = if is_wanted { task.outcome() } else { Ok(()) };
    // First, so that whoever is told has the task's only handle again.
    drop(task);
    for action in actions {
        match action {
            Action::Call(callback) => callback(&outcome),
            // It fails only if the count is at its limit, and then it is readable already.
            Action::Signal(mut file) => drop(file.write(&1u64.to_ne_bytes())),
        }
    }
}

/// The application's signals must go to its own threads.
fn spawn_without_signals(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = thread::Builder::new().name("chipfork-ready".into()).stack_size(STACK_BYTES);
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read, and these calls fail only for a bad `how`.
    let thread = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let thread = builder.spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        thread
    };
    thread.map_err(|cause| Error::system("start a thread for callbacks", cause))
}
