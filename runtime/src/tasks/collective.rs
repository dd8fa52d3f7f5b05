//! Collectives: group tasks in which each rank writes only its own buffers. It reads its peers'
//! directly if it may, and else through the communicator.

use chipfork_protocol::rules::readers;
use chipfork_protocol::{Collective, Op, can_reduce};

use crate::engine::{Attachment, Job, Sources};
use crate::{Access, Arg, Buffer, ElementType, Error, Group, GroupTask, Pod, ReduceOp, Result};

/// How data gets from rank to rank.
enum Route<'a> {
    /// Every rank reads every source itself.
    Direct(Sources<'a>),
    /// Through the communicator, with a broadcast's root.
    Staged { root: u8 },
}

impl Route<'_> {
    const STAGED: Self = Self::Staged { root: 0 };
}

/// Each slice holds one buffer per rank. A rank need only be able to use its own. It is fastest if
/// every rank can read every source, as with [`Group::vmm_windows`] or host backings.
///
/// Reductions take floats and integers, as [`ReduceOp`] says. They combine in rank order, so every
/// rank and every run gets the same bits.
impl Group {
    /// Replaces every rank's buffer with the reduction of them all.
    ///
    /// # Errors
    /// `NOT_SUPPORTED` for a type that cannot be reduced. Else as [`Self::broadcast`].
    pub fn all_reduce<T: Pod>(
        &self,
        buffers: &[impl AsRef<Buffer<T>>],
        op: ReduceOp,
    ) -> Result<GroupTask<()>> {
        self.all_reduce_as(buffers, ElementType::of::<T>()?, op)
    }

    /// As [`Self::all_reduce`], on buffers of bytes that are seen as `element`, such as
    /// [`ElementType::BOOL`] or [`ElementType::COMPLEX64`].
    ///
    /// # Errors
    /// As [`Self::all_reduce`].
    pub fn all_reduce_as<T: Pod>(
        &self,
        buffers: &[impl AsRef<Buffer<T>>],
        element: ElementType,
        op: ReduceOp,
    ) -> Result<GroupTask<()>> {
        can_reduce(element, op)?;
        self.common_len("buffers", buffers)?;
        // All ranks must name the same ranges, which workers cannot check, so both come from one list.
        let args = &args_of(buffers, Access::Read, Some(element));
        let mut own = args.clone();
        own.iter_mut().for_each(|arg| arg.access = Access::ReadWrite);
        let route = match self.can_all_read(args) {
            true => Route::Direct(Sources { args, is_in_place: true }),
            false => Route::STAGED,
        };
        self.run(Collective::AllReduce(op), route, own.chunks(1))
    }

    /// Gives rank `r` the reduction of every source's `r`th part. A source is as long as all
    /// destinations together.
    ///
    /// # Errors
    /// `NOT_SUPPORTED` for a type that cannot be reduced. Else as [`Self::broadcast`].
    pub fn reduce_scatter<T: Pod>(
        &self,
        sources: &[impl AsRef<Buffer<T>>],
        destinations: &[impl AsRef<Buffer<T>>],
        op: ReduceOp,
    ) -> Result<GroupTask<()>> {
        self.reduce_scatter_as(sources, destinations, ElementType::of::<T>()?, op)
    }

    /// As [`Self::reduce_scatter`], on buffers of bytes that are seen as `element`.
    ///
    /// # Errors
    /// As [`Self::reduce_scatter`].
    pub fn reduce_scatter_as<T: Pod>(
        &self,
        sources: &[impl AsRef<Buffer<T>>],
        destinations: &[impl AsRef<Buffer<T>>],
        element: ElementType,
        op: ReduceOp,
    ) -> Result<GroupTask<()>> {
        can_reduce(element, op)?;
        let whole = self.common_len("destinations", destinations)?.saturating_mul(self.chips.len());
        check_len("source", self.common_len("sources", sources)?, whole)?;
        self.exchange(Collective::ReduceScatter(op), Some(element), sources, destinations)
    }

    /// Gives every rank all sources, in rank order.
    ///
    /// # Errors
    /// As [`Self::broadcast`].
    pub fn all_gather<T: Pod>(
        &self,
        sources: &[impl AsRef<Buffer<T>>],
        destinations: &[impl AsRef<Buffer<T>>],
    ) -> Result<GroupTask<()>> {
        let whole = self.common_len("sources", sources)?.saturating_mul(self.chips.len());
        check_len("destination", self.common_len("destinations", destinations)?, whole)?;
        self.exchange(Collective::AllGather, None, sources, destinations)
    }

    /// Copies rank `root`'s buffer to all the others.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if the number of buffers, a length or the root does not fit. Else those
    /// of [any submit](crate::Stream#errors).
    pub fn broadcast<T: Pod>(
        &self,
        buffers: &[impl AsRef<Buffer<T>>],
        root: usize,
    ) -> Result<GroupTask<()>> {
        self.common_len("buffers", buffers)?;
        let mut own =
            args_of(buffers, Access::Write, bytes_if_mixed(buffers.iter().map(AsRef::as_ref)));
        let source = own.get_mut(root).ok_or_else(|| {
            Error::invalid(format!("there is no rank {root} in a group of {}", buffers.len()))
        })?;
        source.access = Access::Read;
        let args = &own[root..=root];
        if !self.can_all_read(args) {
            return self.run(
                Collective::Broadcast,
                Route::Staged { root: root as u8 },
                own.chunks(1),
            );
        }
        let destinations = (0..own.len()).map(|rank| &own[rank..rank + usize::from(rank != root)]);
        self.run(
            Collective::Broadcast,
            Route::Direct(Sources { args, is_in_place: false }),
            destinations,
        )
    }

