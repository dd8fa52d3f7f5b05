//! Naming code by its file and its offset there, which are the same in every process.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use chipfork::{Error, Result};
use serde::{Deserialize, Serialize};

/// A place in a mapped file.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Place {
    /// Its device and inode. No other file can take them while this one is mapped, so they tell
    /// one build from another that has replaced it.
    pub(crate) file: String,
    path: Vec<u8>,
    offset: usize,
}

struct Area {
    addresses: Range<usize>,
    is_executable: bool,
    start: Place,
}

fn parse(line: &[u8]) -> Option<Area> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut next = || str::from_utf8(fields.next()?).ok();
    let (addresses, permissions, offset) = (next()?.split_once('-')?, next()?, next()?);
    let (device, inode) = (next()?, next().filter(|inode| *inode != "0")?);
    let path = fields.next()?.trim_ascii_start();
    let hex = |digits| usize::from_str_radix(digits, 16).ok();
    Some(Area {
        addresses: hex(addresses.0)?..hex(addresses.1)?,
        is_executable: permissions.contains('x'),
        start: Place {
            file: format!("{device}:{inode}"),
            path: path.strip_suffix(b" (deleted)").unwrap_or(path).into(),
            offset: hex(offset)?,
        },
    })
}

/// This process's mappings of files.
fn areas() -> Result<Vec<Area>> {
    let maps = std::fs::read("/proc/thread-self/maps")
        .map_err(|cause| Error::system("read /proc/thread-self/maps", cause))?;
    Ok(maps.split(|byte| *byte == b'\n').filter_map(parse).collect())
}

impl Place {
    /// Where the code at `address` comes from.
    pub(crate) fn of(address: usize) -> Result<Self> {
        let holds = |area: &Area| area.is_executable && area.addresses.contains(&address);
        let area = areas()?.into_iter().find(holds).ok_or_else(|| {
            Error::invalid(format!("{address:#x} is no code of a program or shared object"))
        })?;
        Ok(Self { offset: area.start.offset + (address - area.addresses.start), ..area.start })
    }

    /// Its address in this process, if that very file is loaded.
    pub(crate) fn address(&self) -> Result<Option<usize>> {
        let is_ours = |area: &Area| area.is_executable && area.start.file == self.file;
        Ok(areas()?.into_iter().filter(is_ours).find_map(|area| {
            let within = self.offset.checked_sub(area.start.offset)?;
            (within < area.addresses.len()).then(|| area.addresses.start + within)
        }))
    }

    pub(crate) fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path))
    }
}
