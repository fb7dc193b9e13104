//! Survivors that agree on who they are, waiting and ringing as `Group::regroup` does.

use std::sync::atomic::Ordering::{Acquire, Release};

use loom::thread;

use super::lockstep::SHEET_BYTES;
use super::{check_asleep, here, new_bell, region};
use crate::ring::accord::Verdict;
use crate::ring::layout::accord::record;
use crate::ring::layout::sheet::BODY;
use crate::ring::{Accord, Bell, Lockstep, Patience, Wait, Waiter};
use crate::sys::Region;

struct Member {
    slot: usize,
    accord: Accord,
    /// A word for each slot, in place of the peer table.
    deaths: Region,
    bell: Bell,
}

fn members<const N: usize>() -> [Member; N] {
    let (accord, deaths, bell) = (region(record(N)), region(8 * N), new_bell());
    std::array::from_fn(|slot| Member {
        slot,
        accord: Accord::new(accord.clone(), slot),
        deaths: deaths.clone(),
        bell: bell.clone(),
    })
}

impl Member {
    fn decide(&self, epoch: u64, slots: &[usize]) -> Option<Verdict> {
        self.accord.decide(epoch, slots, |slot| self.deaths.atomic(8 * slot).load(Acquire) == 1)
    }

    fn regroup(&self, epoch: u64, slots: &[usize], completed: u64) -> Verdict {
        self.accord.declare(epoch, completed);
        self.bell.wake();
        let mut waiter = Waiter::new(self.bell.clone(), Wait::Adaptive, here());
        let verdict = waiter.yield_until(Patience::Endless, |_| Ok(self.decide(epoch, slots)));
        self.bell.wake();
        verdict.unwrap().unwrap()
    }

    /// The ring stands in for the end of a sleep, after which a survivor probes.
    fn die(&self) {
        self.deaths.atomic(8 * self.slot).store(1, Release);
        self.bell.wake();
    }
}

/// The verdict of slots 0 and 1, which have completed 7 and 6 collectives, while slot 2 acts and dies.
fn survive(last_acts: fn(&Member)) -> Verdict {
    let [first, second, victim] = members();
    let dying = thread::spawn(move || {
        last_acts(&victim);
        victim.die();
    });
    let other = thread::spawn(move || second.regroup(1, &[0, 1, 2], 6));
    let verdict = first.regroup(1, &[0, 1, 2], 7);
    assert_eq!(verdict, other.join().unwrap());
    dying.join().unwrap();
    verdict
}

fn assert_is_whole(verdict: &Verdict) {
    assert!(matches!((&verdict.slots[..], verdict.completed), ([0, 1], 6) | ([0, 1, 2], 5)), "{verdict:?}");
}

#[test]
fn a_rank_that_dies_before_declaring_is_left_out() {
    check_asleep(1, || assert_eq!(survive(|_| {}), Verdict { slots: vec![0, 1], completed: 6 }));
}

#[test]
fn a_rank_that_dies_after_declaring_is_in_for_all_or_none() {
    check_asleep(1, || assert_is_whole(&survive(|victim| victim.accord.declare(1, 5))));
}

#[test]
fn a_verdict_outlives_its_author() {
    check_asleep(0, || {
        assert_is_whole(&survive(|victim| {
            victim.accord.declare(1, 5);
            victim.decide(1, &[0, 1, 2]);
        }));
    });
}

#[test]
fn a_verdict_is_read_before_the_next_replaces_it() {
    check_asleep(1, || {
        let run = |member: Member| {
            for epoch in [1, 2] {
                let verdict = member.regroup(epoch, &[0, 1], 10 * epoch + member.slot as u64);
                assert_eq!(verdict, Verdict { slots: vec![0, 1], completed: 10 * epoch });
            }
        };
        let [first, second] = members();
        let other = thread::spawn(move || run(second));
        run(first);
        other.join().unwrap();
    });
}

#[test]
fn a_new_epoch_drafts_only_sheets_that_nobody_reads() {
    check_asleep(2, || {
        let ([first, second], sheets) = (members(), region(4 * SHEET_BYTES));
        let lockstep = |rank, epoch| Lockstep::new(sheets.clone(), SHEET_BYTES, &[0, 1], rank, epoch);
        let [mut writer, mut reader] = [0, 1].map(|rank| lockstep(rank, 0));
        writer.draft(BODY, 8).fill(1);
        [&mut writer, &mut reader].into_iter().for_each(|steps| steps.post([0; 3]));
        let reading = thread::spawn(move || {
            assert!(reader.have_met());
            assert_eq!(reader.read::<u8>(0, BODY, 8), [1; 8]);
            second.regroup(1, &[0, 1], 0);
        });
        first.regroup(1, &[0, 1], 0);
        let mut writer = lockstep(0, 1);
        writer.draft(BODY, 8).fill(2);
        writer.post([0; 3]);
        assert!(!writer.have_met());
        reading.join().unwrap();
    });
}
