//! Tells a child process which entry point to run, and runs it there.
//!
//! The assignment travels in the environment, so that it passes through wrappers such as `sh -c` or `strace`. The
//! child's own children inherit that environment too. So each assignment has a random id, and the first process to
//! accept it holds a host-wide lock of that name for the rest of its life. Any later process finds the lock taken, and
//! knows that the assignment is not for it.

use std::env;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::process::{self, Command};

use super::exit::Exit;
use super::scope::Scope;
use crate::sys::process::lock_name_until_exit;
use crate::{Error, Result};

/// Holds `ID:ENTRY_POINT`.
const ASSIGNMENT_VARIABLE: &str = "RINGSHARD_CHILD";
const ARGUMENTS_VARIABLE: &str = "RINGSHARD_CHILD_ARGUMENTS";

impl Scope {
    /// Makes the process that `command` starts enter [`run_if_child`] at `entry_point`, with this scope and these
    /// `arguments`. Call it anew for each process. Names that start with `ringshard` are reserved.
    pub fn assign(&self, command: &mut Command, entry_point: &str, arguments: &str) {
        let id = RandomState::new().hash_one(0);
        self.pass_to(command);
        command.env(ASSIGNMENT_VARIABLE, format!("{id:016x}:{entry_point}"));
        command.env(ARGUMENTS_VARIABLE, arguments);
    }
}

/// Keeps this process's own assignment from a child that has been given none. The child may outlive this process, and
/// with it the lock.
pub(super) fn withhold_own_assignment(command: &mut Command) {
    let is_assigned = command.get_envs().any(|(name, _)| name == ASSIGNMENT_VARIABLE);
    if !is_assigned {
        command.env_remove(ASSIGNMENT_VARIABLE).env_remove(ARGUMENTS_VARIABLE);
    }
}

/// This process's scope and arguments, if it has been assigned `entry_point` and no other process has accepted that.
fn accept(entry_point: &str) -> Option<(Scope, String)> {
    let assignment = env::var(ASSIGNMENT_VARIABLE).ok()?;
    let (id, assigned) = assignment.split_once(':')?;
    if assigned != entry_point {
        return None;
    }
    let scope = Scope::inherited()?;
    let arguments = env::var(ARGUMENTS_VARIABLE).ok()?;
    match lock_name_until_exit(&format!("ringshard.child.{id}")) {
        Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => None,
        // A sandbox may forbid the lock. The child must run all the same.
        Ok(()) | Err(_) => Some((scope, arguments)),
    }
}

/// If this process was [assigned](Scope::assign) `entry_point`, calls `main` with its scope and its arguments, and
/// exits. Otherwise it returns at once, so a program can call it for each of its entry points, in any order. While
/// the child lives, the processes that it starts do not take its assignment for theirs.
///
/// The exit code is 0 on success, [`Exit::PEER_DIED`] if a peer died or left, and 1 for any other error. An error goes
/// to standard error, and so into the parent's [`Exit`]. If the job's owner has died by then, the job's segments are
/// removed.
///
/// ```standalone_crate
/// use std::{process::Command, time::Duration};
///
/// use ringshard::Error;
/// use ringshard::launch::{Job, run_if_child};
///
/// run_if_child("complain", |_scope, arguments| Err(Error::Invalid(arguments.into())));
///
/// let mut job = Job::new("doc", None)?;
/// let mut command = Command::new("/proc/self/exe");
/// job.scope().assign(&mut command, "complain", "it is cold");
/// job.spawn("helper", command)?;
/// assert_eq!(job.wait(Duration::MAX)?.unwrap().last_words, "it is cold");
/// # Ok::<(), Error>(())
/// ```
pub fn run_if_child(entry_point: &str, main: impl FnOnce(&Scope, &str) -> Result<()>) {
    let Some((scope, arguments)) = accept(entry_point) else { return };
    let Err(error) = main(&scope, &arguments) else { process::exit(0) };
    let _ = writeln!(io::stderr(), "{error}");
    scope.clear_if_orphaned();
    let blames_peer = matches!(error, Error::PeerDied(_) | Error::PeerLeft { .. });
    process::exit(if blames_peer { Exit::PEER_DIED } else { 1 });
}
