//! Ranks that take steps together, waiting and ringing as `Group::meet` does.

use loom::thread;

use super::{check, check_asleep, here, new_bell, region};
use crate::ring::layout::sheet::BODY;
use crate::ring::{Bell, Lockstep, Patience, Wait, Waiter};

pub(super) const SHEET_BYTES: usize = BODY + 8;

struct Rank {
    rank: usize,
    size: usize,
    steps: Lockstep,
    waiter: Waiter,
    bell: Bell,
}

impl Rank {
    fn meet(&mut self, heading: [u64; 3]) {
        self.steps.post(heading);
        let met = self.waiter.until(Patience::Endless, |_| Ok(self.steps.have_met().then_some(())));
        met.unwrap().unwrap();
        self.bell.ring();
    }

    /// Shows a number of its own at each step, and checks everyone's.
    fn run(mut self, steps: u8) {
        for step in 0..steps {
            let number = |rank: usize| 1 + 10 * step + rank as u8;
            self.steps.draft(BODY, 8).fill(number(self.rank));
            self.meet([number(self.rank).into(); 3]);
            for other in (0..self.size).filter(|other| *other != self.rank) {
                assert_eq!(self.steps.read::<u8>(other, BODY, 8), [number(other); 8]);
                assert_eq!(self.steps.heading(other), [number(other).into(); 3]);
            }
        }
    }
}

fn march(size: usize, steps: u8) {
    let (sheets, bell, slots) = (region(2 * size * SHEET_BYTES), new_bell(), Vec::from_iter(0..size));
    let rank = |rank| Rank {
        rank,
        size,
        steps: Lockstep::new(sheets.clone(), SHEET_BYTES, &slots, rank, 0),
        waiter: Waiter::new(bell.clone(), Wait::Adaptive, here()),
        bell: bell.clone(),
    };
    let others: Vec<_> = (1..size).map(rank).map(|rank| thread::spawn(move || rank.run(steps))).collect();
    rank(0).run(steps);
    others.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn two_ranks_wake_each_other() {
    check(2, || march(2, 1));
}

#[test]
fn a_sheet_is_drafted_again_only_after_it_was_read() {
    check(0, || march(2, 3));
}

#[test]
fn whoever_sees_three_ranks_met_wakes_the_rest() {
    check_asleep(1, || march(3, 1));
}

#[test]
fn three_ranks_take_several_steps() {
    check_asleep(0, || march(3, 2));
}
