//! What can go wrong, and the facts about a peer that errors carry.

use std::time::Duration;
use std::{fmt, io};

use crate::sys::PeerState;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message says what happened and, where there is a remedy, what to do.
///
/// ```
/// use ringshard::{Error, Queue};
///
/// let mut receiver = Queue::named("doc-error").receiver()?;
/// assert!(matches!(receiver.try_recv::<[u8]>(), Err(Error::Empty)));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no room, and the call was not to wait.
    #[error("the ring is full{}", Keeping(*kept))]
    #[non_exhaustive]
    Full {
        /// How many messages the receiver keeps. Nothing behind a kept message can be reused.
        kept: u64,
    },
    /// There is no message, and the call was not to wait.
    #[error("no message is waiting")]
    Empty,
    /// The wait outlasted its timeout.
    #[error("{message}")]
    #[non_exhaustive]
    TimedOut {
        /// What was waited for, and who held it up.
        message: String,
        /// The peer that held it up, if one is attached.
        peer: Option<Box<PeerInfo>>,
    },
    /// Nobody is left at the other end, and everything that was sent has been received.
    #[error("the other end has closed")]
    Closed,
    /// A peer ended without closing. A channel reports each death once, and stays usable.
    #[error("{0} died{of}", of = .0.cause.as_ref().map_or(String::new(), |cause| format!(" of {cause}")))]
    PeerDied(Box<PeerInfo>),
    /// A rank that the call needs has closed, or has given up after a failed call.
    #[error("{message}")]
    #[non_exhaustive]
    PeerLeft {
        /// Which of the two, and what to do.
        message: String,
        /// The rank.
        peer: Box<PeerInfo>,
    },
    /// The wait was cancelled.
    #[error("cancelled")]
    Cancelled,
    /// The message can never fit in the ring.
    #[error(
        "a message of {bytes} bytes cannot fit in a ring of {capacity} bytes\n  \
         it needs a capacity of {needed} bytes; the most is 1 GiB"
    )]
    #[non_exhaustive]
    TooLarge {
        /// The message's size.
        bytes: usize,
        /// The ring's capacity.
        capacity: usize,
        /// The smallest capacity that would hold the message.
        needed: usize,
    },
    /// The next message is not of the type asked for. It stays in the ring.
    #[error("{message}")]
    #[non_exhaustive]
    WrongType {
        /// What happened, and what to do.
        message: String,
    },
    /// The segment exists with another kind, option or message layout; or a group's ranks
    /// disagree.
    #[error("{message}")]
    #[non_exhaustive]
    Mismatch {
        /// What happened, and what to do.
        message: String,
    },
    /// A file has a format version, or a kind, that this release does not know.
    #[error("{message}")]
    #[non_exhaustive]
    Unsupported {
        /// What happened, and what to do.
        message: String,
    },
    /// Every place for this role is taken.
    #[error("{message}")]
    #[non_exhaustive]
    Busy {
        /// What happened, and what to do.
        message: String,
    },
    /// The filesystem cannot hold the segment, or a keyed table another key.
    #[error("{message}")]
    #[non_exhaustive]
    NoSpace {
        /// What happened, and what to do.
        message: String,
    },
    /// A file is not a segment.
    #[error("{message}")]
    #[non_exhaustive]
    Foreign {
        /// What happened, and what to do.
        message: String,
    },
    /// A file is damaged.
    #[error("{message}")]
    #[non_exhaustive]
    Corrupt {
        /// What happened, and what to do.
        message: String,
    },
    /// The segment's file was deleted, so nobody else can reach it.
    #[error("{message}")]
    #[non_exhaustive]
    Removed {
        /// What happened, and what to do.
        message: String,
    },
    /// The handle was inherited through `fork`.
    #[error("this handle belongs to the parent process\n  open it again by name after fork")]
    Forked,
    /// An argument or an input is not acceptable.
    #[error("{0}")]
    Invalid(String),
    /// A shard has cut this worker off, over a frame that it could not apply.
    #[error("{message}")]
    #[non_exhaustive]
    Refused {
        /// What happened, and what to do.
        message: String,
    },
    /// A process that this one started reported an error.
    #[error("{message}")]
    #[non_exhaustive]
    ProcessFailed {
        /// What happened, and what to do.
        message: String,
    },
    /// The operating system refused.
    #[error("cannot {action}: {cause}{}", crate::sys::limits::remedy(cause))]
    #[non_exhaustive]
    Io {
        /// What was tried, such as `open "ticks"`.
        action: String,
        /// The system's answer.
        cause: io::Error,
    },
}

