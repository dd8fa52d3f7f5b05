use std::io;

use crate::tiny::{HEADS, LAYERS, POSITIONS, Tiny, VOCABULARY, WIDTH, text_of};
use crate::{generate, gpt2, run};

/// More tokens than one pass takes.
const PROMPT: &str = "-- Zoë paid 12,50 € for the café's \"special\",\n and left a tip.";

#[test]
fn every_split_gives_the_logits_of_a_plain_forward_pass() {
    let tiny = Tiny::new();
    let folder = tiny.save();
    let mut reference = None;
    for chips in 1..=HEADS {
        let (report, logits) =
            generate(&mut gpt2(&folder, PROMPT, &format!("--tokens 12 --chips {chips}")));
        let tokens: Vec<_> = PROMPT.bytes().map(u32::from).chain(report.token_ids).collect();
        let (first_tokens, expected) =
            reference.get_or_insert_with(|| (tokens.clone(), tiny.logits(&tokens)));
        assert_eq!(&tokens, first_tokens);
        let expected = &expected[PROMPT.len() - 1..][..12];
        assert_eq!(logits.len(), 12 * VOCABULARY * 4);
        for (bytes, expected) in logits.as_chunks().0.iter().zip(expected.iter().flatten()) {
            let logit = f64::from(f32::from_le_bytes(*bytes));
            assert!((logit - expected).abs() < 1e-3, "{chips} chips: {logit} is not {expected}");
        }
        for (token, logits) in tokens[PROMPT.len()..].iter().zip(expected) {
            assert!(logits.iter().all(|logit| *logit <= logits[*token as usize]));
        }

        let weights: usize = tiny.tensors.values().map(|(_, values)| values.len()).sum();
        let copies_of_norms = (chips - 1) * (2 * LAYERS + 1) * 2 * WIDTH;
        assert_eq!(report.weight_bytes_read, 4 * (weights + copies_of_norms) as u64);
        assert_eq!(report.restarts, 0);
        assert!(report.tokens_per_second > 0.0);
    }
}

#[test]
fn half_precision_and_bare_names_give_the_same_logits() {
    let tiny = Tiny::new();
    let (full, expected) = generate(&mut gpt2(tiny.save().path(), "a", ""));
    for (prefix, dtype, shrink) in [("", "F32", 1), ("", "F16", 2), ("transformer.", "BF16", 2)] {
        let (report, logits) = generate(&mut gpt2(tiny.save_as(prefix, dtype).path(), "a", ""));
        assert!(logits == expected, "{dtype}");
        assert_eq!(report.weight_bytes_read, full.weight_bytes_read / shrink);
    }
}

#[test]
fn shards_and_aliases_of_keys_give_the_same_logits() {
    let mut tiny = Tiny::new();
    let (whole, expected) = generate(&mut gpt2(tiny.save().path(), "a", ""));
    tiny.config["num_attention_heads"] =
        tiny.config.as_object_mut().unwrap().remove("n_head").unwrap();
    let (report, logits) = generate(&mut gpt2(tiny.save_sharded().path(), "a", ""));
    assert!(logits == expected);
    assert_eq!(report.weight_bytes_read, whole.weight_bytes_read);
}

#[test]
fn characters_that_span_tokens_come_out_whole() {
    // Each position's embedding is so strong that it dictates the next byte.
    let (mut tiny, text) = (Tiny::new(), b"a\xc3\xab\xe2\x82\xac\xff\xf0\x9f\xa6\x80b\xe2\x82");
    let tokens = tiny.tensors["wte.weight"].1.clone();
    let positions = &mut tiny.tensors.get_mut("wpe.weight").unwrap().1;
    for (row, byte) in positions.chunks_mut(WIDTH).zip(text) {
        row.iter_mut().zip(&tokens[*byte as usize * WIDTH..]).for_each(|(x, y)| *x = 1e4 * y);
    }
    let (folder, options) = (tiny.save(), format!("--tokens {}", text.len()));
    let (report, _) = generate(&mut gpt2(&folder, "x", &options));
    assert_eq!(report.token_ids, text.map(u32::from));
    assert_eq!(report.text, "aë€\u{fffd}🦀b\u{fffd}");
    assert_eq!(run(&mut gpt2(&folder, "x", &options)).stdout, (report.text + "\n").as_bytes());
}

#[test]
fn the_text_can_fill_the_context() {
    let options = format!("--tokens {}", POSITIONS - 1);
    let (report, _) = generate(&mut gpt2(Tiny::new().save().path(), "a", &options));
    assert_eq!(report.token_ids.len(), POSITIONS - 1);
    assert_eq!(report.text, text_of(&report.token_ids));
}

#[test]
fn a_closed_output_ends_it_quietly() {
    let folder = Tiny::new().save();
    for options in ["", "--json"] {
        let (_, closed) = io::pipe().unwrap();
        let output = run(gpt2(&folder, "a", options).stdout(closed));
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}
