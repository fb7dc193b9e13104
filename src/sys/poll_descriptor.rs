//! One descriptor that becomes readable when any of its FIFOs is written or its timer runs out.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

const UNTAGGED: u64 = u64::MAX;

pub(crate) struct PollDescriptor {
    all: Epoll,
    timer: TimerFd,
}

impl PollDescriptor {
    pub fn new() -> io::Result<Self> {
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        let all = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        all.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, UNTAGGED))?;
        Ok(Self { all, timer })
    }

    /// Makes it readable for as long as `fifo` is.
    pub fn add(&self, fifo: &File) -> io::Result<()> {
        Ok(self.all.add(fifo, EpollEvent::new(EpollFlags::EPOLLIN, UNTAGGED))?)
    }

    /// Makes it readable from a write to `fifo` until [`take_tags`](Self::take_tags), or until `fifo` is drained.
    pub fn add_tagged(&self, fifo: &File, tag: u32) -> io::Result<()> {
        Ok(self.all.add(fifo, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, tag.into()))?)
    }

    /// Closing is not enough, since a forked child may have a copy.
    pub fn remove(&self, fifo: &File) {
        let _ = self.all.delete(fifo);
    }

    /// Calls `each` with the tag of each FIFO that has been written, of the `tagged` that there are.
    pub fn take_tags(&self, tagged: usize, mut each: impl FnMut(u32)) {
        let mut events = [EpollEvent::empty(); 256];
        // Half of a batch is left for what has no tag, and so comes back in each.
        for _ in 0..tagged.div_ceil(events.len() / 2) {
            let count = self.all.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            events[..count].iter().filter_map(|event| event.data().try_into().ok()).for_each(&mut each);
            if count < events.len() {
                break;
            }
        }
    }

    /// Makes it readable after `delay`, or never. A time that has run out no longer counts.
    pub fn set_timer(&self, delay: Option<Duration>) {
        // The kernel takes zero for never.
        let delay = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1)));
        self.timer
            .set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())
            .expect("the timer and its delay are valid");
    }
}

impl AsFd for PollDescriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.all.0.as_fd()
    }
}
