//! Waiting on any number of channels, at a cost that follows those that are ready.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Selectable, Sender};
use crate::wait::{Entry, PollSet, Waiter};
use crate::{Error, Result};

/// Tells which of many handles may be ready, each by a key that you choose. It takes three descriptors, however many
/// handles it has.
///
/// A key keeps coming back, in turn with the others, until a `try_` call on its handle fails with [`Error::Empty`], or a
/// sender's with [`Error::Full`]. So a handle whose other end has closed must be removed or dropped.
///
/// For epoll or mio it is also a descriptor. Each time that becomes readable, call [`try_wait`](Self::try_wait) until it
/// fails with [`Error::Empty`]. Never read from it.
///
/// ```
/// use ringshard::{Error, Queue, Selector};
///
/// let queues = Vec::from_iter((0..10).map(|index| Queue::named(format!("doc-selector-{index}"))));
/// let mut receivers = queues.iter().map(Queue::receiver).collect::<Result<Vec<_>, _>>()?;
/// let mut selector = Selector::new()?;
/// for (key, receiver) in receivers.iter_mut().enumerate() {
///     selector.add(key, receiver)?;
/// }
/// queues[7].sender()?.send(&9.5_f64)?;
///
/// let (key, price) = loop {
///     let key = selector.wait(None)?;
///     match receivers[key].try_recv::<f64>() {
///         Err(Error::Empty) => {}
///         price => break (key, *price?),
///     }
/// };
/// assert_eq!((key, price), (7, 9.5));
/// # Ok::<(), Error>(())
/// ```
pub struct Selector {
    set: Arc<PollSet>,
    members: HashMap<usize, Member>,
    /// The keys that were signalled when last seen, in the order of their turns.
    queue: VecDeque<usize>,
    /// How many of those have their turn before the set is asked for more.
    turns_left: usize,
}

struct Member {
    entry: Arc<Entry>,
    is_queued: bool,
}

impl Selector {
    /// One with no handles.
    pub fn new() -> Result<Self> {
        Ok(Self { set: PollSet::new()?, members: HashMap::new(), queue: VecDeque::new(), turns_left: 0 })
    }

    /// Watches for a message or a death on `handle`, until it is removed or dropped. This replaces whichever handle had
    /// `key`, and whichever key `handle` had.
    pub fn add(&mut self, key: usize, handle: &mut dyn Selectable) -> Result<()> {
        self.insert(key, handle.parts().waiter)
    }

    /// As [`add`](Self::add), to watch for room.
    pub fn add_sender(&mut self, key: usize, sender: &mut Sender) -> Result<()> {
        self.insert(key, &mut sender.waiter)
    }

    fn insert(&mut self, key: usize, waiter: &mut Waiter) -> Result<()> {
        let entry = waiter.join(&self.set, Some(key))?;
        let member = self.members.entry(key).or_insert(Member { entry: entry.clone(), is_queued: false });
        if !Arc::ptr_eq(&member.entry, &entry) {
            std::mem::replace(&mut member.entry, entry).release();
        }
        Ok(())
    }

    /// Stops watching the handle that has `key`, if one does.
    pub fn remove(&mut self, key: usize) {
        let Some(member) = self.members.remove(&key) else { return };
        member.entry.release();
        if member.is_queued {
            self.queue.retain(|queued| *queued != key);
        }
    }

    /// Waits until a handle may be ready, and returns its key. Fails with [`Error::TimedOut`], or with
    /// [`Error::Cancelled`] whenever it is the turn of a handle that is cancelled.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<usize> {
        let (timeout, mut started) = (timeout.unwrap_or(Duration::MAX), None);
        loop {
            match self.try_wait() {
                Err(Error::Empty) => {}
                key => return key,
            }
            let Some(left) = timeout.checked_sub(started.get_or_insert_with(Instant::now).elapsed()) else {
                let channels = format!("any of {} channel(s)", self.members.len());
                return Err(Error::waited(timeout, "a message or room", channels, "none is ready", None));
            };
            self.set.sleep(left)?;
        }
    }

    /// As [`wait`](Self::wait), but fails with [`Error::Empty`] instead of waiting.
    pub fn try_wait(&mut self) -> Result<usize> {
        if !self.set.is_here() {
            return Err(Error::Forked);
        }
        let turn = self.next_turn().or_else(|| {
            self.collect();
            self.next_turn()
        });
        turn.unwrap_or(Err(Error::Empty))
    }

    fn next_turn(&mut self) -> Option<Result<usize>> {
        while self.turns_left > 0 {
            self.turns_left -= 1;
            let key = self.queue.pop_front()?;
            let Member { entry, is_queued } = self.members.get_mut(&key).expect("a queued key is a member's");
            if !entry.is_lasting() {
                self.members.remove(&key);
            } else if entry.is_signalled() {
                self.queue.push_back(key);
                return Some(if entry.is_cancelled() { Err(Error::Cancelled) } else { Ok(key) });
            } else {
                *is_queued = false;
            }
        }
        None
    }

    fn collect(&mut self) {
        self.set.collect(|entry| {
            if let Some(member) = self.members.get_mut(&entry.key)
                && !std::mem::replace(&mut member.is_queued, true)
            {
                self.queue.push_back(entry.key);
            }
        });
        self.turns_left = self.queue.len();
    }
}

/// For an event loop whose tasks make the calls, and which so wants each key once for each wake-up.
#[cfg(feature = "binding")]
#[doc(hidden)]
impl Selector {
    /// Adds `handle` unless it is there. Returns whether it is armed, so that its next change brings its key.
    pub fn watch(&mut self, key: usize, handle: &mut dyn Selectable) -> Result<bool> {
        self.watch_waiter(key, handle.parts().waiter)
    }

    pub fn watch_sender(&mut self, key: usize, sender: &mut Sender) -> Result<bool> {
        self.watch_waiter(key, &mut sender.waiter)
    }

    fn watch_waiter(&mut self, key: usize, waiter: &mut Waiter) -> Result<bool> {
        match waiter.entry_in(&self.set) {
            Some(entry) => Ok(!entry.is_signalled()),
            None => self.insert(key, waiter).map(|()| false),
        }
    }

    /// The keys of the handles that have been woken or dropped since the last call.
    pub fn take_woken(&mut self) -> Vec<usize> {
        let mut keys = Vec::new();
        self.set.collect(|entry| {
            keys.push(entry.key);
            if self.members.get(&entry.key).is_some_and(|member| !member.entry.is_lasting()) {
                self.members.remove(&entry.key);
            }
        });
        keys
    }
}

impl AsFd for Selector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

impl Drop for Selector {
    fn drop(&mut self) {
        self.members.values().for_each(|member| member.entry.release());
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Selector of {} handle(s)", self.members.len())
    }
}
