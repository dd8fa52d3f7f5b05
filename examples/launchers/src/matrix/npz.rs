//! Finds a matrix in a `.npz` file, a zip archive of `.npy` files.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};

use rustix::process::{Resource, getrlimit};
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::choice::choose;
use super::error::{Cause, excerpt};
use super::layout::Layout;
use super::npy;
use super::source::Source;

const EXTENSION: &str = ".npy";
/// Deflate cannot shrink data by more: it spends at least 2 bits on 258 bytes.
const BEST_RATIO: u64 = 1032;

type Archive<'a> = ZipArchive<BufReader<&'a File>>;

/// A stored matrix stays where it is. A compressed one is unpacked into a temporary file, so that
/// its rows can be read in any order, in little memory.
pub fn open_matrix(source: Source, name: Option<&str>) -> Result<(Source, Layout), Cause> {
    let mut archive = ZipArchive::new(BufReader::new(source.file())).map_err(invalid)?;
    let (name, layout) = find(&mut archive, name, source.size())?;
    let mut member = archive.by_name(&format!("{name}{EXTENSION}")).map_err(invalid)?;
    let (size, is_stored) = (member.size(), member.compression() == CompressionMethod::Stored);
    let within = |cause: Cause| cause.within("tensor", &name);

    if let Some(start) = member.data_start().filter(|_| is_stored) {
        // Reading to the end compares the checksum.
        copy(&mut member, io::sink(), size).map_err(within)?;
        drop(member);
        return Ok((source, Layout { offset: start + layout.offset, ..layout }));
    }
    let unpacked = temporary_file(size).map_err(within)?;
    copy(&mut member, &unpacked, size).map_err(within)?;
    Ok((Source::new(source.path(), unpacked)?, layout))
}

fn find(archive: &mut Archive, name: Option<&str>, size: u64) -> Result<(String, Layout), Cause> {
    let stems = archive.file_names().filter_map(|file| file.strip_suffix(EXTENSION));
    let mut names: Vec<_> = stems.map(str::to_owned).collect();
    if names.is_empty() {
        return Err(Cause::OtherZip);
    }
    // `numpy.load` takes a name with or without the extension.
    let is_known = |name: &&str| names.iter().any(|known| known == name);
    let name = name.map(|name| {
        name.strip_suffix(EXTENSION)
            .filter(|stem| !is_known(&name) && is_known(stem))
            .unwrap_or(name)
    });
    if let Some(name) = name.filter(is_known) {
        names = vec![name.to_owned()];
    }
    let arrays = names.into_iter().map(|name| {
        let layout = layout(archive, &name, size);
        (name, layout)
    });
    choose(arrays.collect(), name)
}

/// Unpacks only the header. Its offsets count from the start of the member.
fn layout(archive: &mut Archive, name: &str, archive_size: u64) -> Result<Layout, Cause> {
    let member = archive.by_name(&format!("{name}{EXTENSION}")).map_err(invalid)?;
    let (size, packed) = (member.size(), member.compressed_size().min(archive_size));
    if size / BEST_RATIO > packed {
        return Err(damaged(format!("{packed} bytes cannot unpack to the {size} that it claims")));
    }
    let layout = npy::read_header(member, size)?;
    if layout.end() < size {
        return Err(Cause::TrailingBytes { expected: layout.end(), actual: size });
    }
    Ok(layout)
}

/// A file without a name, which is gone when the process ends.
fn temporary_file(needed: u64) -> Result<File, Cause> {
    let file = tempfile::tempfile().map_err(Cause::Unpacking)?;
    let disk = rustix::fs::fstatvfs(&file).map_err(|errno| Cause::Unpacking(errno.into()))?;
    // A file system without a size reports no blocks at all.
    let free = (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize));
    // Writing past `ulimit -f` would kill the process.
    let room = free.into_iter().chain(getrlimit(Resource::Fsize).current).min();
    match room {
        Some(room) if room < needed => Err(Cause::NoRoom { needed, room }),
        _ => Ok(file),
    }
}

/// Copies a member that must have exactly `size` bytes, and stops as soon as it has more.
fn copy(mut member: impl Read, mut target: impl Write, size: u64) -> Result<(), Cause> {
    let (mut buffer, mut left) = (vec![0; 64 << 10], size);
    loop {
        let count = match member.read(&mut buffer) {
            Ok(0) if left == 0 => return Ok(()),
            Ok(count) if (1..=left).contains(&(count as u64)) => count,
            Ok(_) => return Err(damaged(format!("it does not unpack to its stated {size} bytes"))),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => return Err(invalid(error.into())),
        };
        target.write_all(&buffer[..count]).map_err(Cause::Unpacking)?;
        left -= count as u64;
    }
}

fn invalid(error: ZipError) -> Cause {
    match error {
        ZipError::Io(error) if error.raw_os_error().is_some() => Cause::Io(error),
        ZipError::Io(error) => damaged(error.to_string()),
        ZipError::InvalidArchive(problem) => damaged(problem.into_owned()),
        other => Cause::UnsupportedZip { problem: excerpt(&other.to_string()) },
    }
}

fn damaged(problem: String) -> Cause {
    Cause::DamagedZip { problem: excerpt(&problem) }
}
