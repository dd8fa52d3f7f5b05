//! One task on a set of chips.

use std::time::Duration;

use serde::de::DeserializeOwned;

use super::label::Label;
use super::permit::Permit;
use crate::engine::{Job, Terms};
use crate::kernel::{Packet, StateClaim};
use crate::param::Arguments;
use crate::{
    Arg, Chip, DynamicKernel, Error, Grant, GroupTask, Kernel, Pod, Result, Runtime, State, Window,
};

/// Chips that run group tasks and collectives together, on their main streams. A chip's position
/// here is its rank.
///
/// A group task takes all its slots or none, so ranks agree on the order of tasks.
#[derive(Clone, Debug)]
pub struct Group {
    pub(crate) chips: Vec<Chip>,
    deadline: Option<Duration>,
    label: Label,
}

impl Runtime {
    /// The group of the chips with these indices.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` if there are none, or one is unknown or given twice.
    pub fn group(&self, indices: impl IntoIterator<Item = usize>) -> Result<Group> {
        let mut chips: Vec<Chip> = Vec::new();
        for index in indices {
            if chips.iter().any(|chip| chip.index() == index) {
                return Err(Error::invalid(format!("chip {index} is in the group twice")));
            }
            chips.push(self.chip(index)?.clone());
        }
        if chips.is_empty() {
            return Err(Error::invalid("a group needs at least one chip"));
        }
        Ok(Group { chips, deadline: None, label: Label::default() })
    }
}

impl Group {
    /// Its chips, by rank.
    pub fn chips(&self) -> &[Chip] {
        &self.chips
    }

    /// The same group, giving each task `deadline` as [`Stream::with_deadline`](crate::Stream::with_deadline)
    /// does. It is one decision for all ranks, and the error says who was missing.
    #[must_use]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    /// The same group, giving each task `label` as [`Stream::with_label`](crate::Stream::with_label) does.
    ///
    /// # Errors
    /// As that function.
    pub fn with_label(&self, label: &str) -> Result<Self> {
        Ok(Self { label: Label::new(label)?, ..self.clone() })
    }

    /// As [`Worker::restart`](crate::Worker::restart), for all its chips. All are gone before any
    /// replacement starts. If they are all of the runtime's chips, they get the next epoch.
    ///
    /// # Errors
    /// `WORKER_DIED` if one has died and is not replaced.
    pub fn restart(&self) -> Result<()> {
        let workers: Vec<_> = self.chips.iter().map(|chip| chip.number).collect();
        self.chips[0].core.restart(&workers, true)
    }

    /// A window of `len` elements on each rank, which all other ranks may read: what collectives need.
    ///
    /// # Errors
    /// As [`Chip::vmm_window`].
    pub fn vmm_windows<T: Pod>(&self, len: usize) -> Result<Vec<Window<T>>> {
        let window = |owner: &Chip| {
            let peers = self.chips.iter().map(Chip::index).filter(|peer| *peer != owner.index());
            owner.vmm_window(len, &peers.map(|peer| (peer, Grant::Read)).collect::<Vec<_>>())
        };
        self.chips.iter().map(window).collect()
    }

    /// As [`Stream::ready`](crate::Stream::ready), for one task or collective on all ranks.
    ///
    /// # Errors
    /// As that function.
    pub async fn ready(&self) -> Result<Permit<'_, Self>> {
        let mut streams: Vec<_> = self.chips.iter().map(|chip| chip.index).collect();
        Ok(Permit::new(self, self.chips[0].core.until_room(&mut streams, true).await?))
    }

    /// Runs `kernel` on every rank, each with its own tuple of `arguments`. What one rank writes,
    /// no other may name.
    ///
    /// # Errors
    /// `INVALID_ARGUMENT` unless there is one tuple for each rank. Else as
    /// [`Stream::submit`](crate::Stream::submit); if one rank is refused, none runs.
    pub fn submit<P, R: DeserializeOwned>(
        &self,
        kernel: &Kernel<P, R>,
        arguments: impl IntoIterator<Item = impl Arguments<P>>,
    ) -> Result<GroupTask<R>> {
        // Kept until the end, since they may be their buffers' last handles.
        let arguments: Vec<_> = arguments.into_iter().take(self.chips.len() + 1).collect();
        self.check_ranks("argument tuples", arguments.len())?;
        let mut packets: Vec<_> = arguments.iter().map(|_| Packet::new()).collect();
        arguments
            .iter()
            .zip(&mut packets)
            .try_for_each(|(arguments, packet)| arguments.pack(packet))?;
        let jobs = self
            .chips
            .iter()
            .zip(&packets)
            .map(|(chip, packet)| chip.packet_job(kernel.dynamic(), packet));
        self.push(&jobs.collect::<Result<Vec<_>>>()?, false)
    }

    /// As [`Self::submit`], with each rank's buffer arguments and parameter bytes.
    ///
    /// # Errors
    /// As [`Self::submit`].
    pub fn submit_dynamic(
        &self,
        kernel: &DynamicKernel,
        ranks: &[(&[Arg], &[u8])],
    ) -> Result<GroupTask<Vec<u8>>> {
        self.call(kernel, ranks, |_| None)
    }

    /// As [`Self::submit_dynamic`], as a call on each rank's state.
    ///
    /// # Errors
    /// As [`Self::submit`].
    pub fn submit_dynamic_on<S>(
        &self,
        states: &[State<S>],
        kernel: &DynamicKernel,
        ranks: &[(&[Arg], &[u8])],
    ) -> Result<GroupTask<Vec<u8>>> {
        self.check_ranks("states", states.len())?;
        self.call(kernel, ranks, |rank| Some(states[rank].claim()))
    }

    fn call(
        &self,
        kernel: &DynamicKernel,
        ranks: &[(&[Arg], &[u8])],
        state: impl Fn(usize) -> Option<StateClaim>,
    ) -> Result<GroupTask<Vec<u8>>> {
        self.check_ranks("argument lists", ranks.len())?;
        let job = |(rank, &(args, parameters)): (usize, &(_, _))| {
            self.chips[rank].kernel_job(*kernel, args, parameters, state(rank))
        };
        let jobs = ranks.iter().enumerate().map(job).collect::<Result<Vec<_>>>()?;
        self.push(&jobs, false).map(GroupTask::<()>::raw)
    }

    pub(crate) fn check_ranks(&self, what: &str, count: usize) -> Result<()> {
        let ranks = self.chips.len();
        match count.cmp(&ranks) {
            std::cmp::Ordering::Equal => Ok(()),
            std::cmp::Ordering::Less => Err(Error::invalid(format!(
                "the group has {ranks} ranks, but only {count} {what} were given"
            ))),
            std::cmp::Ordering::Greater => Err(Error::invalid(format!(
                "the group has {ranks} ranks, but more {what} were given"
            ))),
        }
    }

    pub(crate) fn push<R: DeserializeOwned>(
        &self,
        jobs: &[Job<'_>],
        synchronised: bool,
    ) -> Result<GroupTask<R>> {
        let terms = Terms { deadline: self.deadline, synchronised, ..Terms::default() };
        let label = self.label.get();
        let labelled: Option<Vec<_>> =
            label.map(|_| jobs.iter().map(|job| Job { label, ..*job }).collect());
        self.chips[0]
            .core
            .submit_group(labelled.as_deref().unwrap_or(jobs), terms)
            .map(GroupTask::new)
    }
}
