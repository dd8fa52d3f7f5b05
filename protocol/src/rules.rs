//! What a task may do with a buffer. Every worker applies these rules before every dispatch, but to
//! bound buffers that have passed and not changed since. The submitter applies the same ones, for an
//! earlier error.

use smallvec::SmallVec;

use crate::arg::may_share_buffers;
use crate::{
    Arg, Backing, BufferEntry, BufferId, Code, ElementType, Endpoint, Error, Grant, Header, Plane,
    Result, WorkerId,
};

/// Why an endpoint cannot reach a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreachable {
    /// It is not a chip.
    HostEndpoint,
    /// It is another chip, and the memory is private.
    OtherChip,
    /// It is another chip, with no grant.
    UngrantedPeer,
}

/// The one reach rule.
#[inline]
pub fn reach(entry: &BufferEntry, endpoint: Endpoint) -> Result<Grant, Unreachable> {
    match (entry.backing, endpoint) {
        (Backing::ForkShm | Backing::PosixShm, _) => Ok(Grant::ReadWrite),
        (_, Endpoint::Application | Endpoint::Worker(WorkerId::Host(_))) => {
            Err(Unreachable::HostEndpoint)
        }
        (_, Endpoint::Worker(WorkerId::Chip(chip))) if chip == entry.owner => Ok(Grant::ReadWrite),
        (Backing::DeviceMalloc, _) => Err(Unreachable::OtherChip),
        (Backing::VmmWindow, Endpoint::Worker(WorkerId::Chip(chip))) => {
            match (entry.readers >> chip & 1, entry.writers >> chip & 1) {
                (_, 1) => Ok(Grant::ReadWrite),
                (1, _) => Ok(Grant::Read),
                _ => Err(Unreachable::UngrantedPeer),
            }
        }
    }
}

/// One bit for each chip that [`reach`] lets read a buffer.
#[inline]
pub fn readers(entry: &BufferEntry) -> u64 {
    match entry.backing {
        Backing::ForkShm | Backing::PosixShm => u64::MAX,
        Backing::DeviceMalloc => 1 << entry.owner,
        Backing::VmmWindow => 1 << entry.owner | entry.readers | entry.writers,
    }
}

/// The first rule that an argument breaks.
#[derive(Clone, Copy)]
enum Breach {
    Lost,
    Reach(Unreachable),
    Access,
    Bounds,
    Element,
    Alignment,
}

/// Checks one argument, and returns its buffer's entry.
#[inline(always)]
pub fn check_arg(plane: &Plane, endpoint: Endpoint, arg: &Arg) -> Result<BufferEntry> {
    let Some(entry) = plane.buffers.get(arg.buffer).filter(|_| arg.buffer.runtime == plane.runtime)
    else {
        return Err(unknown(plane, arg.buffer));
    };
    check_entry(plane, endpoint, arg, &entry).map(|()| entry)
}

/// Checks one argument against its buffer's `entry`.
#[inline(always)]
pub fn check_entry(
    plane: &Plane,
    endpoint: Endpoint,
    arg: &Arg,
    entry: &BufferEntry,
) -> Result<()> {
    // By value, so that on the way without a breach the argument can stay in registers.
    first_breach(plane, endpoint, arg, entry)
        .map_or(Ok(()), |breach| Err(refusal(breach, endpoint, *arg, entry)))
}

/// Whether the buffer's memory died with the worker that allocated it.
#[inline]
pub fn is_lost(plane: &Plane, entry: &BufferEntry) -> bool {
    entry.backing == Backing::DeviceMalloc
        && plane.worker(plane.layout.worker_number(WorkerId::Chip(entry.owner))).incarnation
            != entry.incarnation
}

/// Whether elements of type `actual` may be seen as `seen`.
#[inline]
pub fn can_see_as(actual: ElementType, seen: ElementType) -> bool {
    actual == seen || actual == ElementType::U8 || seen == ElementType::U8
}

