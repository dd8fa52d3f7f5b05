//! Finding a model's files, in a folder or on Hugging Face.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, process};

use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo};

use crate::error::Result;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";

/// The path of one of `model`'s files. It is downloaded unless it is in a folder or the cache.
pub fn find(model: &Path, file: &str) -> Result<PathBuf> {
    let shown = model.display();
    if model.is_dir() {
        let path = model.join(file);
        if !path.is_file() {
            let needed = format!("{CONFIG}, {TOKENIZER}, and {WEIGHTS} or its shards");
            return Err(format!("{shown} has no file {file}; a model needs {needed}").into());
        }
        return Ok(path);
    }
    if model.exists() {
        return Err(format!("{shown} is a file; give the model's folder").into());
    }
    let name = model.to_str().filter(|name| is_repository(name)).ok_or_else(|| {
        format!("{shown:?} is neither a folder nor a name such as distilbert/distilgpt2")
    })?;
    download(name, file).map_err(|error| {
        format!("{name} is no folder, and its {file} cannot be downloaded: {error}").into()
    })
}

/// The folder, whose weights may be in shards, or else the downloaded file.
pub fn find_weights(model: &Path) -> Result<PathBuf> {
    if model.is_dir() { Ok(model.into()) } else { find(model, WEIGHTS) }
}

fn is_repository(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|first: char| first != '.')
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}

fn download(name: &str, file: &str) -> Result<PathBuf> {
    let cache = Cache::new(std::path::absolute(Cache::from_env().path())?);
    let mut builder = ApiBuilder::from_cache(cache.clone());
    if let Ok(endpoint) = std::env::var("HF_ENDPOINT") {
        builder = builder.with_endpoint(endpoint.trim_end_matches('/').into());
    }
    let repository = builder.build()?.model(name.into());
    match repository.get(file) {
        Err(ApiError::MissingHeader(_)) => {
            download_from_mirror(&repository.url(file), &cache, Repo::model(name.into()), file)
        }
        outcome => Ok(outcome?),
    }
}

/// hf-hub learns a file's commit from a ranged GET, but caching mirrors name it only in their answer
/// to HEAD. This puts the file where hf-hub finds it next time.
fn download_from_mirror(url: &str, cache: &Cache, repo: Repo, file: &str) -> Result<PathBuf> {
    let client = || ureq::builder().try_proxy_from_env(true).timeout_read(Duration::from_secs(300));
    let head = client().redirects(0).build().head(url).call()?;
    let commit = head
        .header("x-repo-commit")
        .filter(|commit| commit.len() == 40 && commit.chars().all(|c| c.is_ascii_hexdigit()))
        .ok_or_else(|| format!("{url} does not name its commit"))?;
    let folder = cache.path().join(repo.folder_name()).join("snapshots").join(commit);
    fs::create_dir_all(&folder)?;

    let mut body = client().build().get(url).call()?.into_reader();
    let (partial, path) = (folder.join(format!("{}.partial", process::id())), folder.join(file));
    let copied = io::copy(&mut body, &mut fs::File::create(&partial)?);
    if let Err(error) = copied.and_then(|_| fs::rename(&partial, &path)) {
        let _ = fs::remove_file(&partial);
        return Err(error.into());
    }
    cache.repo(repo).create_ref(commit)?;
    Ok(path)
}
