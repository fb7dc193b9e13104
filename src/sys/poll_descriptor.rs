//! One descriptor that becomes readable when a FIFO is written or a timer runs out.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

pub(crate) struct PollDescriptor {
    both: Epoll,
    fifo: File,
    timer: TimerFd,
}

impl PollDescriptor {
    /// It starts out readable. `fifo` must not block.
    pub fn new(fifo: File) -> io::Result<Self> {
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        let both = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for descriptor in [fifo.as_fd(), timer.as_fd()] {
            both.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        timer.set(Expiration::OneShot(Duration::from_nanos(1).into()), TimerSetTimeFlags::empty())?;
        Ok(Self { both, fifo, timer })
    }

    /// Makes it unreadable until the next write or tick.
    pub fn silence(&self) {
        // Both reads fail if there is nothing to read, which is as good.
        let _ = (&self.fifo).read(&mut [0; 4096]);
        let _ = nix::unistd::read(&self.timer, &mut [0; 8]);
    }

    /// Starts the timer anew, with these first and later periods.
    pub fn schedule(&self, first: Duration, later: Duration) {
        let periods = Expiration::IntervalDelayed(first.into(), later.into());
        self.timer.set(periods, TimerSetTimeFlags::empty()).expect("the timer and its periods are valid");
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.both.0.as_fd()
    }
}