#[inline(always)]
fn first_breach(
    plane: &Plane,
    endpoint: Endpoint,
    arg: &Arg,
    entry: &BufferEntry,
) -> Option<Breach> {
    if is_lost(plane, entry) {
        return Some(Breach::Lost);
    }
    match reach(entry, endpoint) {
        Err(why) => return Some(Breach::Reach(why)),
        Ok(Grant::Read) if arg.access.writes() => return Some(Breach::Access),
        Ok(_) => {}
    }
    if arg.offset.checked_add(arg.len).is_none_or(|end| end > entry.len) {
        return Some(Breach::Bounds);
    }
    if !can_see_as(entry.element, arg.element) {
        return Some(Breach::Element);
    }
    // Every base is aligned for every element, but for an adopted one, whose address is known.
    (!arg.element.is_whole_and_aligned(entry.address + arg.offset, arg.len))
        .then_some(Breach::Alignment)
}

#[cold]
fn unknown(plane: &Plane, buffer: BufferId) -> Error {
    // Among thousands of nodes, two may well share the 24 bits of `runtime`.
    let age = buffer.generation.wrapping_sub(plane.get(Header::Generation));
    let error = if buffer.runtime == plane.runtime && age < 1 << 44 {
        Error::new(
            Code::StaleHandle,
            format!("{buffer} has been freed; keep its handle while it is needed"),
        )
    } else {
        Error::new(
            Code::ForeignRuntime,
            format!("{buffer} belongs to another runtime; copy its contents into this one"),
        )
    };
    error.with(|facts| facts.buffer = Some(buffer))
}

#[cold]
fn refusal(breach: Breach, endpoint: Endpoint, arg: Arg, entry: &BufferEntry) -> Error {
    let Arg { buffer, offset, len, element, .. } = arg;
    let (backing, owner) = (entry.backing, entry.owner);
    let subject = match entry.owning_chip() {
        Some(owner) => format!("{buffer} ({backing} of chip {owner})"),
        None => format!("{buffer} ({backing})"),
    };
    let (code, message) = match breach {
        Breach::Lost => (
            Code::BackingLost,
            format!(
                "{subject} died with the worker that allocated it; allocate it again, or use a VMM_WINDOW, which survives"
            ),
        ),
        Breach::Reach(why) => (
            Code::UnsupportedEndpointRelation,
            match why {
                Unreachable::HostEndpoint => format!(
                    "{subject} is device memory, and {endpoint} is a host endpoint; download it, or copy it to FORK_SHM or POSIX_SHM"
                ),
                Unreachable::OtherChip => format!(
                    "{subject} is private to its chip, and {endpoint} is a different chip; use a VMM_WINDOW, or stage a copy"
                ),
                Unreachable::UngrantedPeer => {
                    format!(
                        "{subject} has no grant for {endpoint}; grant that peer read or read-write access"
                    )
                }
            },
        ),
        Breach::Access => (
            Code::AccessDenied,
            format!(
                "{endpoint} asks to write {subject}, which it may only read; grant it read-write access"
            ),
        ),
        Breach::Bounds if entry.len < entry.capacity => (
            Code::OutOfBounds,
            format!(
                "{len} bytes at offset {offset} leave the {} mapped bytes of {subject}; grow it first",
                entry.len
            ),
        ),
        Breach::Bounds => (
            Code::OutOfBounds,
            format!("{len} bytes at offset {offset} leave {subject}, which has {}", entry.len),
        ),
        Breach::Element => {
            (Code::TypeMismatch, format!("{subject} holds {}, not {element}", entry.element))
        }
        Breach::Alignment => (
            Code::Misaligned,
            format!(
                "{len} bytes at offset {offset} of {subject} are not whole elements of {element} (size {}, alignment {})",
                element.size(),
                element.alignment()
            ),
        ),
    };
    Error::new(code, message).with(|facts| {
        (facts.buffer, facts.backing) = (Some(buffer), Some(backing));
        facts.owner = (!backing.is_host()).then_some(owner);
        if let Endpoint::Worker(worker) = endpoint {
            facts.worker = Some(worker);
        }
        if code == Code::OutOfBounds {
            (facts.requested, facts.available) = (Some(arg.bytes().end), Some(entry.len));
        }
    })
}

/// Says which buffer argument `error` is about.
#[cold]
pub fn at_argument(error: Error, position: usize) -> Error {
    error
        .within(format_args!("buffer argument {position}"))
        .with(|facts| facts.argument = Some(position))
}

