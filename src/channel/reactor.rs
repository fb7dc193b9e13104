//! One poll set for each tokio runtime, and the task that wakes those that wait on its members.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use tokio::net::unix::pipe;
use tokio::runtime::{Handle, Id};

use crate::sys::PerProcess;
use crate::wait::{Deadline, PollSet, Waiter};
use crate::{Error, Result};

/// The sets whose tasks are alive.
static SETS: PerProcess<Mutex<HashMap<Id, Arc<PollSet>>>> = PerProcess::new();

fn failed(cause: io::Error) -> Error {
    Error::io("wait on the tokio runtime", cause)
}

struct Reactor {
    runtime: Id,
    set: Arc<PollSet>,
    /// It is never read: a pipe is only the one kind of owned descriptor that tokio registers without `unsafe`.
    descriptor: pipe::Receiver,
}

impl Reactor {
    /// Ends with its runtime.
    async fn run(self) {
        let mut wakers = Vec::new();
        while self.descriptor.readable().await.is_ok() {
            // This clears the readiness. Collecting comes after, so no event is lost.
            let _ = self.descriptor.try_io(|| Err::<(), _>(ErrorKind::WouldBlock.into()));
            self.set.collect(|entry| wakers.extend(entry.waker.lock().take()));
            wakers.drain(..).for_each(Waker::wake);
        }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        let _ = SETS.get().map(|sets| sets.lock().remove(&self.runtime));
        // Another executor may be polling a future that relied on this runtime.
        let wakers = self.set.entries().into_iter().filter_map(|entry| entry.waker.lock().take());
        wakers.for_each(Waker::wake);
    }
}

fn current_set() -> Result<Arc<PollSet>> {
    let runtime = Handle::current();
    let mut sets = SETS.get().map_err(failed)?.lock();
    if let Some(set) = sets.get(&runtime.id()) {
        return Ok(set.clone());
    }
    let set = PollSet::new()?;
    let descriptor = set.as_fd().try_clone_to_owned().and_then(pipe::Receiver::from_owned_fd_unchecked);
    let reactor =
        Reactor { runtime: runtime.id(), set: set.clone(), descriptor: descriptor.map_err(failed)? };
    sets.insert(runtime.id(), set.clone());
    drop(sets);
    runtime.spawn(reactor.run());
    Ok(set)
}

/// For a waiter whose call has found nothing: returns when that is worth making again.
pub(super) async fn signalled(waiter: &mut Waiter) -> Result<()> {
    waiter.admit(Deadline::Never)?;
    poll_fn(|context| {
        let set = current_set()?;
        let entry = waiter.entry_in(&set).cloned().map_or_else(|| waiter.join(&set, None), Ok)?;
        // The reactor counts a signal and then takes this lock, so one of the two sees the other.
        *entry.waker.lock() = Some(context.waker().clone());
        if entry.is_signalled() { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
}
