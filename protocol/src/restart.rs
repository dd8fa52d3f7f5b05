//! What happens after a worker's death.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// Who is replaced after a death.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Scope {
    Worker,
    Group,
    Never,
}

/// Who is replaced when a worker dies, how often, and how soon.
///
/// The default is [`Self::worker`], with a budget of 32 restarts a minute and a back-off from
/// 10 ms to 1 s. A kill for a missed deadline or a stop counts towards neither, nor does a restart
/// that the application asks for, or a death during a task of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct RestartPolicy {
    #[doc(hidden)]
    pub scope: Scope,
    #[doc(hidden)]
    pub hand_over: bool,
    #[doc(hidden)]
    #[serde(default)]
    pub on_error: bool,
    restarts: u32,
    period: Duration,
    first_delay: Duration,
    longest_delay: Duration,
}

impl Default for RestartPolicy {
    fn default() -> Self {
        Self::worker()
    }
}

impl RestartPolicy {
    /// Replaces only the worker that died.
    pub fn worker() -> Self {
        Self {
            scope: Scope::Worker,
            hand_over: false,
            on_error: false,
            restarts: 32,
            period: Duration::from_secs(60),
            first_delay: Duration::from_millis(10),
            longest_delay: Duration::from_secs(1),
        }
    }

    /// Replaces all workers of its kind, chips or hosts, for ranks that must rejoin together.
    pub fn group() -> Self {
        Self { scope: Scope::Group, ..Self::worker() }
    }

    /// Replaces nobody.
    pub fn never() -> Self {
        Self { scope: Scope::Never, ..Self::worker() }
    }

    /// Gives up on a worker or group that needs more than `restarts` restarts within any `period`.
    pub fn budget(self, restarts: u32, period: Duration) -> Self {
        Self { restarts, period, ..self }
    }

    /// The first restart within the budget's period is immediate. The second waits for `first`,
    /// and each further one twice as long, up to `longest`.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { first_delay: first, longest_delay: longest, ..self }
    }

    /// Whether tasks that were queued for the dead worker go to its replacement. By default they
    /// fail, since they may rely on what earlier tasks left in that process.
    pub fn hand_over_queued(self, hand_over: bool) -> Self {
        Self { hand_over, ..self }
    }

    /// Whether a rank's own error in a kernel on several ranks restarts their workers, outside the
    /// budget, before any of them starts another. It is for ranks that talk through a library which
    /// would pair a call of one task with a call of the next, such as `torch.distributed`.
    ///
    /// Each rank then waits for the others at the end of every such kernel. After any rank's
    /// failure, those that still run get the stop grace to return, and are then restarted too. A
    /// runtime with this and [`Self::never`] does not start.
    pub fn restart_on_error(self, restart: bool) -> Self {
        Self { on_error: restart, ..self }
    }
}

/// The recent restarts of one worker or group.
#[derive(Debug, Default)]
pub struct History(VecDeque<Instant>);

impl History {
    /// The delay before a restart, or why there is none. An `excused` death is not counted.
    pub fn admit(&mut self, policy: &RestartPolicy, excused: bool) -> Result<Duration, String> {
        if policy.scope == Scope::Never {
            return Err("the restart policy is `never`".into());
        }
        if excused {
            return Ok(Duration::ZERO);
        }
        while self.0.front().is_some_and(|restart| restart.elapsed() >= policy.period) {
            self.0.pop_front();
        }
        let earlier = self.0.len() as u32;
        if earlier >= policy.restarts {
            return Err(format!(
                "its budget of {} restarts in {:?} is spent",
                policy.restarts, policy.period
            ));
        }
        self.0.push_back(Instant::now());
        Ok(earlier.checked_sub(1).map_or(Duration::ZERO, |doublings| {
            policy.first_delay.saturating_mul(1 << doublings.min(31)).min(policy.longest_delay)
        }))
    }
}