/// Refuses a written range that overlaps another argument. Those from position `own` on belong to
/// other ranks of a group.
#[inline]
pub fn check_aliasing(args: &[Arg], own: usize) -> Result<()> {
    if !may_share_buffers(args, |arg| arg.buffer.generation) {
        return Ok(());
    }
    find_overlap(args).map_or(Ok(()), |(first, second)| Err(aliased(args, own, first, second)))
}

/// Keeps those of a group's arguments, each with its rank, whose buffer one rank writes and another
/// names. Returns whether they pass [`check_aliasing`] together.
pub fn find_contested(args: &mut Vec<(usize, Arg)>) -> bool {
    args.sort_unstable_by_key(|(_, arg)| sweep_order(arg));
    let (mut start, mut kept, mut is_free) = (0, 0, true);
    while let Some(&(rank, Arg { buffer, .. })) = args.get(start) {
        let count = args[start..].iter().take_while(|(_, arg)| arg.buffer == buffer).count();
        let uses = &args[start..start + count];
        if uses.iter().any(|(other, _)| *other != rank)
            && uses.iter().any(|(_, arg)| arg.access.writes())
        {
            let in_order = uses.iter().map(|(_, arg)| arg).enumerate();
            is_free &= sweep(in_order.filter(|(_, arg)| arg.len > 0)).is_none();
            args.copy_within(start..start + count, kept);
            kept += count;
        }
        start += count;
    }
    args.truncate(kept);
    is_free
}

fn find_overlap(args: &[Arg]) -> Option<(usize, usize)> {
    let mut order: SmallVec<[usize; 64]> =
        match args.iter().filter(|arg| arg.access.writes()).count() {
            // Many bound weights and a few outputs is the usual case, and needs no sorting of them all.
            0..=4 => {
                let targets: SmallVec<[_; 4]> =
                    args.iter().filter(|arg| arg.access.writes()).map(|arg| arg.buffer).collect();
                (0..args.len()).filter(|&index| targets.contains(&args[index].buffer)).collect()
            }
            _ => (0..args.len()).collect(),
        };
    order.retain(|index| args[*index].len > 0);
    order.sort_unstable_by_key(|&index| sweep_order(&args[index]));
    let mut buffers = order.chunk_by(|&left, &right| args[left].buffer == args[right].buffer);
    buffers.find_map(|one_buffer| sweep(one_buffer.iter().map(|&index| (index, &args[index]))))
}

#[inline]
fn sweep_order(&Arg { buffer, offset, .. }: &Arg) -> (u64, u32, u32, u64) {
    (buffer.generation, buffer.slot, buffer.runtime, offset)
}

/// Goes through one buffer's ranges from left to right, remembering which range, and which written
/// range, reaches furthest. None is empty. Returns the positions of two that alias.
#[inline]
fn sweep<'a>(ranges: impl Iterator<Item = (usize, &'a Arg)>) -> Option<(usize, usize)> {
    // Each an end and a position.
    let (mut furthest, mut furthest_written) = ((0, 0), (0, 0));
    for (position, arg) in ranges {
        let (end, rival) = if arg.access.writes() { furthest } else { furthest_written };
        if end > arg.offset {
            return Some((rival.min(position), rival.max(position)));
        }
        let own = (arg.bytes().end, position);
        if own.0 > furthest.0 {
            furthest = own;
        }
        if arg.access.writes() && own.0 > furthest_written.0 {
            furthest_written = own;
        }
    }
    None
}

#[cold]
fn aliased(args: &[Arg], own: usize, first: usize, second: usize) -> Error {
    let describe = |position: usize| {
        let arg = &args[position];
        let verb = if arg.access.writes() { "writes" } else { "reads" };
        let name = if position < own {
            format!("buffer argument {position}")
        } else {
            "another rank".into()
        };
        format!("{name} {verb} bytes {:?}", arg.bytes())
    };
    let buffer = args[first].buffer;
    let message = format!(
        "{} of {buffer}, and {}; a written range may overlap no other argument",
        describe(first),
        describe(second)
    );
    Error::new(Code::AliasedWrite, message).with(|facts| {
        facts.buffer = Some(buffer);
        facts.argument = [second, first].into_iter().find(|&position| position < own);
    })
}