/// The variants are `non_exhaustive`, so other crates can make one only through a public constructor.
macro_rules! constructors {
    ($visibility:vis fn $($name:ident $variant:ident),*) => {$(
        #[doc = concat!("An [`Error::", stringify!($variant), "`]. The message says what happened, and what to do.")]
        #[cfg_attr(not(feature = "shard"), allow(dead_code))]
        $visibility fn $name(message: String) -> Self {
            Self::$variant { message }
        }
    )*};
}

impl Error {
    constructors!(pub fn busy Busy, corrupt Corrupt, mismatch Mismatch, process_failed ProcessFailed);
    constructors!(pub(crate) fn wrong_type WrongType, no_space NoSpace, foreign Foreign, removed Removed, refused Refused);

    /// An [`Error::Unsupported`] for a file that has the version `found`, where this release reads `known`.
    pub fn unsupported(file: impl fmt::Display, found: impl fmt::Debug, known: impl fmt::Display) -> Self {
        let message = format!(
            "{file} has format version {found:?}, and this program reads version {known}\n  upgrade ringshard"
        );
        Self::Unsupported { message }
    }

    /// The error for a wait on `place` that ran out.
    pub(crate) fn waited(
        timeout: Duration,
        awaited: &str,
        place: impl fmt::Display,
        cause: &str,
        peer: Option<PeerInfo>,
    ) -> Self {
        let message = format!("timed out after {timeout:?} waiting for {awaited} on {place}: {cause}");
        Self::TimedOut { message, peer: peer.map(Box::new) }
    }

    /// The process that died, left or held things up, if one is known.
    pub fn peer(&self) -> Option<&PeerInfo> {
        match self {
            Self::PeerDied(peer) | Self::PeerLeft { peer, .. } => Some(peer),
            Self::TimedOut { peer, .. } => peer.as_deref(),
            _ => None,
        }
    }

    /// An [`Error::Io`] that reads "cannot `action`: `cause`".
    pub fn io(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::Io { action: action.into(), cause: cause.into() }
    }
}

/// The end of a sentence about a full ring, if kept messages are the reason.
pub(crate) struct Keeping(pub u64);

impl fmt::Display for Keeping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => Ok(()),
            kept => {
                write!(f, "; the receiver keeps {kept} message(s), and must drop the oldest to free space")
            }
        }
    }
}

/// A process that is, or was, attached to a segment.
///
/// ```
/// use ringshard::Queue;
///
/// let receiver = Queue::named("doc-peer-info").receiver()?;
/// let sender = Queue::named("doc-peer-info").sender()?;
/// assert_eq!(sender.peers()[0].pid, std::process::id());
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerInfo {
    /// What it does there, such as `sender`.
    pub role: String,
    /// Its process id, in its own PID namespace.
    pub pid: u32,
    /// Its process name, or nothing if that is not known.
    pub name: String,
    /// What it was doing when asked.
    pub state: PeerState,
    /// The signal that ended it, which only its parent can know.
    pub cause: Option<String>,
    /// Its rank, in a group.
    pub rank: Option<usize>,
}

impl fmt::Display for PeerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.as_str() {
            "" => write!(f, "{} (pid {})", self.role, self.pid),
            name => write!(f, "{} (pid {}, {name:?})", self.role, self.pid),
        }
    }
}
