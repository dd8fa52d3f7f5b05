//! Errors on their way through `anyhow`, `Box<dyn Error>` and `io::Error`.

use std::io;

use anyhow::Context as _;
use chipfork::{Code, Context, Error};
use chipfork_tests::{Rig, assert_says, failure};

fn full() -> chipfork::Result<()> {
    Err(Error::out_of_memory("the cache", 8, 4, "evict"))
}

#[test]
fn an_error_keeps_its_code_and_facts_inside_another() -> chipfork::Result<()> {
    fn in_anyhow() -> anyhow::Result<()> {
        full().context("reading layer 3").context("loading")
    }
    fn in_box() -> Result<(), Box<dyn std::error::Error>> {
        Ok(full()?)
    }
    fn in_io() -> io::Result<()> {
        Ok(full()?)
    }
    fn in_all() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        Ok(in_io().context("loading")?)
    }
    let rt = Rig::new(1, 0);
    let kernels = [
        (rt.kernel(in_anyhow)?, "loading: reading layer 3: cannot allocate"),
        (rt.kernel(in_box)?, ": cannot allocate"),
        (rt.kernel(in_io)?, ": cannot allocate"),
        (rt.kernel(in_all)?, "loading: cannot allocate"),
    ];
    for (kernel, words) in kernels {
        let error = failure(rt.host(0)?.submit(&kernel, ())?.wait(), Code::OutOfMemory);
        assert_says(&error, &[words, "host worker 0"]);
        assert_eq!(error.to_string().matches("OUT_OF_MEMORY").count(), 1, "{error}");
        assert_eq!(error.facts().requested, Some(8));
    }
    Ok(())
}

#[test]
fn a_rank_that_only_follows_a_failure_is_not_blamed_through_anyhow() -> chipfork::Result<()> {
    fn meet(context: &Context) -> anyhow::Result<()> {
        anyhow::ensure!(context.rank() == 0, "rank 1 gives up");
        context.barrier().context("meeting")
    }
    let rt = Rig::new(0, 2);
    let ranks = rt.group(0..2)?.submit(&rt.kernel(meet)?, [(), ()])?.into_ranks();
    let codes: Vec<_> = ranks.into_iter().map(|rank| rank.wait().unwrap_err().code()).collect();
    assert_eq!(codes, [Code::UpstreamFailed, Code::KernelFailed]);
    Ok(())
}

#[test]
fn an_io_error_converts_both_ways() -> chipfork::Result<()> {
    fn read(path: &str) -> chipfork::Result<Vec<u8>> {
        Ok(std::fs::read(path)?)
    }
    let (rt, folder) = (Rig::new(1, 0), tempfile::tempdir()?);
    let (host, missing) = (rt.host(0)?, folder.path().join("missing").display().to_string());
    let error = failure(host.submit(&rt.kernel(read)?, (&missing,))?.wait(), Code::Io);
    assert_says(&error, &["No such file"]);
    assert_eq!(error.facts().errno, Some(libc::ENOENT));

    let converted = io::Error::from(error.clone());
    assert_eq!(converted.kind(), io::ErrorKind::NotFound);
    assert_eq!(Error::from(converted).facts(), error.facts());
    let late = io::Error::from(Error::new(Code::DeadlineExceeded, "late"));
    assert_eq!(late.kind(), io::ErrorKind::TimedOut);
    failure(Err::<(), _>(Error::from(late)), Code::DeadlineExceeded);

    // A kernel's own `io::Error` is like any other error of its own.
    let plain = rt.kernel(|path: &str| std::fs::read(path))?;
    let error = failure(host.submit(&plain, (&missing,))?.wait(), Code::KernelFailed);
    assert_eq!(error.facts().errno, Some(libc::ENOENT));
    Ok(())
}

/// A plain `impl From<io::Error> for Error` would keep this from compiling.
#[test]
fn a_closures_error_type_is_still_inferred() {
    fn run() -> chipfork::Result<()> {
        (0..2).try_for_each(|_| {
            full()?;
            Ok(())
        })?;
        Ok(())
    }
    failure(run(), Code::OutOfMemory);
}
