//! What a monitor does for one segment.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashSet, HashSetExt};

use crate::segment::Segment;
use crate::segment::layout::{Status, slot};
use crate::sys::robust::Owner;
use crate::sys::thread::Futex;
use crate::sys::{clock, process};

/// How soon to ask again for the lock of a peer whose word is marked. A large process takes a while to unmap.
const DYING_PAUSES: [Duration; 2] = [Duration::from_micros(100), Duration::from_millis(8)];
/// After a change, further ones wait this long for each process, up to the second. Otherwise `n` processes that join
/// together would wake each other `n²` times.
const QUIET_PER_PROCESS: Duration = Duration::from_micros(250);
const LONGEST_QUIET: Duration = Duration::from_millis(16);
/// How late a tick may be before waiters stop relying on the monitor.
const LEASE_SLACK: Duration = Duration::from_secs(2);

/// A file's device and inode. A copy has the same id in its header.
pub(super) type FileId = (u64, u64);

/// One of this process's peers.
pub(super) struct Member {
    pub key: u64,
    pub segment: Arc<Segment>,
    pub slot: usize,
}

/// One pass of a monitor over its segments, and the sleep that they ask for.
pub(super) struct Round<'a> {
    pub now: Instant,
    pub is_tick: bool,
    pub next_tick: Instant,
    pub own_word: u32,
    /// How many processes each segment may watch.
    pub most_watched: usize,
    pub futexes: &'a mut Vec<Futex>,
    pub wake_at: Instant,
}

pub(super) struct Watched {
    pub file: FileId,
    /// Never empty.
    pub members: Vec<Member>,
    /// The table's count of changes as of the last scan, if there has been one; so are the fields below.
    changes: Option<u64>,
    /// A slot of each other process, with its life word, in the ring's order from this one.
    successors: Vec<(usize, u32)>,
    /// How many peers have ever left or died.
    departures: u64,
    /// Whether every peer has a life word.
    are_all_watchable: bool,
    /// While a marked peer still holds its lock, the last pause.
    dying_pause: Option<Duration>,
    quiet_until: Option<Instant>,
}

impl Watched {
    pub fn new(file: FileId, member: Member) -> Self {
        Self {
            file,
            members: vec![member],
            changes: None,
            successors: Vec::new(),
            departures: 0,
            are_all_watchable: false,
            dying_pause: None,
            quiet_until: None,
        }
    }

    pub fn remove(&mut self, key: u64) {
        let Some(index) = self.members.iter().position(|member| member.key == key) else { return };
        let gone = self.members.swap_remove(index).segment;
        if !self.members.iter().any(|member| Arc::ptr_eq(&member.segment, &gone)) {
            gone.liveness.end_lease();
        }
    }

    pub fn end_leases(&self) {
        self.members.iter().for_each(|member| member.segment.liveness.end_lease());
    }

    /// Makes every monitor of the segment scan it.
    pub fn announce(&self) {
        self.members[0].segment.peers.announce();
    }

    /// Catches up with the segment, and adds what to sleep on.
    pub fn review(&mut self, round: &mut Round<'_>) {
        let segment = self.members[0].segment.clone();
        let table = &segment.peers;
        self.quiet_until.take_if(|until| round.now >= *until);
        let has_changed = self.changes != Some(table.changes());
        let mut watched = self.successors.iter().take(round.most_watched);
        let has_word_changed = watched.any(|&(slot, word)| table.life(slot) != Owner::Alive(word));
        if round.is_tick
            || has_word_changed
            || self.dying_pause.is_some()
            || has_changed && self.quiet_until.is_none()
        {
            self.mark_deaths(&segment, round.is_tick);
            let departures = self.departures;
            self.scan(&segment, round.own_word);
            self.tell_members(round, self.departures != departures || round.is_tick && segment.is_unlinked());
            if has_changed {
                let quiet = LONGEST_QUIET.min(QUIET_PER_PROCESS * self.successors.len() as u32);
                self.quiet_until = (!quiet.is_zero()).then(|| round.now + quiet);
            }
        }

        for &(slot, word) in self.successors.iter().take(round.most_watched) {
            round.futexes.push(Futex::new(table.word(slot, slot::LIFE), word));
        }
        match self.quiet_until {
            Some(until) => round.wake_at = round.wake_at.min(until),
            None => round.futexes.push(table.changes_futex(self.changes.unwrap_or(0))),
        }
        if let Some(pause) = self.dying_pause {
            round.wake_at = round.wake_at.min(Instant::now() + pause);
        }
    }

    /// Asks the kernel about each peer whose word is marked. If it cannot be asked, the next round tries again.
    fn mark_deaths(&mut self, segment: &Segment, is_tick: bool) {
        let slots = 0..segment.header.slots();
        let is_attached = |slot| segment.state(slot).status() == Status::Attached;
        let is_marked = |slot| is_attached(slot) && segment.peers.life(slot) == Owner::Died;
        // A word is not marked if its file was copied, or outlived a reboot.
        if let Some(&(next, _)) = self.successors.first().filter(|_| is_tick)
            && is_attached(next)
            && segment.is_locked(next).is_ok_and(|is_locked| !is_locked)
        {
            let _ = segment.probe(&slots);
        }
        let mut is_any_dying = false;
        for slot in segment.used(&slots).filter(|&slot| is_marked(slot)) {
            let _ = segment.probe(&(slot..slot + 1));
            is_any_dying |= is_marked(slot);
        }
        let [shortest, longest] = DYING_PAUSES;
        self.dying_pause =
            is_any_dying.then(|| self.dying_pause.map_or(shortest, |last| longest.min(last + last / 2)));
    }

    fn scan(&mut self, segment: &Segment, own_word: u32) {
        let table = &segment.peers;
        // The count is read first, so that a change during the scan ends the next sleep.
        self.changes = Some(table.changes());
        self.successors.clear();
        self.departures = 0;
        self.are_all_watchable = true;
        let own = (process::pid_namespace(), own_word);
        let mut seen = HashSet::with_capacity(self.successors.capacity());
        let mut predecessors = 0;
        for slot in table.used(&(0..segment.header.slots())) {
            let state = table.state(slot);
            self.departures += u64::from(state.generation().wrapping_sub(state.is_present().into()));
            match (state.status(), table.life(slot)) {
                (Status::External, _) | (Status::Attached, Owner::None) => self.are_all_watchable = false,
                (Status::Attached, Owner::Died) => _ = self.dying_pause.get_or_insert(DYING_PAUSES[0]),
                (Status::Attached, Owner::Alive(word)) => {
                    let owner = (table.identity(slot).pid_namespace, word);
                    match seen.insert(owner) {
                        true if owner == own => predecessors = self.successors.len(),
                        true => self.successors.push((slot, word)),
                        false => {}
                    }
                }
                _ => {}
            }
        }
        self.successors.rotate_left(predecessors);
    }

    fn tell_members(&self, round: &Round<'_>, has_news: bool) {
        if self.are_all_watchable {
            let end = clock::coarse() + round.next_tick.saturating_duration_since(round.now) + LEASE_SLACK;
            self.members.iter().for_each(|member| member.segment.liveness.renew_lease(end));
        } else {
            self.end_leases();
        }
        if has_news {
            self.members.iter().for_each(|member| member.segment.liveness.raise());
        } else if round.is_tick {
            self.members.iter().for_each(|member| member.segment.liveness.wake_stranded_pollers());
        }
    }
}
