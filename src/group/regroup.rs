//! Going on without the ranks that are gone.

use super::Group;
use super::layout::{Operation, control};
use crate::Result;
use crate::protocol::consensus::Consensus;
use crate::wait::Deadline;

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
        self.members.probe()?;
        let epoch = self.members.epoch + 1;
        let slot = self.members.peer.slot();
        let (offset, bytes) = self.members.geometry.consensus();
        let memory = self.members.segment.region().part(offset, bytes);
        let mut consensus = Consensus::declare(memory, &mut self.steps, self.completed);
        self.failure.get_or_insert_default();
        self.members.give_up();

        let Self { members, waiter, .. } = self;
        members.show_operation(Some((Operation::Regroup, members.rank)));
        let decision = waiter.yield_until(self.deadline, |poll| {
            members.check_peers(poll).map(|()| consensus.decide(|slot| members.is_gone(slot)))
        });
        members.show_operation(None);
        let Some(decision) = decision? else {
            let Deadline::After(timeout) = self.deadline else {
                unreachable!("only a timeout ends a wait early")
            };
            let is_late = |rank: &usize| {
                !members.is_gone(members.slots[*rank]) && !consensus.has_declared(members.slots[*rank])
            };
            return Err(members.timed_out(
                timeout,
                Operation::Regroup,
                &Vec::from_iter((0..members.slots.len()).filter(is_late)),
            ));
        };
        members.event.wake_all();

        let rank = decision.slots.iter().position(|one| *one == slot);
        let rank =
            rank.ok_or_else(|| members.segment.corrupt("the other ranks have taken this one for dead"))?;
        let (previous_ranks, lost): (Vec<_>, Vec<_>) =
            (0..members.slots.len()).partition(|rank| decision.slots.contains(&members.slots[*rank]));
        let ids = |ranks: &[usize]| ranks.iter().map(|rank| members.ids[*rank].clone()).collect();
        let lost = ids(&lost);
        members.ids = ids(&previous_ranks);
        members.slots = decision.slots;
        members.rank = rank;
        members.epoch = epoch;
        members.show(control::EPOCH, epoch);
        members.show(control::COMPLETED, decision.completed);
        self.completed = decision.completed;
        self.failure = None;
        self.neighbours.clear();
        self.zero_copy_buffers.clear();
        Ok(Regrouped { lost, previous_ranks, completed: self.completed })
    }
}
