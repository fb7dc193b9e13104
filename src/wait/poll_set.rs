//! A poll set: one descriptor on which any number of waiters wait, at a cost that follows those that are ready.
//!
//! Its members share a wake-up FIFO, to which a waker writes the member's token, and one timer. Either *signals* the
//! member, and it stays signalled until a poll of its own has found nothing and *armed* it again. So a member that is not
//! signalled has nothing to give, or has a wake-up on its way.
//!
//! A waiter that is in several sets, or whose segment is of version 1, has a FIFO to itself. Each set only watches that
//! one, and the waiter drains it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cancel::Flag;
use crate::sys::process::wait_readable;
use crate::sys::{Origin, PollDescriptor};
use crate::{Error, Result};

/// The least that a FIFO holds. One that has this much unread may have refused a token.
const FIFO_BYTES: usize = 4096;

/// What a set and one of its members share. Its atomics order nothing: a signal only makes somebody poll.
pub(crate) struct Entry {
    /// What the set's owner calls the member.
    pub key: usize,
    token: u32,
    signals: AtomicU64,
    /// The count of signals from before the last poll that found nothing.
    armed_at: AtomicU64,
    /// Whether it must stay in this set when the waiter joins another.
    is_lasting: AtomicBool,
    flag: Arc<Flag>,
    /// A task that waits for the next signal.
    #[cfg(feature = "tokio")]
    pub waker: Mutex<Option<std::task::Waker>>,
}

impl Entry {
    pub fn is_signalled(&self) -> bool {
        self.signals.load(Relaxed) != self.armed_at.load(Relaxed)
    }

    pub fn is_cancelled(&self) -> bool {
        self.flag.is_cancelled.load(Relaxed)
    }

    pub fn is_lasting(&self) -> bool {
        self.is_lasting.load(Relaxed)
    }

    /// For an owner that has no more use for it.
    pub fn release(&self) {
        self.is_lasting.store(false, Relaxed);
    }
}

enum Source {
    Shared(Arc<File>),
    Watched(Arc<File>),
}

struct Member {
    entry: Arc<Entry>,
    source: Option<Source>,
    /// Its place among the timers.
    due: Option<Instant>,
}

#[derive(Default)]
struct State {
    /// By token.
    members: Vec<Option<Member>>,
    free_tokens: Vec<u32>,
    /// Each FIFO that the set reads, and how many members use it. There is one unless their filesystems or modes differ.
    shared: Vec<(Arc<File>, usize)>,
    /// How many members have a FIFO to themselves.
    watched: usize,
    timers: BTreeSet<(Instant, u32)>,
    /// When the descriptor's timer runs out. It is never later than the first of `timers`.
    timer_at: Option<Instant>,
    /// Members that have left since the last collection.
    left: Vec<Arc<Entry>>,
}

pub(crate) struct PollSet {
    descriptor: PollDescriptor,
    origin: Origin,
    state: Mutex<State>,
}

// They are consistent whenever their locks are free, and the public handles that hold one are unwind safe.
impl std::panic::RefUnwindSafe for PollSet {}
impl std::panic::RefUnwindSafe for Entry {}

impl PollSet {
    pub fn new() -> Result<Arc<Self>> {
        let made = || {
            Ok(Self { descriptor: PollDescriptor::new()?, origin: Origin::here()?, state: Mutex::default() })
        };
        made().map(Arc::new).map_err(|cause: std::io::Error| Error::io("make a pollable descriptor", cause))
    }

    /// Whether this is the process that made it. A forked child must leave its descriptors alone.
    pub fn is_here(&self) -> bool {
        self.origin.is_here()
    }

    /// Sleeps until there is something to [`collect`](Self::collect), a signal comes, or the time is up.
    pub fn sleep(&self, timeout: Duration) -> Result<()> {
        let slept = wait_readable([self].into_iter(), timeout);
        slept.map(drop).map_err(|cause| Error::io("wait for channels", cause))
    }

    /// Signals each member that has been woken, is due or has left, and calls `each` on it, perhaps more than once.
    pub fn collect(&self, mut each: impl FnMut(&Arc<Entry>)) {
        if !self.is_here() {
            return;
        }
        let state = &mut *self.state.lock();
        let mut signal = |entry: &Arc<Entry>| {
            entry.signals.fetch_add(1, Relaxed);
            each(entry);
        };
        state.left.drain(..).for_each(|entry| signal(&entry));
        let members = &mut state.members;
        let mut signal_token = |token: u32| {
            members.get(token as usize).into_iter().flatten().for_each(|member| signal(&member.entry));
        };
        self.descriptor.take_tags(state.watched, &mut signal_token);
        let mut is_any_lost = false;
        for (fifo, _) in &state.shared {
            is_any_lost |= !drain(fifo, &mut signal_token);
        }
        if is_any_lost {
            members.iter().flatten().for_each(|member| signal(&member.entry));
        }
        let Some(now) = state.timer_at.and_then(|at| Some(Instant::now()).filter(|now| *now >= at)) else {
            return;
        };
        while let Some(&(_, token)) = state.timers.first().filter(|(due, _)| *due <= now) {
            state.timers.pop_first();
            let member = members[token as usize].as_mut().expect("a member takes its timer with it");
            member.due = None;
            signal(&member.entry);
        }
        state.timer_at = state.timers.first().map(|(due, _)| *due);
        self.descriptor.set_timer(state.timer_at.map(|at| at - now));
    }

