//! Ranks that take steps together, waiting and notifying as `Group::synchronise` does.

use loom::thread;

use super::layout::{BODY, FIRST_LINE};
use super::{Barrier, BarrierMemory, OwnPart, ZeroCopyBuffer};
use crate::protocol::spsc::model_ends::{new_event, waiter};
use crate::segment::SlotToken;
use crate::sys::Origin;
use crate::sys::model::{check, check_asleep, region};
use crate::wait::{Deadline, EventCount, Waiter};

/// A word in the first line, and one in the part that a pair swaps.
const STEP_BUFFER_BYTES: usize = FIRST_LINE + 8;

pub fn barriers(size: usize) -> Vec<Barrier> {
    let (step_buffers, pair_buffers) = (region(2 * size * STEP_BUFFER_BYTES), region(size * size * 8));
    let memory = || BarrierMemory {
        slots: size,
        step_buffers: step_buffers.clone(),
        pair_buffers: pair_buffers.clone(),
    };
    (0..size).map(|slot| Barrier::new(&SlotToken::for_model(slot), memory())).collect()
}

struct Rank {
    rank: usize,
    size: usize,
    steps: Barrier,
    waiter: Waiter,
    event: EventCount,
}

/// What a rank writes in a step.
fn number(step: u8, rank: usize) -> u8 {
    1 + 10 * step + rank as u8
}

impl Rank {
    fn synchronise(&mut self, header: [u64; 3]) {
        self.steps.arrive(header);
        self.waiter.until(Deadline::Never, |_| Ok(self.steps.all_arrived().then_some(()))).unwrap().unwrap();
        self.event.notify();
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size).filter(move |other| *other != rank)
    }

    fn use_step_buffers(mut self, offset: usize, steps: u8) {
        for step in 0..steps {
            self.steps.outgoing(offset, 8).fill(number(step, self.rank));
            self.synchronise([number(step, self.rank).into(); 3]);
            for other in self.others() {
                assert_eq!(self.steps.read::<u8>(other, offset, 8), [number(step, other); 8]);
                assert_eq!(self.steps.header(other), [number(step, other).into(); 3]);
            }
        }
    }

    fn use_pair_buffers(mut self, steps: u8) {
        for step in 0..steps {
            self.others().for_each(|other| self.steps.outgoing_to(other, 0, 8).fill(number(step, self.rank)));
            self.synchronise([0; 3]);
            for other in self.others() {
                assert_eq!(self.steps.read_from::<u8>(other, 0, 8), [number(step, other); 8]);
            }
        }
    }

    /// As an all-reduce does: each of two ranks adds up its own word of both parts, and writes the sum to both.
    fn use_zero_copy_buffer(mut self, mut shared: ZeroCopyBuffer, mut part: OwnPart) {
        let (other, share) = (1 - self.rank, 8 * self.rank..8 * self.rank + 8);
        part.bytes_mut().fill(number(0, self.rank));
        let lent = part.bytes_mut();
        self.synchronise([0; 3]);
        let sum = lent[share.start] + shared.read(&self.steps, other, share.clone())[0];
        lent[share.clone()].fill(sum);
        shared.write(&self.steps, other, share.start, &[sum; 8]);
        self.synchronise([0; 3]);
        assert_eq!(part.bytes_mut(), [number(0, 0) + number(0, 1); 16]);
    }
}

fn ranks(size: usize) -> impl Iterator<Item = Rank> {
    let event = new_event();
    let rank = move |(rank, steps)| Rank { rank, size, steps, waiter: waiter(&event), event: event.clone() };
    barriers(size).into_iter().enumerate().map(rank)
}

fn run<T: Send + 'static>(ranks: impl Iterator<Item = T>, each: fn(T)) {
    let mut ranks = Vec::from_iter(ranks).into_iter();
    let first = ranks.next().unwrap();
    let others: Vec<_> = ranks.map(|rank| thread::spawn(move || each(rank))).collect();
    each(first);
    others.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn two_ranks_wake_each_other() {
    check(2, || run(ranks(2), |rank| rank.use_step_buffers(BODY, 1)));
}

#[test]
fn a_step_buffer_is_filled_again_only_after_it_was_read() {
    check(0, || run(ranks(2), |rank| rank.use_step_buffers(BODY, 3)));
}

#[test]
fn two_ranks_swap_their_step_buffers() {
    check_asleep(0, || run(ranks(2), |rank| rank.use_step_buffers(FIRST_LINE, 4)));
}

#[test]
fn whoever_sees_three_ranks_arrived_wakes_the_rest() {
    check_asleep(1, || run(ranks(3), |rank| rank.use_step_buffers(BODY, 1)));
}

#[test]
fn three_ranks_take_several_steps() {
    check_asleep(0, || run(ranks(3), |rank| rank.use_step_buffers(BODY, 2)));
}

#[test]
fn a_pair_buffer_has_one_holder_in_each_step() {
    check_asleep(1, || run(ranks(2), |rank| rank.use_pair_buffers(3)));
    check_asleep(0, || run(ranks(3), |rank| rank.use_pair_buffers(2)));
}

#[test]
fn a_lent_part_is_reached_only_between_two_steps() {
    check_asleep(2, || {
        let (parts, dropped) = (vec![region(16), region(16)], region(8).word(0));
        let lend = |rank: Rank| {
            let origin = Origin::here().unwrap();
            // SAFETY: each part is a mapping of its own, and the model's threads stand for processes.
            (unsafe { ZeroCopyBuffer::from_parts(parts.clone(), rank.rank, dropped.clone(), origin) }, rank)
        };
        run(ranks(2).map(lend), |((shared, part), rank)| rank.use_zero_copy_buffer(shared, part));
    });
}
