//! Survivors that agree on who they are, waiting and notifying as `Group::regroup` does.

use std::sync::atomic::Ordering::{Acquire, Release};

use loom::thread;

use super::Consensus;
use super::decide::Decision;
use super::layout::record;
use crate::protocol::barrier::Barrier;
use crate::protocol::barrier::layout::BODY;
use crate::protocol::barrier::loom::barriers;
use crate::protocol::spsc::model_ends::{new_event, waiter};
use crate::sys::Region;
use crate::sys::model::{check_asleep, check_without_fences, region};
use crate::wait::{Deadline, EventCount};

struct Member {
    slot: usize,
    steps: Barrier,
    memory: Region,
    /// A word for each slot, in place of the peer table.
    deaths: Region,
    event: EventCount,
}

fn members<const N: usize>() -> [Member; N] {
    let mut barriers = barriers(N).into_iter();
    let (memory, deaths, event) = (region(record(N)), region(8 * N), new_event());
    std::array::from_fn(|slot| Member {
        slot,
        steps: barriers.next().unwrap(),
        memory: memory.clone(),
        deaths: deaths.clone(),
        event: event.clone(),
    })
}

impl Member {
    /// Declares, and polls once if it `decides`.
    fn declare(&mut self, completed: u64, decides: bool) -> Option<Decision> {
        let mut consensus = Consensus::declare(self.memory.clone(), &mut self.steps, completed);
        decides.then(|| consensus.decide(|slot| self.deaths.atomic(8 * slot).load(Acquire) == 1))?
    }

    fn regroup(&mut self, completed: u64) -> Decision {
        let mut consensus = Consensus::declare(self.memory.clone(), &mut self.steps, completed);
        self.event.wake_all();
        let decide = |_| Ok(consensus.decide(|slot| self.deaths.atomic(8 * slot).load(Acquire) == 1));
        let decision = waiter(&self.event).yield_until(Deadline::Never, decide);
        self.event.wake_all();
        decision.unwrap().unwrap()
    }

    /// The wake-up stands in for the end of a sleep, after which a survivor probes.
    fn die(&self) {
        self.deaths.atomic(8 * self.slot).store(1, Release);
        self.event.wake_all();
    }
}

/// The decision of slots 0 and 1, which have completed 7 and 6 collectives, while slot 2 acts and dies.
fn survive(last_acts: fn(&mut Member)) -> Decision {
    let [mut first, mut second, mut victim] = members();
    let dying = thread::spawn(move || {
        last_acts(&mut victim);
        victim.die();
    });
    let other = thread::spawn(move || second.regroup(6));
    let decision = first.regroup(7);
    assert_eq!(decision, other.join().unwrap());
    dying.join().unwrap();
    decision
}

fn assert_is_whole(decision: &Decision) {
    assert!(
        matches!((&decision.slots[..], decision.completed), ([0, 1], 6) | ([0, 1, 2], 5)),
        "{decision:?}"
    );
}

#[test]
fn a_rank_that_dies_before_declaring_is_left_out() {
    check_asleep(1, || assert_eq!(survive(|_| {}), Decision { slots: vec![0, 1], completed: 6 }));
}

#[test]
fn a_rank_that_dies_after_declaring_is_in_for_all_or_none() {
    check_asleep(1, || assert_is_whole(&survive(|victim| drop(victim.declare(5, false)))));
}

#[test]
fn a_decision_outlives_its_author() {
    check_asleep(0, || {
        assert_is_whole(&survive(|victim| {
            victim.declare(5, true);
        }));
    });
}

#[test]
fn a_decision_is_read_before_the_next_replaces_it() {
    check_asleep(1, || {
        let run = |mut member: Member| {
            for epoch in [1, 2] {
                let decision = member.regroup(10 * epoch + member.slot as u64);
                assert_eq!(decision, Decision { slots: vec![0, 1], completed: 10 * epoch });
            }
        };
        let [first, second] = members();
        let other = thread::spawn(move || run(second));
        run(first);
        other.join().unwrap();
    });
}

/// Nobody waits, so that the event count lends no ordering of its own.
#[test]
fn a_new_epoch_fills_only_buffers_that_nobody_reads() {
    check_without_fences(3, || {
        let [mut writer, mut reader] = members();
        writer.steps.outgoing(BODY, 8).fill(1);
        [&mut writer, &mut reader].into_iter().for_each(|member| member.steps.arrive([0; 3]));
        let expected = || Decision { slots: vec![0, 1], completed: 3 };
        let reading = thread::spawn(move || {
            assert!(reader.steps.all_arrived());
            assert_eq!(reader.steps.read::<u8>(0, BODY, 8), [1; 8]);
            assert!(reader.declare(3, true).is_none_or(|decision| decision == expected()));
        });
        let writing = thread::spawn(move || {
            if let Some(decision) = writer.declare(4, true) {
                assert_eq!(decision, expected());
                writer.steps.outgoing(BODY, 8).fill(2);
            }
        });
        [reading, writing].into_iter().for_each(|thread| thread.join().unwrap());
    });
}
