//! What a whole graph reads and writes, as few ranges, so that a launch is ordered as one task.

use chipfork_worker::{Access, Arg, BufferId, ElementType};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::plan::rank_among;
use super::record::RecordedStep;

/// Bytes that every step either names in full or leaves alone.
#[derive(Clone, Default)]
struct Piece {
    /// The ranks that touch it, and whether each reads what was there before the launch.
    users: SmallVec<[(usize, bool); 2]>,
    /// The first step that writes it.
    written_at: Option<usize>,
}

/// For each stream, ranges that do not overlap and cover all that its steps name.
///
/// A launch succeeds or fails as a whole, so each stream that touches what the graph writes can
/// stand for its writer. It then depends on the old contents only if it reads those.
pub(super) fn footprints(steps: &[RecordedStep], streams: &[usize]) -> Vec<Vec<Arg>> {
    let mut uses = FxHashMap::<BufferId, Vec<_>>::default();
    for (index, step) in steps.iter().enumerate() {
        for job in &step.jobs {
            for arg in &job.args[..job.own] {
                let rank = rank_among(streams, job.stream);
                uses.entry(arg.buffer).or_default().push((index, rank, arg));
            }
        }
    }
    let mut footprints = vec![Vec::<Arg>::new(); streams.len()];
    for (buffer, uses) in uses {
        let range =
            |start, end: u64, access| Arg::new(buffer, start, end - start, ElementType::U8, access);
        let ends = uses.iter().flat_map(|(.., arg)| [arg.offset, arg.bytes().end]);
        let mut cuts: Vec<_> = ends.collect();
        cuts.sort_unstable();
        cuts.dedup();
        for (piece, bounds) in pieces(&uses, &cuts).iter().zip(cuts.windows(2)) {
            for &(rank, reads_old) in &piece.users {
                let access = match (piece.written_at, reads_old) {
                    (None, _) => Access::Read,
                    (Some(_), true) => Access::ReadWrite,
                    (Some(_), false) => Access::Write,
                };
                add(&mut footprints[rank], range(bounds[0], bounds[1], access));
            }
        }
        // A buffer of which no byte is named must still outlive the launch.
        for (_, rank, _) in uses {
            if footprints[rank].last().is_none_or(|last| last.buffer != buffer) {
                footprints[rank].push(range(0, 0, Access::Read));
            }
        }
    }
    footprints
}

/// The pieces between `cuts`, after all `uses`: each a step, a rank and its argument.
fn pieces(uses: &[(usize, usize, &Arg)], cuts: &[u64]) -> Vec<Piece> {
    let mut pieces = vec![Piece::default(); cuts.len() - 1];
    for &(step, rank, arg) in uses {
        let [first, end] =
            [arg.offset, arg.bytes().end].map(|at| cuts.partition_point(|cut| *cut < at));
        for piece in &mut pieces[first..end] {
            let reads_old = arg.access.reads() && piece.written_at.is_none_or(|at| at == step);
            match piece.users.iter_mut().find(|(user, _)| *user == rank) {
                Some((_, has_read_old)) => *has_read_old |= reads_old,
                None => piece.users.push((rank, reads_old)),
            }
            if arg.access.writes() {
                piece.written_at.get_or_insert(step);
            }
        }
    }
    pieces
}

fn add(footprint: &mut Vec<Arg>, range: Arg) {
    match footprint.last_mut() {
        Some(last)
            if (last.buffer, last.bytes().end, last.access)
                == (range.buffer, range.offset, range.access) =>
        {
            last.len += range.len;
        }
        _ => footprint.push(range),
    }
}