    #[cfg(feature = "tokio")]
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.state.lock().members.iter().flatten().map(|member| member.entry.clone()).collect()
    }

    fn ring_by(&self, state: &mut State, now: Instant, delay: Duration) {
        if state.timer_at.is_none_or(|at| now + delay < at) {
            state.timer_at = Some(now + delay);
            self.descriptor.set_timer(Some(delay));
        }
    }

    /// Gives a member another source, or none.
    fn set_source(&self, state: &mut State, token: u32, source: Option<Source>) -> Result<()> {
        let member = state.members[token as usize].as_mut().expect("it has not left");
        match member.source.take() {
            Some(Source::Watched(fifo)) => {
                self.descriptor.remove(&fifo);
                state.watched -= 1;
            }
            Some(Source::Shared(fifo)) => state.shared.retain_mut(|(shared, users)| {
                *users -= usize::from(Arc::ptr_eq(shared, &fifo));
                if *users == 0 {
                    self.descriptor.remove(shared);
                }
                *users > 0
            }),
            None => {}
        }
        let failed = |cause| Error::io("watch a wake-up FIFO", cause);
        match &source {
            Some(Source::Watched(fifo)) => {
                self.descriptor.add_tagged(fifo, token).map_err(failed)?;
                state.watched += 1;
            }
            Some(Source::Shared(fifo)) => match state.shared.iter_mut().find(|(it, _)| Arc::ptr_eq(it, fifo))
            {
                Some((_, users)) => *users += 1,
                None => {
                    self.descriptor.add(fifo).map_err(failed)?;
                    state.shared.push((fifo.clone(), 1));
                }
            },
            None => {}
        }
        member.source = source;
        Ok(())
    }
}

impl AsFd for PollSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// Empties a FIFO, and calls `each` on its tokens. Returns whether those are sure to be all that were meant for it.
pub(super) fn drain(mut fifo: &File, mut each: impl FnMut(u32)) -> bool {
    /// A pipe holds 1 MiB at the most, and whoever keeps one full must not hold up its reader for ever.
    const MAX_READS: usize = 256;
    let mut bytes = [0; FIFO_BYTES];
    for reads in 0..MAX_READS {
        // It fails if there is nothing to read.
        let count = fifo.read(&mut bytes).unwrap_or(0);
        if count < FIFO_BYTES {
            let (tokens, rest) = bytes[..count].as_chunks();
            tokens.iter().for_each(|token| each(u32::from_le_bytes(*token)));
            return reads == 0 && rest.is_empty();
        }
    }
    false
}

/// A waiter's place in a set. It starts out signalled, and leaves when it is dropped.
pub(super) struct Membership {
    pub set: Arc<PollSet>,
    pub entry: Arc<Entry>,
    /// The count of signals from before the present poll.
    seen: u64,
}

impl Membership {
    /// Without a key, it is not [lasting](Entry::is_lasting).
    pub fn new(set: &Arc<PollSet>, key: Option<usize>, flag: &Arc<Flag>) -> Self {
        let mut state = set.state.lock();
        let token = state.free_tokens.pop().unwrap_or_else(|| {
            state.members.push(None);
            state.members.len() as u32 - 1
        });
        let entry = Arc::new(Entry {
            key: key.unwrap_or(0),
            token,
            signals: AtomicU64::new(1),
            armed_at: AtomicU64::new(0),
            is_lasting: AtomicBool::new(key.is_some()),
            flag: flag.clone(),
            #[cfg(feature = "tokio")]
            waker: Mutex::default(),
        });
        state.members[token as usize] = Some(Member { entry: entry.clone(), source: None, due: None });
        Self { set: set.clone(), entry, seen: 0 }
    }

    /// Listens to the FIFO that `install` returns, given those of the set and this member's token.
    pub fn share(&self, install: impl FnOnce(&[Arc<File>], u32) -> Result<Arc<File>>) -> Result<()> {
        let state = &mut *self.set.state.lock();
        let fifos = Vec::from_iter(state.shared.iter().map(|(fifo, _)| fifo.clone()));
        let fifo = install(&fifos, self.entry.token)?;
        self.set.set_source(state, self.entry.token, Some(Source::Shared(fifo)))
    }

    /// Listens to a FIFO that the waiter has to itself.
    pub fn watch(&self, fifo: &Arc<File>) -> Result<()> {
        self.set.set_source(&mut self.set.state.lock(), self.entry.token, Some(Source::Watched(fifo.clone())))
    }

    /// Comes before the poll whose finding nothing is followed by [`arm`](Self::arm).
    pub fn prepare(&mut self) {
        self.seen = self.entry.signals.load(Relaxed);
    }

    pub fn arm(&self) {
        self.entry.armed_at.store(self.seen, Relaxed);
    }

    /// Signals it after `delay`. A time that is set already stays, unless this one `replaces` it.
    pub fn schedule(&self, delay: Duration, replaces: bool) {
        let (state, token) = (&mut *self.set.state.lock(), self.entry.token);
        let due = &mut state.members[token as usize].as_mut().expect("it has not left").due;
        if due.is_some() && !replaces {
            return;
        }
        let now = Instant::now();
        if let Some(old) = due.replace(now + delay) {
            state.timers.remove(&(old, token));
        }
        state.timers.insert((now + delay, token));
        self.set.ring_by(state, now, delay);
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if !self.set.is_here() {
            return;
        }
        let (state, token) = (&mut *self.set.state.lock(), self.entry.token);
        let _ = self.set.set_source(state, token, None);
        if let Some(due) = state.members[token as usize].take().and_then(|member| member.due) {
            state.timers.remove(&(due, token));
        }
        state.free_tokens.push(token);
        // An owner that still counts on it must hear that it has gone.
        if self.entry.is_lasting.swap(false, Relaxed) {
            state.left.push(self.entry.clone());
            self.set.ring_by(state, Instant::now(), Duration::ZERO);
        }
    }
}
