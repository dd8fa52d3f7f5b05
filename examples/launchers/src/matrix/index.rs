//! A sharded model's `model.safetensors.index.json`, which names each tensor's file.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::error::{Cause, excerpt};
use super::format::{BYTE_ORDER_MARK, Format};
use super::layout::Layout;
use super::safetensors::{self, Tensors};
use super::source::Source;

/// Room for about 500,000 tensors.
const SIZE_LIMIT: u64 = 64 << 20;

#[derive(Deserialize)]
pub struct Index {
    weight_map: BTreeMap<String, String>,
    #[serde(skip)]
    folder: PathBuf,
}

impl Index {
    pub fn read(source: &Source) -> Result<Self, Cause> {
        let invalid = |problem: String| Cause::InvalidIndex { problem: excerpt(&problem) };
        if source.size() > SIZE_LIMIT {
            let size = source.size();
            return Err(invalid(format!("it has {size} bytes, over the limit of {SIZE_LIMIT}")));
        }
        let bytes = source.peek(0, source.size() as usize)?;
        let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
        let mut json = serde_json::Deserializer::from_slice(text);
        let index: Self = serde_path_to_error::deserialize(&mut json)
            .map_err(|error| invalid(error.to_string()))?;
        json.end().map_err(|error| invalid(error.to_string()))?;

        if let Some(shard) = index.weight_map.values().find(|shard| !stays_inside(shard)) {
            return Err(Cause::OutsideFolder.within("shard", shard));
        }
        // Links are not resolved: in Hugging Face's cache, each file links into a folder of blobs.
        let folder = source.path().parent().unwrap_or(Path::new("")).to_owned();
        Ok(Self { folder, ..index })
    }

    /// Reads the header of every shard.
    pub fn tensors(&self) -> Result<Tensors, Cause> {
        let mut names_by_shard = BTreeMap::<&str, Vec<&str>>::new();
        for (name, shard) in &self.weight_map {
            names_by_shard.entry(shard).or_default().push(name);
        }
        let mut tensors = Tensors::new();
        for (shard, names) in names_by_shard {
            tensors.extend(self.open_shard(shard, &names)?.1);
        }
        Ok(tensors)
    }

    /// Given a `name`, this needs only that tensor's shard.
    pub fn open_matrix(&self, name: Option<&str>) -> Result<(Source, Layout), Cause> {
        let name = match name {
            Some(name) if self.weight_map.contains_key(name) => name.to_owned(),
            // This fails. The wrong name matters more than any missing shard.
            Some(_) => safetensors::choose(&self.tensors().unwrap_or_default(), name)?.0,
            None => safetensors::choose(&self.tensors()?, None)?.0,
        };
        let (source, tensors) = self.open_shard(&self.weight_map[&name], &[&name])?;
        Ok((source, safetensors::choose(&tensors, Some(&name))?.1))
    }

    /// Returns the shard, and those of its tensors that have these `names`.
    fn open_shard(&self, shard: &str, names: &[&str]) -> Result<(Source, Tensors), Cause> {
        let open = || {
            let source = Source::open(&self.folder.join(shard))?;
            if Format::detect(&source)? != Format::Safetensors {
                return Err(Cause::NotSafetensors);
            }
            let mut all = safetensors::tensors(&source)?;
            let tensors = names.iter().map(|name| {
                all.remove_entry(*name).ok_or_else(|| Cause::NotInShard { name: excerpt(name) })
            });
            Ok((source, tensors.collect::<Result<_, _>>()?))
        };
        open().map_err(|cause: Cause| cause.within("shard", shard))
    }
}

fn stays_inside(name: &str) -> bool {
    let mut parts = Path::new(name).components();
    parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
