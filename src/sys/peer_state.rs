//! What the kernel says that a process is doing.

use std::fmt;

/// What a peer is doing.
///
/// ```
/// assert_eq!(ringshard::PeerState::Stopped.to_string(), "stopped");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerState {
    /// On a core, or ready to be.
    Running,
    /// Blocked in the kernel.
    Sleeping,
    /// Stopped by a signal or a debugger. It keeps its place.
    Stopped,
    /// Alive in another PID namespace, where no more can be seen.
    Alive,
    /// A Java or C program that holds no lock, so nothing is known.
    External,
    /// It ended without closing.
    Dead,
}

impl fmt::Display for PeerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "running",
            Self::Sleeping => "sleeping",
            Self::Stopped => "stopped",
            Self::Alive => "alive",
            Self::External => "external",
            Self::Dead => "dead",
        })
    }
}
