//! The one error type, and its vocabulary.

use std::sync::Arc;
use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::{Backing, BufferId, WorkerId};

const MAX_QUOTED_BYTES: usize = 1024;
/// An error that has this much of stacks gets no more of other workers.
const MAX_JOINED_STACK_BYTES: usize = 1 << 20;

/// A result whose error is chipfork's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// What kind of thing went wrong. The names are stable.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Code {
            $($(#[$doc])* $variant,)*
        }

        impl Code {
            /// The name that starts every message, such as `"WORKER_DIED"`.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

codes! {
    /// The buffer cannot be reached from where it was used.
    UnsupportedEndpointRelation = "UNSUPPORTED_ENDPOINT_RELATION",
    /// A write to something that may only be read.
    AccessDenied = "ACCESS_DENIED",
    /// A range that leaves its buffer.
    OutOfBounds = "OUT_OF_BOUNDS",
    /// A range that does not fall on whole, aligned elements.
    Misaligned = "MISALIGNED",
    /// Elements or state of another type than was asked for.
    TypeMismatch = "TYPE_MISMATCH",
    /// A written range overlaps another argument.
    AliasedWrite = "ALIASED_WRITE",
    /// The buffer has been freed, or the state belonged to a worker that died.
    StaleHandle = "STALE_HANDLE",
    /// The handle belongs to another runtime.
    ForeignRuntime = "FOREIGN_RUNTIME",
    /// The buffer's memory died with its worker.
    BackingLost = "BACKING_LOST",
    /// A view or binding of the buffer is in the way.
    BufferBusy = "BUFFER_BUSY",
    /// A pool has too little memory left.
    OutOfMemory = "OUT_OF_MEMORY",
    /// A limit of chipfork or of the system was reached.
    LimitExceeded = "LIMIT_EXCEEDED",
    /// This cannot be done here; the message says what can.
    NotSupported = "NOT_SUPPORTED",
    /// A value makes no sense.
    InvalidArgument = "INVALID_ARGUMENT",
    /// A kernel is wrong as a program.
    InvalidProgram = "INVALID_PROGRAM",
    /// A kernel could not be compiled or loaded.
    KernelCompileFailed = "KERNEL_COMPILE_FAILED",
    /// A task could not be handed to its device, or its answer was unreadable.
    DispatchFailed = "DISPATCH_FAILED",
    /// A kernel returned an error or panicked.
    KernelFailed = "KERNEL_FAILED",
    /// The worker, or the supervisor, died.
    WorkerDied = "WORKER_DIED",
    /// A task's deadline or a wait's timeout passed.
    DeadlineExceeded = "DEADLINE_EXCEEDED",
    /// The task was cancelled before it started, or stopped.
    Cancelled = "CANCELLED",
    /// A task that this depends on failed: see [`Error::cause`].
    UpstreamFailed = "UPSTREAM_FAILED",
    /// The runtime or a worker could not start.
    StartFailed = "START_FAILED",
    /// A lock's holder panicked.
    Poisoned = "POISONED",
    /// The runtime is closed, or belongs to another process.
    Closed = "CLOSED",
    /// A file or system call failed.
    Io = "IO",
}

impl fmt::Display for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

/// The facts in an error's message, for programs. Each is set where it applies.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Facts {
    /// The worker that failed, refused or died.
    pub worker: Option<WorkerId>,
    /// The kernel's name, or the operation's, such as `copy`.
    pub task: Option<String>,
    /// For a task that was ended from outside: whether it had started.
    pub started: Option<bool>,
    /// The position among the task's buffer arguments, from 0.
    pub argument: Option<usize>,
    /// The buffer concerned.
    pub buffer: Option<BufferId>,
    /// Its backing.
    pub backing: Option<Backing>,
    /// The chip that owns it.
    pub owner: Option<usize>,
    /// The amount asked for.
    pub requested: Option<u64>,
    /// The amount that there is.
    pub available: Option<u64>,
    /// The pool, limit, feature or lock concerned.
    pub subject: Option<String>,
    /// What to do about it.
    pub fix: Option<String>,
    /// A compiler's log, a driver's message or a panic's traceback.
    pub log: Option<String>,
    /// A driver's own code.
    pub driver_code: Option<i64>,
    /// The signal that killed the worker.
    pub signal: Option<i32>,
    /// The status that the worker exited with.
    pub status: Option<i32>,
    /// What a starting worker was doing.
    pub phase: Option<String>,
    /// The file concerned.
    pub path: Option<String>,
    /// The system's error number.
    pub errno: Option<i32>,
    /// The label that the application gave the task.
    pub label: Option<String>,
    /// Where the worker was when it crashed, missed a deadline or was killed; for a group task, each
    /// rank that this ended. For a panic, its backtrace, if `RUST_BACKTRACE` asks for one.
    pub stack: Option<String>,
}

/// Anything that goes wrong in chipfork: a [`Code`], a message and its [`Facts`].
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone, Serialize, Deserialize)]
struct Details {
    code: Code,
    message: String,
    facts: Facts,
    /// Only the application knows causes; and no decoder has to bound their nesting.
    #[serde(skip)]
    cause: Option<Error>,
}

