//! The event count by itself. The protocols' models use it too.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use super::{Deadline, EventCount, Wait, Waiter, WakePollers};
use crate::sys::Origin;
use crate::sys::model::{check, check_without_fences, region};

#[test]
fn a_notification_wakes_a_sleeper() {
    check(3, || {
        let (event, work) = (EventCount::new(region(8).word(0)), region(8).word(0));
        let mut waiter = Waiter::new(event.clone(), Wait::Adaptive, Origin::here().unwrap());
        let awaited = work.clone();
        let poll = move |_| Ok((awaited.load(Relaxed) == 1).then_some(()));
        let sleeper = thread::spawn(move || waiter.until(Deadline::Never, poll).unwrap());
        work.store(1, Relaxed);
        event.notify();
        sleeper.join().unwrap();
    });
}

#[test]
fn waking_all_needs_neither_a_fence_nor_a_timeout() {
    check_without_fences(3, || {
        let mut waiter =
            Waiter::new(EventCount::new(region(8).word(0)), Wait::Adaptive, Origin::here().unwrap());
        let canceller = waiter.canceller();
        let sleeper = thread::spawn(move || waiter.until(Deadline::Never, |_| Ok(None::<()>)).unwrap_err());
        canceller.cancel();
        sleeper.join().unwrap();
    });
}

#[test]
fn a_waker_that_finds_a_poller_sees_its_fifo() {
    check_without_fences(3, || {
        let has_fifo = region(8).word(0);
        let seen = has_fifo.clone();

        let event = EventCount::new(region(8).word(0))
            .waking_pollers(Some(WakePollers(Arc::new(move || assert_eq!(seen.load(Relaxed), 1)))));
        let polled = event.clone();
        let poller = thread::spawn(move || {
            has_fifo.store(1, Relaxed);
            polled.prepare_poll();
        });
        thread::spawn(move || event.wake_all()).join().unwrap();
        poller.join().unwrap();
    });
}
