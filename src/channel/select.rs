//! Waiting on several channels, or in an event loop.

use std::cell::{Cell, RefCell};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::member::Member;
use crate::wait::{Deadline, PollSet, Waiter};
use crate::{Error, Result};

/// How many quick polls `select` makes before it sleeps: a few microseconds.
const QUICK_POLLS: usize = 512;
/// With more handles than this it is cheaper to ask which have been woken than to poll each.
const MAX_POLLED: usize = 64;
/// How many channels a timeout names.
const MAX_NAMED: usize = 8;

/// What every receiving handle has.
#[allow(missing_debug_implementations, reason = "it cannot be named")]
pub struct Parts<'a> {
    pub(super) waiter: &'a mut Waiter,
    pub(super) member: &'a Member,
}

pub(super) mod sealed {
    pub trait Source {
        fn parts(&mut self) -> super::Parts<'_>;

        /// Consumes no message. Unless it is a quick poll, finding none arms the descriptor.
        fn has_message(&mut self, is_quick: bool) -> crate::Result<bool>;
    }
}

/// A receiving handle that [`select`], epoll or mio can wait for.
///
/// ```
/// use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
/// use ringshard::{Queue, Selectable};
///
/// let queue = Queue::named("doc-selectable");
/// let (mut sender, mut receiver) = (queue.sender()?, queue.receiver()?);
/// std::thread::spawn(move || sender.send(&5_u8));
/// let descriptor = receiver.pollable()?.try_clone_to_owned()?;
/// while !receiver.is_ready() {
///     poll(&mut [PollFd::new(std::os::fd::AsFd::as_fd(&descriptor), PollFlags::POLLIN)], PollTimeout::NONE)?;
/// }
/// assert_eq!(*receiver.try_recv::<u8>()?, 5);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Selectable: sealed::Source {
    /// A descriptor that becomes readable when a message may have come, or a death. Each time, call
    /// `try_recv` until it fails with [`Error::Empty`], which arms the descriptor again. Never read from it.
    ///
    /// It takes three descriptors. Many handles can share a [`Selector`](crate::Selector) instead.
    fn pollable(&mut self) -> Result<BorrowedFd<'_>> {
        self.parts().waiter.pollable()
    }

    /// Whether `try_recv` has a message or an error other than [`Error::Empty`] to give. If not, the
    /// descriptor is armed. There may be nothing all the same: another receiver of a work queue may be quicker, a
    /// request may be withdrawn, and a message may be of a type that is skipped.
    fn is_ready(&mut self) -> bool {
        is_ready(self, false)
    }
}

fn is_ready<S: Selectable + ?Sized>(handle: &mut S, is_quick: bool) -> bool {
    let found = handle.parts().waiter.admit(Deadline::Now).and_then(|()| handle.has_message(is_quick));
    found.unwrap_or_else(|error| {
        handle.parts().waiter.defer(error);
        true
    })
}

/// Waits until one of `handles` [is ready](Selectable::is_ready), and returns its index. Those that are
/// ready take turns. A handle whose other end has closed is always ready, so leave it out from then on.
///
/// Fails with [`Error::TimedOut`], or with [`Error::Cancelled`] if any of the handles is cancelled.
///
/// Each call walks the slice, though it polls only the handles that were woken. A [`Selector`](crate::Selector) does not.
///
/// ```
/// use ringshard::{Queue, select};
///
/// let (orders, prices) = (Queue::named("doc-select-orders"), Queue::named("doc-select-prices"));
/// let (mut order, mut price) = (orders.receiver()?, prices.receiver()?);
/// prices.sender()?.send(&9.5_f64)?;
///
/// assert_eq!(select(&mut [&mut order, &mut price], None)?, 1);
/// assert_eq!(*price.try_recv::<f64>()?, 9.5);
/// # Ok::<(), ringshard::Error>(())
/// ```
pub fn select(handles: &mut [&mut dyn Selectable], timeout: Option<Duration>) -> Result<usize> {
    thread_local!(static TURN: Cell<u64> = const { Cell::new(0) });
    if handles.is_empty() {
        return Err(Error::Invalid("`select` needs a handle to wait for".into()));
    }
    // A scrambled count, so that no pattern of calls can keep favouring one handle.
    TURN.set(TURN.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
    let first = ((u128::from(TURN.get()) * handles.len() as u128) >> 64) as usize;
    let (timeout, started) = (timeout.unwrap_or(Duration::MAX), Instant::now());
    let in_turn = (first..handles.len()).chain(0..first);
    let quick_rounds = if handles.len() > MAX_POLLED { 0 } else { QUICK_POLLS / handles.len() };
    for round in 0..quick_rounds {
        for index in in_turn.clone() {
            // The first round is a full poll if a probe is due, since busy handles may never get further.
            let is_quick = round > 0 || !handles[index].parts().waiter.is_probe_due();
            if is_ready(handles[index], is_quick) {
                return Ok(index);
            }
        }
    }
    let set = own_poll_set()?;
    loop {
        set.collect(|_| {});
        let mut is_cancelled = false;
        for index in in_turn.clone() {
            match handles[index].parts().waiter.entry_in(&set).map(|entry| entry.is_signalled()) {
                Some(false) => continue,
                Some(true) => {}
                // One that is ready needs no FIFO, and a forked one has an error to give.
                None if is_ready(handles[index], false) => return Ok(index),
                None => drop(handles[index].parts().waiter.join(&set, None)?),
            }
            if is_ready(handles[index], false) {
                return Ok(index);
            }
            // After the poll, which may have silenced the canceller's wake-up.
            is_cancelled |= handles[index].parts().waiter.admit(Deadline::Never).is_err();
        }
        if is_cancelled {
            return Err(Error::Cancelled);
        }
        let Some(left) = timeout.checked_sub(started.elapsed()) else { break };
        set.sleep(left)?;
    }
    // A wake-up may still be on its way.
    match in_turn.into_iter().find(|&index| is_ready(handles[index], true)) {
        Some(index) => Ok(index),
        None => Err(Error::waited(timeout, "a message", names(handles), "nothing is unread", None)),
    }
}

/// This thread's poll set. It lasts for as long as a handle is in it.
fn own_poll_set() -> Result<Arc<PollSet>> {
    thread_local!(static SET: RefCell<Weak<PollSet>> = const { RefCell::new(Weak::new()) });
    let known = SET.try_with(|known| known.borrow().upgrade()).ok().flatten();
    let set = known.filter(|set| set.is_here()).map_or_else(PollSet::new, Ok)?;
    // This fails only in the destructor of another thread-local value.
    let _ = SET.try_with(|known| known.replace(Arc::downgrade(&set)));
    Ok(set)
}

fn names(handles: &mut [&mut dyn Selectable]) -> String {
    let others = handles.len().saturating_sub(MAX_NAMED);
    let name = |handle: &mut &mut dyn Selectable| handle.parts().member.channel.segment.place().to_string();
    let named = handles.iter_mut().take(MAX_NAMED).map(name);
    Vec::from_iter(named.chain((others > 0).then(|| format!("{others} more")))).join(" or ")
}