    /// Gives rank `r` every source's `r`th part, in rank order. All buffers have one length, which
    /// the number of ranks divides.
    ///
    /// # Errors
    /// As [`Self::broadcast`].
    pub fn all_to_all<T: Pod>(
        &self,
        sources: &[impl AsRef<Buffer<T>>],
        destinations: &[impl AsRef<Buffer<T>>],
    ) -> Result<GroupTask<()>> {
        let (len, ranks) = (self.common_len("sources", sources)?, self.chips.len());
        if !len.is_multiple_of(ranks) {
            return Err(Error::invalid(format!(
                "{len} elements cannot be cut into {ranks} equal parts"
            )));
        }
        check_len("destination", self.common_len("destinations", destinations)?, len)?;
        self.exchange(Collective::AllToAll, None, sources, destinations)
    }

    fn common_len<T: Pod>(&self, what: &str, buffers: &[impl AsRef<Buffer<T>>]) -> Result<usize> {
        self.check_ranks(what, buffers.len())?;
        let first = buffers[0].as_ref().len();
        match buffers
            .iter()
            .map(|buffer| buffer.as_ref().len())
            .enumerate()
            .find(|(_, len)| *len != first)
        {
            Some((rank, len)) => Err(Error::invalid(format!(
                "the {what} differ in length: rank 0 has {first} elements, and rank {rank} has {len}"
            ))),
            None => Ok(first),
        }
    }

    fn exchange<T: Pod>(
        &self,
        collective: Collective,
        seen_as: Option<ElementType>,
        sources: &[impl AsRef<Buffer<T>>],
        destinations: &[impl AsRef<Buffer<T>>],
    ) -> Result<GroupTask<()>> {
        let seen_as = seen_as.or_else(|| {
            bytes_if_mixed(
                sources.iter().map(AsRef::as_ref).chain(destinations.iter().map(AsRef::as_ref)),
            )
        });
        let args = &args_of(sources, Access::Read, seen_as);
        let destinations = args_of(destinations, Access::Write, seen_as);
        if !self.can_all_read(args) {
            let own: Vec<_> = args.iter().zip(destinations).map(|(from, to)| [*from, to]).collect();
            return self.run(collective, Route::STAGED, own.as_flattened().chunks(2));
        }
        let route = Route::Direct(Sources { args, is_in_place: false });
        self.run(collective, route, destinations.chunks(1))
    }

    /// A buffer that is not in the table is left for the submit to refuse.
    fn can_all_read(&self, args: &[Arg]) -> bool {
        // The table is not mapped in a forked copy, whose submit is refused.
        if self.chips[0].core.check_process().is_err() {
            return true;
        }
        let chips = self.chips.iter().fold(0, |chips, chip| chips | 1 << chip.index());
        let table = &self.chips[0].core.plane.buffers;
        args.iter().all(|arg| table.get(arg.buffer).is_none_or(|it| readers(&it) & chips == chips))
    }

    /// `args` has each rank's arguments, but for a direct route's sources.
    fn run<'a>(
        &self,
        collective: Collective,
        route: Route<'_>,
        args: impl Iterator<Item = &'a [Arg]>,
    ) -> Result<GroupTask<()>> {
        let (payload, attachment) = match &route {
            Route::Direct(sources) => (&[][..], Attachment::Sources(sources)),
            Route::Staged { root } => (std::slice::from_ref(root), Attachment::None),
        };
        let jobs = self.chips.iter().zip(args).map(|(chip, args)| Job {
            payload,
            attachment,
            operand: collective.operand(),
            ..chip.job(Op::Collective, args)
        });
        let jobs: Vec<_> = jobs.collect();
        // Only an all-reduce writes what other ranks read, and its barrier keeps them apart.
        self.push(&jobs, matches!(route, Route::Direct(Sources { is_in_place: true, .. })))
    }
}

fn args_of<T: Pod>(
    buffers: &[impl AsRef<Buffer<T>>],
    access: Access,
    seen_as: Option<ElementType>,
) -> Vec<Arg> {
    let seen = |mut arg: Arg| {
        arg.element = seen_as.unwrap_or(arg.element);
        arg
    };
    buffers.iter().map(|buffer| seen(buffer.as_ref().arg(access))).collect()
}

/// Ranks must agree on the element type, which differs between rows and a buffer that was made of arrays.
fn bytes_if_mixed<'a, T: Pod>(buffers: impl Iterator<Item = &'a Buffer<T>>) -> Option<ElementType> {
    let mut elements = buffers.map(|buffer| buffer.arg(Access::Read).element);
    let first = elements.next()?;
    elements.any(|element| element != first).then_some(ElementType::U8)
}

fn check_len(what: &str, len: usize, needed: usize) -> Result<()> {
    if len == needed {
        Ok(())
    } else {
        Err(Error::invalid(format!("each {what} must have {needed} elements, not {len}")))
    }
}
