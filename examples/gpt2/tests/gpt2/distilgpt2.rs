//! The real model. `data/distilgpt2.json` holds what Hugging Face's transformers 5.17.0 makes, greedily
//! and in float32, with Hugging Face's distilbert/distilgpt2 (Apache-2.0).

use std::ffi::OsString;

use chipfork::WorkerId;
use chipfork::inspect::{TaskState, WorkerSnapshot};
use chipfork_test_support::needs;
use serde::Deserialize;

use crate::kills::{Victim, assert_unharmed};
use crate::{generate, gpt2};

#[derive(Deserialize)]
struct Case {
    prompt: String,
    token_ids: Vec<u32>,
    text: String,
}

#[derive(Deserialize)]
struct Reference {
    cases: [Case; 3],
}

fn model_and_cases() -> Option<(OsString, [Case; 3])> {
    let folder = needs::distilgpt2()?.into_os_string();
    let reference: Reference =
        serde_json::from_str(include_str!("../data/distilgpt2.json")).unwrap();
    Some((folder, reference.cases))
}

/// With fewer cores than chips, a rank spends much of a pass waiting for its peers.
fn is_running(worker: &WorkerSnapshot) -> bool {
    let state = worker.streams[0].current.as_ref().map(|task| &task.state);
    matches!(state, Some(TaskState::Running | TaskState::WaitsInCall { .. }))
}

/// Also true afterwards, in case the test is too slow to see it.
fn has_begun_loading(worker: &WorkerSnapshot) -> bool {
    worker.streams[0].ended > 0 || is_running(worker)
}

#[test]
fn one_two_and_three_chips_give_the_tokens_of_transformers() {
    let Some((model, cases)) = model_and_cases() else { return };
    for (index, case) in cases.iter().enumerate() {
        // The tests below check the first case on two and three chips, before they kill any.
        for chips in if index == 0 { 1..=1 } else { 1..=3 } {
            let (report, _) =
                generate(&mut gpt2(&model, &case.prompt, &format!("--chips {chips}")));
            assert_eq!((&report.token_ids, &report.text), (&case.token_ids, &case.text));
        }
    }
}

#[test]
fn kills_at_several_positions_change_no_logit_and_read_no_weight() {
    let Some((model, [case, ..])) = model_and_cases() else { return };
    let unkilled = generate(&mut gpt2(&model, &case.prompt, ""));
    assert_eq!((&unkilled.0.token_ids, &unkilled.0.text), (&case.token_ids, &case.text));
    for (chip, after) in [(1, 0), (0, 1), (1, 13), (0, 31)] {
        let options = format!("--kill-chip {chip} --after-tokens {after}");
        assert_unharmed(&generate(&mut gpt2(&model, &case.prompt, &options)), &unkilled, 1);
    }

    // From outside. Only the reads that this kill wastes are repeated.
    let victim = Victim::start(&mut gpt2(&model, &case.prompt, ""));
    victim.kill(WorkerId::Chip(1), has_begun_loading);
    let mut killed = victim.finish();
    let once = unkilled.0.weight_bytes_read;
    assert!((once..=once + once / 2).contains(&killed.0.weight_bytes_read), "{:?}", killed.0);
    killed.0.weight_bytes_read = once;
    assert_unharmed(&killed, &unkilled, 1);
}

/// The chips can be only 4 MiB of logits ahead of the pipe, so at least the first kill finds them at work.
#[test]
fn kills_in_the_middle_of_a_pass_change_no_logit() {
    let Some((model, [case, ..])) = model_and_cases() else { return };
    let (tokens, command) = (48, || gpt2(&model, &case.prompt, "--tokens 48 --chips 3"));
    let unkilled = generate(&mut command());
    assert!(
        unkilled.0.token_ids.starts_with(&case.token_ids)
            && unkilled.0.text.starts_with(&case.text)
    );
    let (mut victim, mut kills) = (Victim::start(&mut command()), 0);
    for made in 1..tokens {
        victim.read_logits(unkilled.1.len() as u64 / tokens);
        let chip = WorkerId::Chip(kills as usize % 3);
        if made % 3 == 1 && is_running(&victim.watch(chip, |_| true)) {
            victim.kill(chip, |_| true);
            kills += 1;
        }
    }
    assert!(kills > 0);
    assert_unharmed(&victim.finish(), &unkilled, kills);
}
