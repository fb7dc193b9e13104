//! A recorder's options.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Recorder;
use super::writer::{Policy, Writer};
use crate::Result;
use crate::channel::follower::Follower;
use crate::segment::Kind;

/// Attaches a [`Recorder`]. The [module](super) has an example.
#[derive(Clone, Debug)]
#[must_use]
pub struct RecorderBuilder {
    name: String,
    folder: Option<PathBuf>,
    kind: Option<Kind>,
    is_lossy: bool,
    keeps_open: bool,
    count: Option<u64>,
    policy: Policy,
}

impl Recorder {
    /// For the queue or the broadcast of this name, which must exist.
    pub fn named(name: impl Into<String>) -> RecorderBuilder {
        let (name, policy) = (name.into(), Policy::default());
        RecorderBuilder {
            name,
            folder: None,
            kind: None,
            is_lossy: false,
            keeps_open: false,
            count: None,
            policy,
        }
    }

    /// For a broadcast, which is created if it is missing. So not even its first message is missed.
    pub fn of_broadcast(name: impl Into<String>) -> RecorderBuilder {
        RecorderBuilder { kind: Some(Kind::Broadcast), ..Self::named(name) }
    }

    /// The same for a queue.
    pub fn of_queue(name: impl Into<String>) -> RecorderBuilder {
        RecorderBuilder { kind: Some(Kind::Queue), ..Self::named(name) }
    }
}

impl RecorderBuilder {
    /// The folder that holds the channel. The default is `$RINGSHARD_DIR`, or else the user's own folder in `/dev/shm`.
    pub fn dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Never holds a sender back, and marks a gap where it falls a ring behind. A channel has any number of such recorders,
    /// and one that is lossless.
    pub fn lossy(self, yes: bool) -> Self {
        Self { is_lossy: yes, ..self }
    }

    /// When the senders have closed, waits for others.
    pub fn keep_open(self, yes: bool) -> Self {
        Self { keeps_open: yes, ..self }
    }

    /// Ends after this many messages.
    pub fn count(self, messages: u64) -> Self {
        Self { count: Some(messages), ..self }
    }

    /// Begins another file when one would grow past this. The default is 256 MiB, or a quarter of [`max_bytes`](Self::max_bytes).
    pub fn file_bytes(mut self, bytes: u64) -> Self {
        self.policy.file_bytes = Some(bytes);
        self
    }

    /// Drops the oldest files, to keep all within this size.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.policy.max_bytes = Some(bytes);
        self
    }

    /// Drops the files whose last message is this old.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.policy.max_age = Some(age);
        self
    }

    /// Syncs what it has written within this time; with zero, each block. By default that is left to the kernel, which loses
    /// nothing unless the host goes down.
    pub fn sync_every(mut self, interval: Duration) -> Self {
        self.policy.sync_interval = Some(interval);
        self
    }

    /// Attaches to the channel, and creates the folder `recording` or goes on with the recording there. From now on a lossless recorder
    /// holds the senders back, so [run](Recorder::run) it.
    ///
    /// A new recording starts with a queue's unread messages, or a broadcast's next.
    pub fn attach(&self, recording: impl AsRef<Path>) -> Result<Recorder> {
        let folder = self.folder.as_deref();
        let kind = self.kind.map_or_else(|| Follower::kind_of(folder, &self.name), Ok)?;
        let mut follower = Follower::open(folder, &self.name, kind)?;
        if !self.is_lossy {
            follower.lock()?;
        }
        let writer = Writer::open(recording.as_ref(), self.policy)?;
        Recorder::new(follower, writer, recording.as_ref(), self.count.unwrap_or(u64::MAX), self.keeps_open)
    }
}
