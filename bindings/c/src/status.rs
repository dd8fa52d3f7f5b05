//! The numbers of chipfork's error codes. They never change.

use chipfork::Code;

/// `CHIPFORK_OK`, or what kind of thing went wrong. Later versions may add numbers.
pub type chipfork_status = i32;

/// Success.
pub const CHIPFORK_OK: chipfork_status = 0;
/// A bug in chipfork.
pub const CHIPFORK_INTERNAL: chipfork_status = -1;
/// The buffer cannot be reached from where it was used.
pub const CHIPFORK_UNSUPPORTED_ENDPOINT_RELATION: chipfork_status = 1;
/// A write to something that may only be read.
pub const CHIPFORK_ACCESS_DENIED: chipfork_status = 2;
/// A range that leaves its buffer.
pub const CHIPFORK_OUT_OF_BOUNDS: chipfork_status = 3;
/// A range that does not fall on whole, aligned elements.
pub const CHIPFORK_MISALIGNED: chipfork_status = 4;
/// Elements or state of another type than was asked for.
pub const CHIPFORK_TYPE_MISMATCH: chipfork_status = 5;
/// A written range overlaps another argument.
pub const CHIPFORK_ALIASED_WRITE: chipfork_status = 6;
/// The buffer has been freed, or the state belonged to a worker that died.
pub const CHIPFORK_STALE_HANDLE: chipfork_status = 7;
/// The handle belongs to another runtime.
pub const CHIPFORK_FOREIGN_RUNTIME: chipfork_status = 8;
/// The buffer's memory died with its worker.
pub const CHIPFORK_BACKING_LOST: chipfork_status = 9;
/// A binding of the buffer is in the way.
pub const CHIPFORK_BUFFER_BUSY: chipfork_status = 10;
/// The arena, /dev/shm or a chip has too little memory left.
pub const CHIPFORK_OUT_OF_MEMORY: chipfork_status = 11;
/// A limit of chipfork or of the system was reached.
pub const CHIPFORK_LIMIT_EXCEEDED: chipfork_status = 12;
/// This cannot be done here; the message says what can.
pub const CHIPFORK_NOT_SUPPORTED: chipfork_status = 13;
/// A value makes no sense.
pub const CHIPFORK_INVALID_ARGUMENT: chipfork_status = 14;
/// A kernel is wrong as a program.
pub const CHIPFORK_INVALID_PROGRAM: chipfork_status = 15;
/// A kernel could not be compiled or loaded.
pub const CHIPFORK_KERNEL_COMPILE_FAILED: chipfork_status = 16;
/// A task could not be handed to its device, or its answer was unreadable.
pub const CHIPFORK_DISPATCH_FAILED: chipfork_status = 17;
/// A kernel reported a failure.
pub const CHIPFORK_KERNEL_FAILED: chipfork_status = 18;
/// The worker, or the supervisor, died.
pub const CHIPFORK_WORKER_DIED: chipfork_status = 19;
/// A task's deadline or a wait's timeout passed.
pub const CHIPFORK_DEADLINE_EXCEEDED: chipfork_status = 20;
/// The task was cancelled or stopped.
pub const CHIPFORK_CANCELLED: chipfork_status = 21;
/// A task that this depends on failed: see `chipfork_error_cause`.
pub const CHIPFORK_UPSTREAM_FAILED: chipfork_status = 22;
/// The runtime or a worker could not start.
pub const CHIPFORK_START_FAILED: chipfork_status = 23;
/// A lock's holder panicked, or the runtime's own thread did.
pub const CHIPFORK_POISONED: chipfork_status = 24;
/// The runtime is closed, or belongs to another process.
pub const CHIPFORK_CLOSED: chipfork_status = 25;
/// A file or system call failed.
pub const CHIPFORK_IO: chipfork_status = 26;

const CODES: &[(chipfork_status, Code)] = &[
    (CHIPFORK_UNSUPPORTED_ENDPOINT_RELATION, Code::UnsupportedEndpointRelation),
    (CHIPFORK_ACCESS_DENIED, Code::AccessDenied),
    (CHIPFORK_OUT_OF_BOUNDS, Code::OutOfBounds),
    (CHIPFORK_MISALIGNED, Code::Misaligned),
    (CHIPFORK_TYPE_MISMATCH, Code::TypeMismatch),
    (CHIPFORK_ALIASED_WRITE, Code::AliasedWrite),
    (CHIPFORK_STALE_HANDLE, Code::StaleHandle),
    (CHIPFORK_FOREIGN_RUNTIME, Code::ForeignRuntime),
    (CHIPFORK_BACKING_LOST, Code::BackingLost),
    (CHIPFORK_BUFFER_BUSY, Code::BufferBusy),
    (CHIPFORK_OUT_OF_MEMORY, Code::OutOfMemory),
    (CHIPFORK_LIMIT_EXCEEDED, Code::LimitExceeded),
    (CHIPFORK_NOT_SUPPORTED, Code::NotSupported),
    (CHIPFORK_INVALID_ARGUMENT, Code::InvalidArgument),
    (CHIPFORK_INVALID_PROGRAM, Code::InvalidProgram),
    (CHIPFORK_KERNEL_COMPILE_FAILED, Code::KernelCompileFailed),
    (CHIPFORK_DISPATCH_FAILED, Code::DispatchFailed),
    (CHIPFORK_KERNEL_FAILED, Code::KernelFailed),
    (CHIPFORK_WORKER_DIED, Code::WorkerDied),
    (CHIPFORK_DEADLINE_EXCEEDED, Code::DeadlineExceeded),
    (CHIPFORK_CANCELLED, Code::Cancelled),
    (CHIPFORK_UPSTREAM_FAILED, Code::UpstreamFailed),
    (CHIPFORK_START_FAILED, Code::StartFailed),
    (CHIPFORK_POISONED, Code::Poisoned),
    (CHIPFORK_CLOSED, Code::Closed),
    (CHIPFORK_IO, Code::Io),
];

pub(crate) fn status_of(code: Code) -> chipfork_status {
    CODES.iter().find(|entry| entry.1 == code).map_or(CHIPFORK_INTERNAL, |entry| entry.0)
}

pub(crate) fn code_of(status: chipfork_status) -> Option<Code> {
    CODES.iter().find(|entry| entry.0 == status).map(|entry| entry.1)
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde::de::value::{Error, U32Deserializer};

    use super::*;

    #[test]
    fn every_code_has_a_number_of_its_own_under_its_name() {
        let header = include_str!("../include/chipfork.h");
        let variant = |index| Code::deserialize(U32Deserializer::<Error>::new(index)).ok();
        let codes: Vec<_> = (0..).map_while(variant).collect();
        assert_eq!(codes.len(), CODES.len());
        for code in codes {
            assert_eq!(code_of(status_of(code)), Some(code));
            assert!(header.contains(&format!("#define CHIPFORK_{code} {}\n", status_of(code))));
        }
    }
}
