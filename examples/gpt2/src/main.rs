//! Tensor-parallel GPT-2 that outlives a killed chip.

mod checkpoint;
mod config;
mod config_file;
mod error;
mod forward;
mod hub;
mod math;
mod model;
mod pages;
mod recovery;
mod shard;
mod text;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use chipfork::{Cpu, Event, Runtime};
use chipfork_examples::console;
use clap::Parser;
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;

use checkpoint::Checkpoint;
use config_file::ConfigFile;
use error::Result;
use model::{Model, Text};
use shard::Shard;

/// Continues a text with GPT-2, split over CPU chips, even if one of them is killed.
#[derive(Parser)]
#[command(name = "gpt2", version, allow_negative_numbers = true)]
struct Options {
    /// A name on Hugging Face, or a folder with config.json, tokenizer.json, and model.safetensors or its shards
    #[arg(long, value_name = "NAME_OR_FOLDER", default_value = "distilbert/distilgpt2")]
    model: PathBuf,
    /// The text to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The number of tokens to make
    #[arg(long, value_name = "N", default_value_t = 32)]
    tokens: usize,
    /// The number of chips, at most one for each attention head
    #[arg(long, value_name = "C", default_value_t = 2)]
    chips: usize,
    /// Send SIGKILL to this chip's worker, counted from 0
    #[arg(long, value_name = "R", requires = "after_tokens")]
    kill_chip: Option<usize>,
    /// How many tokens are made before that kill
    #[arg(long, value_name = "N", requires = "kill_chip")]
    after_tokens: Option<usize>,
    /// Write each new token's logits to this file, as little-endian float32
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
    /// Record a timeline of all processes in this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print only token_ids, text, tokens_per_second, restarts and weight_bytes_read
    #[arg(long)]
    json: bool,
}

impl Options {
    fn check(&self) -> Result<()> {
        let Self { tokens, chips, .. } = *self;
        let problem = if self.prompt.is_empty() {
            "the prompt is empty; give --prompt some text to continue".to_owned()
        } else if tokens == 0 {
            "--tokens must be at least 1".to_owned()
        } else if chips == 0 {
            "--chips must be at least 1".to_owned()
        } else if let Some(chip) = self.kill_chip.filter(|chip| *chip >= chips) {
            format!("there is no chip {chip} to kill: the chips are 0 to {}", chips - 1)
        } else if let Some(after) = self.after_tokens.filter(|after| *after > tokens) {
            format!("--after-tokens {after} is never reached with --tokens {tokens}")
        } else {
            return Ok(());
        };
        Err(problem.into())
    }
}

#[derive(Default, Serialize)]
struct Report {
    token_ids: Vec<u32>,
    text: String,
    tokens_per_second: f64,
    restarts: u32,
    weight_bytes_read: u64,
}

/// The reader of standard output, such as `head`, has closed the pipe.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
struct ReaderGone;

fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        outcome => Ok(outcome.map_err(|error| format!("cannot print: {error}"))?),
    }
}

/// Kills the `--kill-chip` worker if `made` equals `--after-tokens`. The model is not told.
fn kill_if_due(rt: &Runtime, options: &Options, made: usize) -> Result<()> {
    let Some(index) = options.kill_chip.filter(|_| options.after_tokens == Some(made)) else {
        return Ok(());
    };
    let (chip, mut events) = (rt.chip(index)?, rt.events()?);
    let victim = recovery::retry(|| chip.pid())?;
    match kill_process(Pid::from_raw(victim as i32).ok_or("a worker has no pid")?, Signal::KILL) {
        Ok(()) | Err(rustix::io::Errno::SRCH) => {}
        Err(error) => return Err(format!("cannot kill chip {index}: {error}").into()),
    }
    // No pass follows the last token, so the run would end before this restart is counted.
    if made == options.tokens {
        events.find(|event| matches!(event, Event::Died { pid, .. } if *pid == victim));
    }
    Ok(())
}

fn generate(
    rt: &Runtime,
    shards: &[Shard],
    files: Vec<OsString>,
    options: &Options,
) -> Result<Report> {
    let tokens = text::encode(rt, &options.prompt)?;
    shards[0].config.check_prompt(&tokens, options.tokens)?;
    let (capacity, wants_logits) = (tokens.len() + options.tokens, options.logits.is_some());
    let text = Text { tokens, cached: 0, capacity, wants_logits };
    let (mut model, weight_bytes_read) = Model::load(rt, shards, files, text)?;

    let logits_failed = |error| format!("cannot write the file of --logits: {error}");
    let mut file = options.logits.as_ref().map(File::create).transpose().map_err(logits_failed)?;
    let mut report = Report { weight_bytes_read, ..Report::default() };
    let (mut decoder, mut first_token) = (text::Decoder::default(), None);
    kill_if_due(rt, options, 0)?;
    for made in 1..=options.tokens {
        // The chips run ahead of this loop, but not past the token that the kill is to follow.
        let last = options.after_tokens.filter(|after| made <= *after).unwrap_or(options.tokens);
        let (token, logit, logits) = model.next(last + 1 - made)?;
        if !logit.is_finite() {
            return Err(format!("a logit is {logit}: the model's weights are damaged").into());
        }
        match first_token {
            None => first_token = Some(Instant::now()),
            Some(at) => report.tokens_per_second = (made - 1) as f64 / at.elapsed().as_secs_f64(),
        }
        if let Some(file) = &mut file {
            let bytes: Vec<_> = logits.into_iter().map(f32::to_le_bytes).collect();
            file.write_all(bytes.as_flattened()).map_err(logits_failed)?;
        }
        let text = decoder.push(rt, token, made == options.tokens)?;
        if !options.json {
            print(&text)?;
        }
        report.token_ids.push(token);
        report.text += &text;
        kill_if_due(rt, options, made)?;
    }
    Ok(report)
}

fn run(options: &Options) -> Result<()> {
    options.check()?;
    let config_file = ConfigFile::read(&hub::find(&options.model, hub::CONFIG)?)?;
    let config = config_file.config;
    config.check_chips(options.chips)?;
    let tokenizer = hub::find(&options.model, hub::TOKENIZER)?.into_os_string();
    let checkpoint = Checkpoint::open(&hub::find_weights(&options.model)?)?;
    config_file.check_against(&checkpoint)?;
    let plan = |rank| Shard::plan(config, &checkpoint, rank, options.chips);
    let shards = (0..options.chips).map(plan).collect::<Result<Vec<_>>>()?;

    let (rt, false_starts) = recovery::start(|| {
        let mut builder = Runtime::builder().hosts(1).chips(Cpu, options.chips).streams_per_chip(1);
        if let Some(path) = &options.trace {
            builder = builder.trace(path);
        }
        builder.init_hosts(text::load_tokenizer, tokenizer.clone())
    })?;
    let (report, restarts) =
        (generate(&rt, &shards, checkpoint.files, options), recovery::close(&rt));
    let mut report = report?;
    report.restarts = false_starts + restarts?;

    if options.json {
        return print(&(serde_json::to_string(&report)? + "\n"));
    }
    print("\n")?;
    if report.restarts > 0 {
        console::print_error(format_args!("gpt2: workers restarted: {}", report.restarts));
    }
    Ok(())
}

fn main() -> ExitCode {
    match run(&console::parse_options()) {
        Err(error) if error.is::<ReaderGone>() => ExitCode::SUCCESS,
        outcome => console::exit_status("gpt2", outcome),
    }
}
