//! The event count by itself. The protocols' models use it too.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use super::{Deadline, EventCount, Liveness, Poll, Wait, Waiter, WakePollers};
use crate::sys::Origin;
use crate::sys::model::{check, check_asleep, check_without_fences, region};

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

/// Each of two sleepers takes one of two pieces of work, for each of which only one is woken.
#[test]
fn waking_one_at_a_time_strands_no_work() {
    check_asleep(2, || {
        let (event, work) = (EventCount::new(region(8).word(0)).waking_one(true), region(8).word(0));
        let sleepers = [(); 2].map(|()| {
            let (mut waiter, work) =
                (Waiter::new(event.clone(), Wait::Adaptive, Origin::here().unwrap()), work.clone());
            let take = move |_| Ok(work.fetch_update(Relaxed, Relaxed, |pieces| pieces.checked_sub(1)).ok());
            thread::spawn(move || waiter.yield_until(Deadline::Never, take).unwrap())
        });
        for _ in 0..2 {
            work.fetch_add(1, Relaxed);
            event.notify();
        }
        sleepers.into_iter().for_each(|sleeper| _ = sleeper.join().unwrap());
    });
}

#[test]
fn a_sleeper_that_leaves_its_work_passes_the_wake_up_on() {
    check_asleep(2, || {
        let (event, work) = (EventCount::new(region(8).word(0)).waking_one(true), region(8).word(0));
        let sleepers = [Err(()), Ok(())].map(|outcome| {
            let (mut waiter, work) =
                (Waiter::new(event.clone(), Wait::Adaptive, Origin::here().unwrap()), work.clone());
            let take = move |_| match work.load(Relaxed) {
                0 => Ok(None),
                _ => outcome.map(Some).map_err(|()| crate::Error::Closed),
            };
            thread::spawn(move || waiter.yield_until(Deadline::Never, take).is_ok())
        });
        work.store(1, Relaxed);
        event.notify();
        let [refuser, taker] = sleepers;
        assert!(taker.join().unwrap());
        event.wake_all();
        assert!(!refuser.join().unwrap());
    });
}

/// The sleeper heeds a death only in a probe, and no sleep times out.
#[test]
fn the_news_of_a_death_ends_a_sleep_with_a_probe_that_sees_it() {
    check_without_fences(3, || {
        let (liveness, is_dead) = (Arc::new(Liveness::default()), region(8).word(0));
        let event = EventCount::new(region(8).word(0));
        let mut waiter = Waiter::new(event, Wait::Adaptive, Origin::here().unwrap()).hearing(&liveness);
        let marked = is_dead.clone();
        let monitor = thread::spawn(move || {
            marked.store(1, Relaxed);
            liveness.raise();
        });
        let probe = move |poll| Ok((poll == Poll::Probe && is_dead.load(Relaxed) == 1).then_some(()));
        let sleeper = thread::spawn(move || waiter.until(Deadline::Never, probe).map(|_| waiter).unwrap());
        monitor.join().unwrap();
        sleeper.join().unwrap();
    });
}
