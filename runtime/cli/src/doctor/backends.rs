//! Starting a runtime on each backend, and running a task on each of its chips.

use std::time::Duration;

use chipfork::{Builder, ChipInfo, Code, Cpu, Error, Result, Runtime};

use super::{Check, Verdict, fix_for_shortage, size};

const PATIENCE: Duration = Duration::from_secs(20);
const SMALL_ARENA_BYTES: u64 = 16 << 20;

struct Backend {
    name: &'static str,
    /// Asks for its chips.
    configure: fn(Builder) -> Builder,
    /// What its failure means for chipfork as a whole.
    failure: Verdict,
    /// For a failure that suggests no fix of its own.
    fix: &'static str,
}

const BACKENDS: &[Backend] = &[Backend {
    name: "cpu",
    configure: |builder| builder.chips(Cpu, 1),
    failure: Verdict::Error,
    fix: "it needs no driver, so mend the other problems in this report",
}];

/// Returns a check for each backend, and all chips that work.
pub(super) fn try_all() -> (Vec<Check>, Vec<ChipInfo>) {
    let (checks, chips): (_, Vec<_>) = BACKENDS.iter().map(try_backend).unzip();
    (checks, chips.concat())
}

fn try_backend(backend: &Backend) -> (Check, Vec<ChipInfo>) {
    let name = format!("backend {}", backend.name);
    let builder = || (backend.configure)(Runtime::builder().start_timeout(PATIENCE));
    let success = |chips: &[ChipInfo]| {
        let describe = |chip: &ChipInfo| format!("{} ({})", chip.identity, size(chip.memory));
        let chips: Vec<_> = chips.iter().map(describe).collect();
        Check::ok(&name, format!("ran a task on {}", chips.join(", ")))
    };
    let by_default = match exercise(builder()) {
        Ok(chips) => return (success(&chips), chips),
        Err(error) => error,
    };
    match exercise(builder().arena_bytes(SMALL_ARENA_BYTES)) {
        Ok(chips) => {
            let consequence = format!(
                "only with an arena of {}; the default gave {by_default}",
                size(SMALL_ARENA_BYTES)
            );
            let fix = "set `Builder::arena_bytes`, or lift the limit that is in its way";
            (success(&chips).problem(Verdict::Warning, consequence, fix), chips)
        }
        Err(error) => {
            let facts = error.facts();
            let fix = facts.fix.as_deref().or(fix_for_shortage(facts.errno)).unwrap_or(backend.fix);
            (
                Check::ok(&name, "cannot run a task").problem(backend.failure, &error, fix),
                Vec::new(),
            )
        }
    }
}

/// Sends numbers through each chip's own memory and back.
fn exercise(builder: Builder) -> Result<Vec<ChipInfo>> {
    let runtime = builder.start()?;
    let double = runtime.kernel(double)?;
    let sent = runtime.fork_shm_from(&[1u32, 2, 3])?;
    for chip in runtime.chips() {
        let (on_chip, returned) = (chip.device_malloc(sent.len())?, runtime.fork_shm(sent.len())?);
        chip.copy(&sent, &on_chip)?;
        chip.copy(&on_chip, &returned)?;
        chip.submit(&double, (&returned,))?.wait_timeout(PATIENCE)?;
        let numbers = returned.to_vec()?;
        if numbers != [2, 4, 6] {
            let message = format!("{} doubled [1, 2, 3] to {numbers:?}", chip.id());
            return Err(Error::new(Code::KernelFailed, message));
        }
    }
    runtime.close()?;
    Ok(runtime.chips().iter().map(|chip| chip.info().clone()).collect())
}

fn double(numbers: &mut [u32]) {
    numbers.iter_mut().for_each(|number| *number = number.wrapping_mul(2));
}
