//! The options that every kind of channel has.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;

use super::layout::{Geometry, MAX_PEERS};
use crate::protocol::spsc::layout::{MAX_CAPACITY, MIN_CAPACITY};
use crate::segment::{Kind, Place};
use crate::wait::Wait;
use crate::{Error, Result};

const DEFAULT_CAPACITY: usize = 1 << 20;
const DEFAULT_PEERS: usize = 128;

/// Which of a sender's messages carry the time of their commit, for [`Received::stamp`](crate::Received::stamp), recordings, and the
/// latencies that `ringshard top` shows. A segment of version 1 has no stamps.
///
/// ```
/// let queue = ringshard::Queue::named("doc-stamps").stamps(ringshard::Stamps::All);
/// queue.sender()?.send(&1_u8)?;
/// assert!(ringshard::Received::age(&queue.receiver()?.recv::<u8>()?).is_some());
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stamps {
    /// None.
    Off,
    /// About one every 10 ms, and each that wakes a receiver. They take no room in the ring.
    #[default]
    Sampled,
    /// Each, for a reading of the clock and 24 bytes of the ring. A work queue and a service only sample.
    All,
}

/// Words one option's value.
type Show = fn(&Geometry) -> String;

/// What is `None` takes the existing channel's value, or the default for a new one.
#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    pub name: String,
    pub folder: Option<PathBuf>,
    pub capacity: Option<usize>,
    pub senders: Option<usize>,
    pub receivers: Option<usize>,
    pub align: Option<usize>,
    pub wait: Wait,
    pub stamps: Stamps,
    pub keep_open: bool,
    pub manual_release: bool,
    pub lock_memory: bool,
    pub group_access: bool,
    pub skips_other_types: bool,
    pub attach_timeout: Option<Duration>,
}

impl Options {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn place(&self) -> Result<Place> {
        Place::new(self.folder.as_deref(), &self.name)
    }

    /// The geometry that these options give a new channel.
    pub fn geometry(&self, kind: Kind) -> Result<Geometry> {
        let capacity = self.capacity.unwrap_or(DEFAULT_CAPACITY);
        if !(1..=MAX_CAPACITY).contains(&capacity) {
            return Err(Error::Invalid(format!(
                "a ring's capacity runs up to 1 GiB, and cannot be {capacity} bytes"
            )));
        }
        if let Some(align) = self.align.filter(|align| !align.is_power_of_two() || *align > 64) {
            return Err(Error::Invalid(format!(
                "payloads can be aligned to a power of two up to 64, not to {align}"
            )));
        }
        let peers = |asked: Option<usize>, only_one: bool| match asked.unwrap_or(if only_one {
            1
        } else {
            DEFAULT_PEERS
        }) {
            count @ 1..=MAX_PEERS => Ok(count),
            count => {
                Err(Error::Invalid(format!("each end of a channel has 1 to {MAX_PEERS} peers, not {count}")))
            }
        };
        Ok(Geometry {
            kind,
            capacity: capacity.next_power_of_two().max(MIN_CAPACITY),
            senders: peers(self.senders, kind == Kind::Broadcast)?,
            receivers: peers(self.receivers, matches!(kind, Kind::Queue | Kind::Service))?,
            has_appendix: true,
            grows: false,
        })
    }

    /// Fails if an option that was given differs from the existing channel's.
    pub fn check(&self, place: &Place, asked: &Geometry, found: &Geometry) -> Result<()> {
        let capacity = |geometry: &Geometry| format!("a capacity of {}", ByteSize(geometry.capacity as u64));
        let senders = |geometry: &Geometry| format!("at most {} {}s", geometry.senders, geometry.roles().0);
        let receivers = |geometry: &Geometry| format!("at most {} receivers", geometry.receivers);
        let options: [(bool, Show); 3] = [
            (self.capacity.is_some(), capacity),
            (self.senders.is_some(), senders),
            (self.receivers.is_some(), receivers),
        ];
        match options.iter().find(|(is_given, show)| *is_given && show(asked) != show(found)) {
            Some((_, show)) => {
                Err(place.mismatch(format_args!("has {}, and was opened with {}", show(found), show(asked))))
            }
            None => Ok(()),
        }
    }
}

/// The builder methods of a struct with an `options` field.
macro_rules! option_methods {
    () => {
        /// The folder that holds the channel. The default is `$RINGSHARD_DIR`, or else the user's own
        /// folder in `/dev/shm`.
        pub fn dir(mut self, folder: impl Into<std::path::PathBuf>) -> Self {
            self.options.folder = Some(folder.into());
            self
        }

        /// The bytes in each ring, rounded up to a power of two from 4 KiB to 1 GiB. The largest
        /// message is 128 bytes smaller. The default is the existing channel's, or 1 MiB. A receiver that comes
        /// first and names none leaves the choice to the first sender.
        pub fn capacity(mut self, bytes: usize) -> Self {
            self.options.capacity = Some(bytes);
            self
        }

        /// Aligns each payload that this handle sends to a power of two up to 64. By default it has
        /// its type's alignment, and at least 8.
        pub fn align(mut self, bytes: usize) -> Self {
            self.options.align = Some(bytes);
            self
        }

        /// How this handle waits.
        pub fn wait(mut self, wait: $crate::Wait) -> Self {
            self.options.wait = wait;
            self
        }

        /// Which messages this handle stamps as it sends them.
        pub fn stamps(mut self, stamps: $crate::Stamps) -> Self {
            self.options.stamps = stamps;
            self
        }

        /// When nobody is left at the other end, wait for a newcomer instead of failing with
        /// [`Error::Closed`](crate::Error::Closed). Each death is still reported, once.
        pub fn keep_open(mut self, yes: bool) -> Self {
            self.options.keep_open = yes;
            self
        }

        /// If every place for its role is taken, waits this long for one, and then fails with
        /// [`Error::TimedOut`](crate::Error::TimedOut). The place of a peer that is dying is always waited for.
        pub fn attach_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.options.attach_timeout = Some(timeout);
            self
        }

        /// Makes a receiver or a server drop each message of another type than the one that it asks for, instead of failing
        /// with [`Error::WrongType`](crate::Error::WrongType). A work queue's receiver leaves it to the others.
        pub fn skip_other_types(mut self, yes: bool) -> Self {
            self.options.skips_other_types = yes;
            self
        }

        /// Keeps this handle's rings out of swap. `ulimit -l` must allow it.
        pub fn lock_memory(mut self, yes: bool) -> Self {
            self.options.lock_memory = yes;
            self
        }

        /// If this handle creates the channel, lets the file's group use it too. Put it in a folder
        /// that has that group and the set-group-ID bit.
        pub fn group_access(mut self, yes: bool) -> Self {
            self.options.group_access = yes;
            self
        }
    };
}
pub(super) use option_methods;
