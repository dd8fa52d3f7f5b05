//! What `/proc` says about processes.

use std::io;
use std::ops::Range;

use chipfork_shm::stat_field;

fn read_stat(pid: u32) -> Vec<u8> {
    std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default()
}

/// Whether a signal or a debugger has stopped the process.
pub(crate) fn is_stopped(pid: u32) -> bool {
    matches!(stat_field(&read_stat(pid), 3), Some("T" | "t"))
}

/// Whether the process has exited or begun to. Freeing much memory can take it seconds.
pub(crate) fn is_exiting(pid: u32) -> bool {
    let stat = read_stat(pid);
    let bits = |number| stat_field(&stat, number).and_then(|text| text.parse().ok()).unwrap_or(0);
    let (flags, pending_signals): (i64, i64) = (bits(9), bits(31));
    // Linux ends a process by making SIGKILL pending in each thread, whatever the cause.
    flags & i64::from(libc::PF_EXITING | libc::PF_SIGNALED) != 0
        || pending_signals & (1 << (libc::SIGKILL - 1)) != 0
}

/// Whether the process is there, and neither stopped nor exiting.
pub(crate) fn can_run(pid: u32) -> bool {
    !matches!(stat_field(&read_stat(pid), 3), None | Some("T" | "t" | "Z" | "X"))
        && !is_exiting(pid)
}

/// How many more bytes of address space `ulimit -v` lets this process use, if it is set.
pub(crate) fn free_addresses() -> Option<u64> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current?;
    let stat = std::fs::read("/proc/self/stat").unwrap_or_default();
    let mapped = stat_field(&stat, 23).and_then(|text| text.parse().ok()).unwrap_or(0);
    Some(limit.saturating_sub(mapped))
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
