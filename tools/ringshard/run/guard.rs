//! The ranks are one process group, so that signals reach their own children too. Its leader is a guard, which kills the
//! group if the launcher dies.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use ringshard::launch::{Scope, run_if_child};
use signal_hook::consts::SIGKILL;

use crate::command::sys;

const ENTRY_POINT: &str = "ringshard.guard";

/// If this process is a job's guard, does that and never returns.
pub fn guard_if_child() {
    run_if_child(ENTRY_POINT, |scope, _| {
        guard(scope);
        Ok(())
    });
}

/// The launcher writes each rank's pid to the guard's input twice: as the rank starts, and as it ends. The input ends
/// only when the launcher dies.
fn guard(scope: &Scope) {
    // The signals that the launcher passes on to the group must not end the guard. The line says that they cannot.
    if sys::block_signals().is_ok() {
        let _ = writeln!(io::stdout());
    }
    let mut ranks = BTreeSet::new();
    for pid in io::stdin().lines().map_while(|line| line.ok()?.parse().ok()) {
        if !ranks.remove(&pid) {
            ranks.insert(pid);
        }
    }
    // The kernel has killed the ranks themselves. Any process group that one of them made still has its pid as its id.
    for rank in ranks {
        let _ = sys::signal_group(rank, SIGKILL);
    }
    scope.wait_for_owner();
    scope.clear_if_orphaned();
    let _ = sys::signal_group(std::process::id(), SIGKILL);
}

/// The process group. Dropping it kills all that is in it.
pub struct Guard {
    child: Child,
    /// The pids of the ranks that have not been reaped.
    ranks: BTreeSet<u32>,
}

impl Guard {
    pub fn start(scope: &Scope) -> io::Result<Self> {
        let mut command = crate::own_command();
        // The argument is for `ps` alone.
        command.arg("guard").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        scope.assign(&mut command, ENTRY_POINT, "");
        let mut guard = Self { child: command.spawn()?, ranks: BTreeSet::new() };
        // The guard writes a line once it has blocked the signals.
        guard.child.stdout.take().expect("it is piped").read_exact(&mut [0])?;
        Ok(guard)
    }

    /// The id of the process group.
    pub fn group(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn has_ranks(&self) -> bool {
        !self.ranks.is_empty()
    }

    pub fn rank_started(&mut self, pid: u32) {
        self.ranks.insert(pid);
        self.tell(pid);
    }

    pub fn rank_ended(&mut self, pid: u32) {
        self.ranks.remove(&pid);
        self.tell(pid);
    }

    fn tell(&mut self, pid: u32) {
        if let Some(input) = &mut self.child.stdin {
            let _ = input.write_all(format!("{pid}\n").as_bytes());
        }
    }

    /// Signals the job's process group, and those that any of its ranks has made for itself, as `timeout` does.
    pub fn signal(&self, signal: i32) {
        for &rank in &self.ranks {
            if sys::is_group_leader(rank) {
                let _ = sys::signal_group(rank, signal);
            }
        }
        // The guard is not reaped before the end, so no other group can have its id.
        let _ = sys::signal_group(self.child.id(), signal);
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.signal(SIGKILL);
        let _ = self.child.wait();
    }
}
