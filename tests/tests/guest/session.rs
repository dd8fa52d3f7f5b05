//! Finding every process that a subject has started, orphans too: they share its session.

use chipfork_tests::eventually;
use rustix::process::{Pid, Signal, kill_process};

/// A process that has not exited.
#[derive(Debug)]
pub struct Member {
    pub pid: u32,
    pub parent: u32,
    pub name: String,
    is_stopped: bool,
}

/// The session that a subject leads. Its number cannot be reused until that leader is reaped.
#[derive(Clone, Copy)]
pub struct Session(pub u32);

impl Session {
    pub fn members(self) -> Vec<Member> {
        let entries = std::fs::read_dir("/proc").expect("/proc is mounted").flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter_map(|pid| self.member(pid)).collect()
    }

    fn member(self, pid: u32) -> Option<Member> {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = fields.split(' ').collect();
        let (state, parent, session, threads) = (fields[0], fields[1], fields[3], fields[17]);
        // A process shows as a zombie as soon as its first thread is one.
        let has_exited = matches!(state, "Z" | "X") && matches!(threads, "0" | "1");
        let (parent, is_stopped) = (parent.parse().ok()?, state == "T");
        (session.parse() == Ok(self.0) && !has_exited).then(|| Member {
            pid,
            parent,
            name: name.into(),
            is_stopped,
        })
    }

    pub fn children_of(self, parent: u32) -> Vec<u32> {
        let members = self.members().into_iter();
        members.filter(|member| member.parent == parent).map(|member| member.pid).collect()
    }

    /// Sends `signal` to a member, unless it is gone.
    pub fn signal(self, pid: u32, signal: Signal) {
        if let Some(pid) = self.member(pid).and_then(|_| Pid::from_raw(pid as i32)) {
            let _ = kill_process(pid, signal);
        }
    }

    /// Stops a member, and waits until it has stopped or is gone.
    pub fn stop(self, pid: u32) {
        self.signal(pid, Signal::STOP);
        eventually("it stops", || self.member(pid).is_none_or(|member| member.is_stopped));
    }
}
