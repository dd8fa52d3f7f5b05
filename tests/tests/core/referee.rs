//! Running one test twice: with only the child applying the rules, and with the submitter too.

use std::fmt::Debug;
use std::ops::Deref;

use chipfork::{Access, Arg, Code, Context, DynamicKernel, Error, Runtime, Stream, Task};
use chipfork_tests::{Gate, GateKey, Rig, builder, failure};

/// A runtime of two host workers and four chips, with a kernel that counts each time it is entered.
pub struct Referee {
    pub submitter_checks: bool,
    pub gate: Gate,
    pub probe: DynamicKernel,
    rig: Rig,
}

pub fn in_child_and_submitter(test: impl Fn(&Referee) -> chipfork::Result<()>) {
    for submitter_checks in [false, true] {
        println!("with check_on_submit({submitter_checks})");
        let rig = Rig::start(builder(2, 4).check_on_submit(submitter_checks));
        let probe = rig.dynamic_kernel(probe).unwrap();
        let referee = Referee { submitter_checks, gate: Gate::new(&rig), probe, rig };
        test(&referee).unwrap();
        referee.close().unwrap();
    }
}

/// Counts its entry before all else. If asked, it replies with the bytes of its first argument, and
/// overwrites them with 9.
fn probe(context: &Context<'_>) -> chipfork::Result<Vec<u8>> {
    let (gate, reads, writes): (GateKey, bool, bool) =
        serde_json::from_slice(context.parameters()).unwrap();
    gate.touch();
    if writes {
        let bytes = context.write::<u8>(0)?;
        let seen = if reads { bytes.to_vec() } else { Vec::new() };
        bytes.fill(9);
        return Ok(seen);
    }
    Ok(if reads { context.read::<u8>(0)?.to_vec() } else { Vec::new() })
}

impl Referee {
    /// The probe's parameters, for it to use its first argument so, or not at all.
    pub fn parameters(&self, access: Option<Access>) -> Vec<u8> {
        let uses = |how: fn(Access) -> bool| access.is_some_and(how);
        serde_json::to_vec(&(self.gate.key(), uses(Access::reads), uses(Access::writes))).unwrap()
    }

    /// Checks that the probe runs with these arguments.
    #[track_caller]
    pub fn admits(&self, stream: &Stream, args: &[Arg]) {
        let entries = self.gate.arrivals();
        stream.submit_dynamic(&self.probe, args, &self.parameters(None)).unwrap().wait().unwrap();
        assert_eq!(self.gate.arrivals(), entries + 1);
    }

    /// Checks that the probe is refused with these arguments.
    #[track_caller]
    pub fn refuses(&self, stream: &Stream, args: &[Arg], code: Code) -> Error {
        self.refusal(code, || stream.submit_dynamic(&self.probe, args, &self.parameters(None)))
    }

    /// Checks that the right side refuses a task with `code`, and that no kernel was entered.
    #[track_caller]
    pub fn refusal<R: Debug>(
        &self,
        code: Code,
        submit: impl FnOnce() -> chipfork::Result<Task<R>>,
    ) -> Error {
        let entries = self.gate.arrivals();
        let error = if self.submitter_checks {
            failure(submit(), code)
        } else {
            failure(submit().expect("the submitter leaves it to the child").wait(), code)
        };
        self.sync().unwrap();
        assert_eq!(self.gate.arrivals(), entries, "a kernel ran despite: {error}");
        assert!(error.to_string().starts_with(code.as_str()), "{error}");
        error
    }
}

impl Deref for Referee {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        &self.rig
    }
}
