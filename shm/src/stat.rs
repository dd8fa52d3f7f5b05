//! Reading `/proc/PID/stat`.

/// A field of a process's `stat`, numbered as in proc_pid_stat(5). The first that works is 3.
pub fn stat_field(stat: &[u8], number: usize) -> Option<&str> {
    // Field 2 is the name in parentheses, which may hold any byte.
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_ascii_whitespace().nth(number - 3)
}
