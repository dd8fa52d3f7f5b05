//! The gate before every dispatch. Operations get memory only as a [`Checked`], which only this
//! file can make.

use crate::backend::{Region, Span};
use crate::process::Worker;
use crate::protocol::{BufferEntry, Command};
use crate::rules::{at_argument, check_aliasing, check_arg};
use crate::{Access, Arg, Backing, BufferId, Code, ElementType, Endpoint, Error, Result};

/// An argument that has passed every rule. Its memory stays in place until the task has finished,
/// and until then nobody else writes it, nor reads it if this task may write it.
#[derive(Debug)]
pub(crate) struct Checked {
    span: Span,
    element: ElementType,
    access: Access,
    on_peer: bool,
}

impl Checked {
    pub(crate) fn readable(&self) -> Span {
        self.span
    }

    pub(crate) fn writable(&self) -> Result<Span> {
        if self.access.writes() {
            return Ok(self.span);
        }
        Err(Error::new(Code::AccessDenied, "it is written, but was submitted for reading only"))
    }

    pub(crate) fn element(&self) -> ElementType {
        self.element
    }

    pub(crate) fn access(&self) -> Access {
        self.access
    }

    /// Whether it lies in another chip's memory.
    pub(crate) fn is_on_peer(&self) -> bool {
        self.on_peer
    }
}

/// The last import that a stream used for a slot.
#[derive(Clone, Copy, Default)]
struct Cached {
    generation: u64,
    revision: u64,
    region: Region,
}

/// One stream's validator. Its cache spares it the registry's lock, never a check.
#[derive(Default)]
pub(crate) struct Validator {
    args: Vec<Arg>,
    checked: Vec<Checked>,
    cache: Vec<Cached>,
}

impl Validator {
    #[inline]
    pub(crate) fn validate(
        &mut self,
        worker: &Worker,
        command: &Command<'_>,
    ) -> Result<&[Checked]> {
        if let Some(incarnation) = command.state.filter(|&meant| meant != worker.info.incarnation) {
            return Err(crate::context::stale_state(worker.info.id, incarnation));
        }
        self.args.clear();
        self.checked.clear();
        for (position, arg) in command.args().enumerate() {
            self.check(worker, &arg).map_err(|error| at_argument(error, position))?;
            self.args.push(arg);
        }
        if command.rank.is_some() {
            self.args.extend(command.foreign_args());
        }
        check_aliasing(&self.args, self.checked.len())?;
        Ok(&self.checked)
    }

    #[inline(always)]
    fn check(&mut self, worker: &Worker, arg: &Arg) -> Result<()> {
        let entry = check_arg(&worker.plane, Endpoint::Worker(worker.info.id), arg)?;
        let key = (arg.buffer.generation, entry.revision);
        let region = match self.cache.get(arg.buffer.slot as usize) {
            _ if entry.backing == Backing::ForkShm => Region::of_host(entry.address as usize),
            Some(cached) if (cached.generation, cached.revision) == key => cached.region,
            _ => self.import(worker, arg.buffer, entry)?,
        };
        self.checked.push(Checked {
            span: Span { region, offset: arg.offset, len: arg.len },
            element: arg.element,
            access: arg.access,
            on_peer: entry.owning_chip().is_some_and(|owner| owner != worker.info.rank),
        });
        Ok(())
    }

    #[cold]
    fn import(&mut self, worker: &Worker, buffer: BufferId, entry: BufferEntry) -> Result<Region> {
        let (slot, region) =
            (buffer.slot as usize, worker.registry()?.import(worker, buffer, &entry)?);
        self.cache.resize(self.cache.len().max(slot + 1), Cached::default());
        self.cache[slot] =
            Cached { generation: buffer.generation, revision: entry.revision, region };
        Ok(region)
    }
}