impl Error {
    /// An error without facts. A kernel that returns one fails with its code.
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            code,
            message: message.into(),
            facts: Facts::default(),
            cause: None,
        }))
    }

    /// `INVALID_ARGUMENT`.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// `NOT_SUPPORTED`, with `feature` as its subject.
    pub fn unsupported(feature: &str, message: impl Into<String>) -> Self {
        Self::new(Code::NotSupported, message).with(|facts| facts.subject = Some(feature.into()))
    }

    /// `OUT_OF_MEMORY`, with both numbers in bytes.
    pub fn out_of_memory(pool: &str, requested: u64, available: u64, fix: &str) -> Self {
        let message = format!(
            "cannot allocate {requested} bytes from {pool}: {available} are available; {fix}"
        );
        Self::new(Code::OutOfMemory, message).amounts(pool, requested, available)
    }

    /// A failed system call, under the code that names its cause.
    pub fn system(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let error = match Errno::from_io_error(&cause) {
            Some(Errno::MFILE | Errno::NFILE) => Self::out_of_descriptors(action),
            Some(Errno::NOMEM) => Self::new(
                Code::OutOfMemory,
                format!("cannot {action}: {cause}; see `ulimit -v` and `vm.max_map_count`"),
            ),
            // From starting a thread or a process. A thread's stack counts as address space.
            Some(Errno::AGAIN) => Self::new(
                Code::Io,
                format!(
                    "cannot {action}: {cause}; see `ulimit -v`, `ulimit -u` and the cgroup's pids.max"
                ),
            ),
            None if cause.kind() == io::ErrorKind::FileTooLarge => {
                Self::new(Code::LimitExceeded, format!("cannot {action}: {cause}"))
                    .with(|facts| facts.subject = Some("file size".into()))
            }
            _ => Self::new(Code::Io, format!("cannot {action}: {cause}")),
        };
        error.with(|facts| facts.errno = cause.raw_os_error())
    }

    /// Puts `context` before the message.
    #[must_use]
    pub fn within(mut self, context: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{context}: {}", details.message);
        self
    }

    /// Sets some facts.
    #[must_use]
    pub fn with(mut self, set: impl FnOnce(&mut Facts)) -> Self {
        set(&mut Arc::make_mut(&mut self.0).facts);
        self
    }

    /// What kind of thing went wrong.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// The message, without the code that `Display` puts before it.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The facts in the message.
    pub fn facts(&self) -> &Facts {
        &self.0.facts
    }

    /// The failure that it all began with: for [`Code::UpstreamFailed`], and for the
    /// [`Code::WorkerDied`] of a worker that was killed because its group restarts.
    pub fn cause(&self) -> Option<&Error> {
        self.0.cause.as_ref()
    }
}

/// Constructors for chipfork's own crates.
#[doc(hidden)]
impl Error {
    /// `what` happened because of `failure`, or of the failure behind that.
    pub fn upstream(what: impl fmt::Display, failure: &Error) -> Self {
        let first = failure.cause().unwrap_or(failure);
        // Every dependant gets this text, and a failed assertion can print megabytes.
        let quoted = &first.message()[..first.message().floor_char_boundary(MAX_QUOTED_BYTES)];
        let cut = if quoted.len() < first.message().len() { "…" } else { "" };
        let message = format!("{what}; the first cause: {}: {quoted}{cut}", first.code());
        let mut error = Self::new(Code::UpstreamFailed, message);
        Arc::make_mut(&mut error.0).cause = Some(first.clone());
        error
    }

    /// The same error, pointing to the `first` failure that it followed from.
    #[must_use]
    pub fn caused_by(mut self, first: &Error) -> Self {
        Arc::make_mut(&mut self.0).cause = Some(first.clone());
        self
    }

    /// An error with the same facts and cause.
    #[must_use]
    pub fn reworded(&self, code: Code, message: String) -> Self {
        let (facts, cause) = (self.0.facts.clone(), self.0.cause.clone());
        Self(Arc::new(Details { code, message, facts, cause }))
    }

    /// Adds the stack of `other`, which failed for the same cause. Returns by how many bytes it grew.
    pub fn add_stack_of(&mut self, other: &Error) -> usize {
        let own = self.facts().stack.as_deref().unwrap_or_default();
        let is_new = |stack: &&String| own.len() < MAX_JOINED_STACK_BYTES && !own.contains(*stack);
        // A rank that only followed a failure may or may not have ended by now.
        let stack = other.facts().stack.as_ref().filter(|_| other.code() != Code::UpstreamFailed);
        let Some(stack) = stack.filter(is_new) else { return 0 };
        let joined = if own.is_empty() { stack.clone() } else { format!("{own}\n\n{stack}") };
        Arc::make_mut(&mut self.0).facts.stack = Some(joined);
        stack.len()
    }

    pub fn malformed(what: impl fmt::Display) -> Self {
        Self::new(Code::DispatchFailed, format!("malformed {what}"))
    }

    pub fn limit(limit: &str, requested: u64, available: u64) -> Self {
        let message = format!("{requested} {limit} were asked for, and the limit is {available}");
        Self::new(Code::LimitExceeded, message).amounts(limit, requested, available)
    }

    pub fn amounts(self, subject: &str, requested: u64, available: u64) -> Self {
        self.with(|facts| {
            facts.subject = Some(subject.into());
            (facts.requested, facts.available) = (Some(requested), Some(available));
        })
    }

    pub fn out_of_descriptors(action: impl fmt::Display) -> Self {
        let message = format!(
            "cannot {action}: no file descriptor is free; free windows or raise `ulimit -n`"
        );
        Self::new(Code::LimitExceeded, message)
            .with(|facts| facts.subject = Some("file descriptors".into()))
    }
}

/// The code and the message. `{:#}` adds the [stack](Facts::stack), if there is one.
impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.0.code, self.0.message)?;
        let stack = self.0.facts.stack.as_ref().filter(|_| formatter.alternate());
        stack.map_or(Ok(()), |stack| write!(formatter, "\n{stack}"))
    }
}

/// As `Display`, with the stack, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{self:#}")
    }
}

impl std::error::Error for Error {}

impl Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Details::deserialize(deserializer).map(|details| Self(Arc::new(details)))
    }
}
