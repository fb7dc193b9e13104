//! Waiting on several channels, or in an event loop.

use std::cell::Cell;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::member::Member;

use crate::segment::Awaited;
use crate::sys::process::wait_readable;
use crate::wait::{Deadline, Waiter};
use crate::{Error, Result};

/// Rounds of quick polls before `select` sleeps: a few microseconds.
const QUICK_POLLS: usize = 256;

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
    fn pollable(&mut self) -> Result<BorrowedFd<'_>> {
        let Parts { waiter, member } = self.parts();
        waiter.pollable(|| member.channel.segment.make_wake_fifo(member.peer.slot(), Awaited::Message))
    }

    /// Whether `try_recv` has a message or an error other than [`Error::Empty`] to give. If not, the
    /// descriptor is armed. On a work queue another receiver may still be quicker.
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
    for round in 0.. {
        // The first round is a full poll if a probe is due, since busy handles may never get further.
        for index in (first..handles.len()).chain(0..first) {
            let handle = &mut *handles[index];
            let is_quick = round < QUICK_POLLS && (round > 0 || !handle.parts().waiter.is_probe_due());
            if !is_quick {
                handle.pollable()?;
            }
            if is_ready(handle, is_quick) {
                return Ok(index);
            }
        }
        if round >= QUICK_POLLS {
            handles.iter_mut().try_for_each(|handle| handle.parts().waiter.admit(Deadline::Never))?;
            let Some(left) = timeout.checked_sub(started.elapsed()) else { break };
            let descriptors =
                handles.iter_mut().map(|handle| handle.pollable()).collect::<Result<Vec<_>>>()?;
            wait_readable(descriptors.iter(), left).map_err(|cause| Error::io("wait for channels", cause))?;
        }
    }
    let name = |handle: &mut &mut dyn Selectable| handle.parts().member.channel.segment.place().to_string();
    let names = handles.iter_mut().map(name).collect::<Vec<_>>().join(" or ");
    Err(Error::waited(timeout, "a message", names, "nothing is unread", None))
}
