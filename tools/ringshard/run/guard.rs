//! The ranks are one process group, so that signals reach their own children too. Its leader is a guard, which kills the
//! group if the launcher dies.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgid};
use ringshard::launch::Scope;

const GUARD_VARIABLE: &str = "RINGSHARD_GUARD";

/// Signals the job's group, and those that any of its ranks has made for itself, as `timeout` does.
fn signal_all(group: Pid, ranks: &[Pid], signal: Signal) {
    for leader in ranks.iter().filter(|rank| getpgid(Some(**rank)) == Ok(**rank)).chain([&group]) {
        let _ = killpg(*leader, signal);
    }
}

/// If this process is a job's guard, does that and never returns. It reads each rank's pid as that starts and as it ends.
pub fn guard_if_child() {
    let Some(scope) = std::env::var_os(GUARD_VARIABLE).and(Scope::inherited()) else { return };
    let _ = SigSet::all().thread_block().map(|()| writeln!(io::stdout()));
    let mut ranks = BTreeSet::new();
    for pid in io::stdin().lines().map_while(|line| line.ok()?.parse().ok().map(Pid::from_raw)) {
        let _ = ranks.remove(&pid) || ranks.insert(pid);
    }
    // The ranks themselves have just been killed, and any group that one made still has its id.
    ranks.into_iter().for_each(|rank| _ = killpg(rank, Signal::SIGKILL));
    scope.wait_for_owner();
    scope.clear_if_orphaned();
    let _ = killpg(Pid::this(), Signal::SIGKILL);
    std::process::exit(1);
}

/// The process group. Dropping it kills all that is in it.
pub struct Guard {
    child: Child,
    /// Those that have not been reaped.
    pub ranks: Vec<Pid>,
}

impl Guard {
    pub fn start(scope: &Scope) -> io::Result<Self> {
        let mut command = crate::own_command();
        scope.assign(command.arg("guard").env(GUARD_VARIABLE, "1").process_group(0), "ringshard.guard", "");
        let mut guard = Self {
            child: command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?,
            ranks: Vec::new(),
        };
        // It says when it has blocked the signals.
        guard.child.stdout.take().expect("it is piped").read_exact(&mut [0]).map(|()| guard)
    }

    /// The id of the process group.
    pub fn group(&self) -> i32 {
        self.child.id() as i32
    }

    /// Notes that a rank has started, or ended.
    pub fn toggle(&mut self, pid: u32) {
        let pid = Pid::from_raw(pid as i32);
        if self.ranks.extract_if(.., |rank| *rank == pid).count() == 0 {
            self.ranks.push(pid);
        }
        let _ =
            self.child.stdin.iter_mut().try_for_each(|input| input.write_all(format!("{pid}\n").as_bytes()));
    }

    /// The guard is not reaped before the end, so no other group can have its id.
    pub fn signal(&self, signal: Signal) {
        signal_all(Pid::from_raw(self.group()), &self.ranks, signal);
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        let _ = self.child.wait();
    }
}
