//! Whether chipfork can work on this machine, under this process's limits.

mod backends;
mod cgroup;
mod isolate;
mod kernel;
mod limits;

use std::fmt::{self, Display, Formatter};

use chipfork::ChipInfo;
use serde::Serialize;

/// All that was found.
#[derive(Serialize)]
pub struct Report {
    /// Whether no check found an error.
    pub works: bool,
    checks: Vec<Check>,
    /// The CPU chip that ran a task, and the chips that the drivers list.
    chips: Vec<ChipInfo>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// chipfork works, but slowly, in part, or only with other settings.
    Warning,
    /// chipfork cannot work.
    Error,
}

#[derive(Serialize)]
struct Check {
    name: String,
    verdict: Verdict,
    finding: String,
    fix: Option<String>,
}

impl Check {
    fn ok(name: &str, finding: impl Into<String>) -> Self {
        Self { name: name.into(), verdict: Verdict::Ok, finding: finding.into(), fix: None }
    }

    /// Makes this a problem, with what follows from the finding and what to do about it.
    fn problem(self, verdict: Verdict, consequence: impl Display, fix: &str) -> Self {
        let finding = format!("{}: {consequence}", self.finding);
        Self { verdict, finding, fix: Some(fix.into()), ..self }
    }

    fn warn_if(self, is_bad: bool, consequence: &str, fix: &str) -> Self {
        if is_bad { self.problem(Verdict::Warning, consequence, fix) } else { self }
    }
}

/// Runs every check. The process must have one thread, since the probes fork.
pub fn examine() -> Report {
    isolate::prepare_signals();
    let mut checks = kernel::checks();
    checks.extend(limits::checks());
    let (trials, chips) = backends::try_all();
    checks.extend(trials);
    Report { works: checks.iter().all(|check| check.verdict != Verdict::Error), checks, chips }
}

/// The fix for a call that failed for want of a resource, whatever the call was.
fn fix_for_shortage(errno: Option<i32>) -> Option<&'static str> {
    Some(match errno? {
        libc::EMFILE | libc::ENFILE => limits::MORE_DESCRIPTORS,
        libc::ENOMEM => "raise `ulimit -v` and `ulimit -d`, or free some memory",
        libc::EAGAIN => "raise `ulimit -u`, the cgroup's pids.max, or `ulimit -v`",
        libc::EFBIG => limits::LARGER_FILES,
        _ => return None,
    })
}

/// Bytes in the largest unit that leaves at least 1.
fn size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog2() / 10;
    let amount = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", amount.trim_end_matches(".0"), UNITS[power as usize])
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let width = self.checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
        for Check { name, verdict, finding, fix } in &self.checks {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Error => "ERROR",
            };
            writeln!(out, "{verdict:7}  {name:width$}  {finding}")?;
            fix.iter().try_for_each(|fix| writeln!(out, "{:7}  {:width$}  fix: {fix}", "", ""))?;
        }
        let warnings = self.checks.iter().filter(|check| check.verdict == Verdict::Warning);
        match warnings.count() {
            _ if !self.works => out.write_str("chipfork cannot work here."),
            0 => out.write_str("chipfork works here."),
            1 => out.write_str("chipfork works here, with 1 warning."),
            count => write!(out, "chipfork works here, with {count} warnings."),
        }
    }
}
