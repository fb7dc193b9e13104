//! A waiter's side of waiting in epoll: the poll sets that it is in, and the FIFO through which they hear of it.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::cancel::Flag;
use super::event_count::WaitKey;
use super::poll_set::{self, Entry, Membership, PollSet};
use crate::Result;

/// Puts one of the given FIFOs, or else a new one, where the wakers look, and tells them the token to write.
type Install = dyn Fn(&[Arc<File>], u32) -> Result<Arc<File>> + Send + Sync;

/// How a waiter gets its wake-up FIFO.
pub(crate) struct WakeFifo {
    /// Whether every waker writes the token.
    pub is_shareable: bool,
    pub install: Box<Install>,
}

// A panic in it leaves nothing half done, and the public handles that hold one are unwind safe.
impl std::panic::UnwindSafe for WakeFifo {}
impl std::panic::RefUnwindSafe for WakeFifo {}

pub(super) struct Polling {
    memberships: Vec<Membership>,
    /// The set behind the handle's own descriptor, of which it is the one member.
    own: Option<Arc<PollSet>>,
    /// Its FIFO, while it has one to itself.
    private_fifo: Option<Arc<File>>,
    /// The key with which it was last armed.
    last_key: Option<WaitKey>,
    wake_fifo: WakeFifo,
}

impl Polling {
    pub fn new(wake_fifo: WakeFifo) -> Self {
        Self { memberships: Vec::new(), own: None, private_fifo: None, last_key: None, wake_fifo }
    }

    pub fn is_in_any_set(&self) -> bool {
        !self.memberships.is_empty()
    }

    pub fn entry_in(&self, set: &Arc<PollSet>) -> Option<&Arc<Entry>> {
        self.memberships.iter().find(|it| Arc::ptr_eq(&it.set, set)).map(|membership| &membership.entry)
    }

    /// Joins `set`, and leaves each in which it is not [lasting](Entry::is_lasting).
    pub fn join(&mut self, set: &Arc<PollSet>, key: Option<usize>, flag: &Arc<Flag>) -> Result<Arc<Entry>> {
        self.memberships.retain(|it| it.entry.is_lasting() && !Arc::ptr_eq(&it.set, set));
        self.last_key = None;
        let install = |fifos: &[Arc<File>], token| {
            (self.wake_fifo.install)(fifos, token).inspect(|fifo| flag.set_route(fifo, token))
        };
        let membership = Membership::new(set, key, flag);
        if self.memberships.is_empty() && self.wake_fifo.is_shareable {
            self.private_fifo = None;
            membership.share(install)?;
        } else if let Some(fifo) = &self.private_fifo {
            membership.watch(fifo)?;
        } else {
            let fifo = self.private_fifo.insert(install(&[], 0)?);
            for earlier in &self.memberships {
                // A wake-up may have gone to the FIFO that it leaves.
                earlier.schedule(Duration::ZERO, true);
                earlier.watch(fifo)?;
            }
            membership.watch(fifo)?;
        }
        // Without a key, the caller is about to poll.
        if key.is_some() {
            membership.schedule(Duration::ZERO, true);
        }
        let entry = membership.entry.clone();
        self.memberships.push(membership);
        Ok(entry)
    }

    /// It starts out readable.
    pub fn own_descriptor(&mut self, flag: &Arc<Flag>) -> Result<BorrowedFd<'_>> {
        if self.own.is_none() {
            let set = PollSet::new()?;
            self.join(&set, Some(0), flag)?;
            self.own = Some(set);
        }
        Ok(self.own.as_deref().expect("just made").as_fd())
    }

    /// Forgets the wake-ups so far. The caller then prepares to poll, and polls.
    pub fn silence(&mut self) {
        self.own.iter().for_each(|set| set.collect(|_| {}));
        self.memberships.iter_mut().for_each(Membership::prepare);
        self.private_fifo.iter().for_each(|fifo| _ = poll_set::drain(fifo, |_| {}));
    }

    /// Returns whether `key` differs from the last.
    pub fn remember(&mut self, key: WaitKey) -> bool {
        self.last_key.replace(key) != Some(key)
    }

    /// For when that poll found nothing.
    pub fn arm(&self) {
        self.memberships.iter().for_each(Membership::arm);
    }

    /// For when it failed or is cancelled, which will be so again. So a set that has it signalled already need not hear.
    pub fn keep_signalled(&self) {
        let armed = self.memberships.iter().filter(|membership| !membership.entry.is_signalled());
        armed.for_each(|membership| membership.schedule(Duration::ZERO, true));
    }

    /// As [`Membership::schedule`], in every set.
    pub fn schedule(&self, delay: Duration, replaces: bool) {
        self.memberships.iter().for_each(|membership| membership.schedule(delay, replaces));
    }
}
