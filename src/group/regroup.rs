//! Going on without the ranks that are gone.

use super::Group;
use super::layout::{Operation, card};
use crate::Result;
use crate::ring::{Accord, Look, Patience};

/// What the ranks agreed on in [`Group::regroup`], where there is an example.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Regrouped {
    /// The ids of the members that are gone.
    pub lost: Vec<String>,
    /// The rank that each survivor had before, by its new rank.
    pub previous_ranks: Vec<usize>,
    /// The number of collectives that all survivors have completed. Deaths stop them all in the same one. Only if
    /// a rank gave up by itself, as on a timeout, may others have completed one more.
    pub completed: u64,
}

impl Group {
    /// Forms a new group of the ranks that are alive, in their old order. Each of them must call it; those that
    /// are in other calls get an error there. A stopped rank is alive, and is waited for.
    ///
    /// All get the same result, whoever dies meanwhile. A rank that dies just then may still be in the new group,
    /// whose first collective reports it. Messages that were sent and not received are dropped,
    /// and free their room at the next `recv` from that rank. After a timeout,
    /// call it again.
    ///
    /// ```
    /// use ringshard::group::Group;
    ///
    /// let join = |id| Group::named("doc-regroup").id(id).join(2);
    /// let quitter = std::thread::spawn(move || drop(join("quitter")));
    /// let mut group = join("stayer")?;
    /// assert!(group.barrier().is_err());
    /// assert_eq!(group.regroup()?.lost, ["quitter"]);
    /// assert_eq!((group.rank(), group.size()), (0, 1));
    /// group.barrier()?;
    /// # quitter.join().unwrap();
    /// # Ok::<(), ringshard::Error>(())
    /// ```
    pub fn regroup(&mut self) -> Result<Regrouped> {
        self.admit_any()?;
        // Whoever has died already must not be taken in, and another rank may decide as soon as this one declares.
        self.roll.survey(Look::Probe)?;
        let (epoch, slot, (offset, bytes)) =
            (self.roll.epoch + 1, self.roll.peer.slot(), self.roll.geometry.accord());
        let accord = Accord::new(self.roll.segment.region().part(offset, bytes), slot);
        accord.declare(epoch, self.completed);
        self.give_up(Vec::new());

        let Self { roll, waiter, .. } = self;
        roll.show_errand(Some((Operation::Regroup, roll.rank)));
        let verdict = waiter.yield_until(self.patience, |look| {
            roll.survey(look).map(|()| accord.decide(epoch, &roll.slots, |slot| roll.is_gone(slot)))
        });
        roll.show_errand(None);
        let Some(verdict) = verdict? else {
            let Patience::For(timeout) = self.patience else {
                unreachable!("only a timeout ends a wait early")
            };
            let is_late = |rank: &usize| {
                !roll.is_gone(roll.slots[*rank]) && !accord.has_declared(roll.slots[*rank], epoch)
            };
            return Err(roll.timed_out(
                timeout,
                Operation::Regroup,
                &Vec::from_iter((0..roll.slots.len()).filter(is_late)),
            ));
        };
        roll.bell.wake();

        let rank = verdict.slots.iter().position(|one| *one == slot);
        let rank =
            rank.ok_or_else(|| roll.segment.corrupt("the other ranks have taken this one for dead"))?;
        let (previous_ranks, lost): (Vec<_>, Vec<_>) =
            (0..roll.slots.len()).partition(|rank| verdict.slots.contains(&roll.slots[*rank]));
        let ids = |ranks: &[usize]| ranks.iter().map(|rank| roll.ids[*rank].clone()).collect();
        let lost = ids(&lost);
        (roll.ids, roll.slots, roll.rank, roll.epoch) = (ids(&previous_ranks), verdict.slots, rank, epoch);
        roll.show(card::EPOCH, epoch);
        roll.show(card::COMPLETED, verdict.completed);
        (self.steps, self.completed, self.failure) = (roll.lockstep(), verdict.completed, None);
        self.neighbours.clear();
        self.arenas.clear();
        Ok(Regrouped { lost, previous_ranks, completed: self.completed })
    }
}
