//! One descriptor that becomes readable when a FIFO is written or a timer runs out.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

pub(crate) struct PollDescriptor {
    both: Epoll,
    fifo: Arc<File>,
    timer: TimerFd,
    /// Whether the timer has been started, and not yet been seen to run out.
    is_scheduled: bool,
}

impl PollDescriptor {
    /// It starts out readable. `fifo` must not block.
    pub fn new(fifo: Arc<File>) -> io::Result<Self> {
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        let both = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for descriptor in [fifo.as_fd(), timer.as_fd()] {
            both.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        timer.set(Expiration::OneShot(Duration::from_nanos(1).into()), TimerSetTimeFlags::empty())?;
        Ok(Self { both, fifo, timer, is_scheduled: true })
    }

    /// Makes it unreadable until the next write, or the scheduled time.
    pub fn silence(&mut self) {
        // Both reads fail if there is nothing to read, which is as good.
        let _ = (&*self.fifo).read(&mut [0; 4096]);
        if self.is_scheduled && nix::unistd::read(&self.timer, &mut [0; 8]).is_ok() {
            self.is_scheduled = false;
        }
    }

    /// Makes it readable after `delay`, unless the timer is running already.
    pub fn schedule_if_idle(&mut self, delay: Duration) {
        if !self.is_scheduled {
            self.schedule(delay);
        }
    }

    /// Makes it readable after `delay`, in place of any earlier such time.
    pub fn schedule(&mut self, delay: Duration) {
        self.is_scheduled = true;
        self.timer
            .set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())
            .expect("the timer and its delay are valid");
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.both.0.as_fd()
    }
}
