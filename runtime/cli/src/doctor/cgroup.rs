//! The limits of this process's control groups, of either version. The tightest ancestor counts.

use std::path::{Path, PathBuf};

/// Version 1 writes "no limit" as the largest multiple of the page size that fits an `i64`.
const UNLIMITED_BYTES: u64 = 1 << 62;

/// The most memory, in bytes.
pub(super) fn memory_limit() -> Option<u64> {
    let limit = |group: PathBuf| {
        let text = read(&group, "memory.max").or_else(|| read(&group, "memory.limit_in_bytes"))?;
        text.trim().parse().ok().filter(|bytes| *bytes < UNLIMITED_BYTES)
    };
    groups("memory").into_iter().filter_map(limit).min()
}

/// The most CPU time, in cores.
pub(super) fn cpu_quota() -> Option<f64> {
    let quota = |group: PathBuf| {
        let first_version =
            || Some(read(&group, "cpu.cfs_quota_us")? + " " + &read(&group, "cpu.cfs_period_us")?);
        let text = read(&group, "cpu.max").or_else(first_version)?;
        // No quota is "max" or -1.
        let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
        Some(numbers.next()?? as f64 / numbers.next()??.max(1) as f64)
    };
    groups("cpu").into_iter().filter_map(quota).min_by(f64::total_cmp)
}

fn read(directory: impl AsRef<Path>, file: &str) -> Option<String> {
    let bytes = std::fs::read(directory.as_ref().join(file)).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

/// The directories of our groups that may have `controller`, and of their visible ancestors.
fn groups(controller: &str) -> Vec<PathBuf> {
    let [memberships, mounts] =
        ["cgroup", "mountinfo"].map(|file| read("/proc/self", file).unwrap_or_default());
    let is_listed = |list: &str| list.split(',').any(|item| item == controller);
    let directories = |mount: &str| {
        let (place, filesystem) = mount.split_once(" - ")?;
        let is_unified = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => true,
            ["cgroup", _, options] if is_listed(options) => false,
            _ => return None,
        };
        let group = memberships.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            (if is_unified { controllers.is_empty() } else { is_listed(controllers) })
                .then_some(Path::new(group))
        })?;
        let mut paths = place.split(' ').skip(3).map(unescape);
        let (root, mount_point) = (paths.next()?, paths.next()?);
        let within = group.strip_prefix(root).ok()?;
        Some(within.ancestors().map(|group| mount_point.join(group)).collect::<Vec<_>>())
    };
    mounts.lines().filter_map(directories).flatten().collect()
}

fn unescape(field: &str) -> PathBuf {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.iter().fold(field.to_owned(), |path, (code, text)| path.replace(code, text)).into()
}
