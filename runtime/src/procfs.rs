//! What `/proc` says about processes.

use std::io;
use std::ops::Range;

/// Whether a signal or a debugger has stopped the process.
pub(crate) fn is_stopped(pid: u32) -> bool {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The state follows the name, which may hold any byte.
    let after_name = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    matches!(after_name.get(1), Some(b'T' | b't'))
}

/// One line of a process's `maps`.
#[derive(Debug)]
pub(crate) struct Area {
    pub(crate) addresses: Range<usize>,
    /// Such as `rw-s`.
    pub(crate) permissions: String,
    /// The file's device and inode, and the address that its first byte would have.
    pub(crate) source: (String, String, usize),
}

/// The mappings of a process, in the order of their addresses.
pub(crate) fn areas(process: impl std::fmt::Display) -> io::Result<Vec<Area>> {
    let maps = std::fs::read(format!("/proc/{process}/maps"))?;
    Ok(String::from_utf8_lossy(&maps).lines().filter_map(parse_area).collect())
}

fn parse_area(line: &str) -> Option<Area> {
    let number = |text| usize::from_str_radix(text, 16).ok();
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let (addresses, permissions) = (number(start)?..number(end)?, fields.next()?.into());
    let origin = addresses.start.wrapping_sub(number(fields.next()?)?);
    Some(Area {
        addresses,
        permissions,
        source: (fields.next()?.into(), fields.next()?.into(), origin),
    })
}
