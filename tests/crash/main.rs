//! Kills and stops senders and receivers at random moments, on the smallest rings. Each process keeps
//! a journal of what it sent or received, and the journals are compared after each round.
//!
//! `RINGSHARD_KILLS` sets the number of kills across the kinds. `RINGSHARD_SEED` repeats a run's
//! choices, though not its timing.

mod actors;
#[path = "../common/mod.rs"]
mod common;
mod records;
mod tally;

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, thread};

use actors::{MAX_MESSAGES, receive, send};
use common::ends::Kind;
use common::journal::Journal;
use common::{DEADLINE, Process};
use records::*;
use tally::Tally;

common::roles!(send, receive);

const DEFAULT_KILLS: u64 = 500;
const KILLS_PER_ROUND: u64 = 20;

const SENDERS: usize = 0;
const RECEIVERS: usize = 1;

/// A process, its end, and its place among that end's journals.
struct Peer(Process, usize, usize);

/// One channel, and all who have used it.
struct Round<'a> {
    kind: Kind,
    fault: &'a str,
    random: &'a mut Random,
    peers: Vec<Peer>,
    journals: [Vec<Journal>; 2],
    folder: tempfile::TempDir,
}

impl Round<'_> {
    fn spawn(&mut self, end: usize) -> Peer {
        let (id, folder) = (self.journals[end].len(), self.folder.path().to_str().unwrap());
        let (kind, path) = (format!("{:?}", self.kind), format!("{folder}/journal-{end}-{id}"));
        self.journals[end].push(Journal::open(Path::new(&path)));
        let args = [&kind, folder, &path, &id.to_string(), &self.random.next().to_string(), self.fault];
        Peer(
            if end == SENDERS { Process::spawn(send, &args) } else { Process::spawn(receive, &args) },
            end,
            id,
        )
    }

    /// The journals of an end's live peers.
    fn live(&self, end: usize) -> impl Iterator<Item = &Journal> {
        self.peers.iter().filter(move |peer| peer.1 == end).map(|peer| &self.journals[peer.1][peer.2])
    }

    /// Returns nothing if it never comes true.
    fn wait(&self, is_so: impl Fn() -> bool) -> Option<()> {
        let deadline =
            Instant::now() + if self.fault == "hang" { Duration::from_millis(200) } else { DEADLINE };
        while !is_so() {
            (Instant::now() < deadline).then(|| thread::sleep(Duration::from_micros(200)))?;
        }
        Some(())
    }

    fn join(&mut self, end: usize) -> Option<()> {
        let peer = self.spawn(end);
        self.peers.push(peer);
        self.wait(|| self.live(end).all(|journal| journal.get(ATTACHED) == 1))
    }

    /// Waits until each sender has gone round its ring, so that the next kill cannot hide a hang.
    fn await_progress(&self) -> Option<()> {
        let goal = |journal: &Journal| (journal.get(COUNT) + 200).min(MAX_MESSAGES);
        let goals: Vec<u64> = self.live(SENDERS).map(goal).collect();
        self.wait(|| self.live(SENDERS).zip(&goals).all(|(journal, &goal)| journal.get(COUNT) >= goal))
    }

    /// Returns nothing if something hangs.
    fn play(&mut self, kills: u64, tally: &mut Tally) -> Option<()> {
        let receivers = if matches!(self.kind, Kind::Queue | Kind::Service) { 1 } else { 3 };
        (0..receivers).try_for_each(|_| self.join(RECEIVERS))?;
        (0..if self.kind.is_broadcast() { 1 } else { 2 }).try_for_each(|_| self.join(SENDERS))?;
        self.await_progress()?;
        let goal = tally.kills + kills;
        while tally.kills < goal {
            self.random.pause(2000);
            let end = self.random.below(2) as usize;
            let of_end: Vec<usize> =
                (0..self.peers.len()).filter(|&index| self.peers[index].1 == end).collect();
            let victim = of_end[self.random.below(of_end.len() as u64) as usize];
            // A stopped peer sleeps through another's death and replacement, or is itself the one.
            let stopped = self.random.below(2 * self.peers.len() as u64) as usize;
            if let Some(peer) = self.peers.get(stopped) {
                peer.0.stop();
                tally.stops += 1;
                self.random.pause(2000);
            }
            let stopped = self.peers.get(stopped).map(|peer| peer.0.pid());
            self.peers.remove(victim).0.kill();
            tally.kills += 1;
            // Sometimes the others have time to find it out by themselves.
            if self.random.below(8) == 0 {
                self.random.pause(30_000);
            }
            // Sometimes the successor dies while it attaches.
            if tally.kills < goal && self.random.below(4) == 0 {
                let successor = self.spawn(end);
                self.random.pause(500);
                successor.0.kill();
                tally.kills += 1;
            }
            self.join(end)?;
            self.random.pause(1000);
            self.peers.iter().filter(|peer| Some(peer.0.pid()) == stopped).for_each(|peer| peer.0.resume());
            if self.random.below(2) == 0 {
                self.await_progress()?;
            }
        }
        [SENDERS, RECEIVERS].into_iter().try_for_each(|end| {
            self.live(end).for_each(|journal| journal.set(FINISH, 1));
            self.wait(|| self.live(end).all(|journal| journal.get(FINISHED) == 1))
        })
    }

    fn check(&self, tally: &mut Tally) {
        let [senders, receivers] = &self.journals;
        // A sender may be killed between a commit and its count.
        let mut sent: Vec<u64> = senders.iter().map(|journal| journal.get(COUNT)).collect();
        for delivery in receivers.iter().flat_map(Journal::deliveries) {
            tally.deliveries += 1;
            sent[delivery.sender] = sent[delivery.sender].max(delivery.sequence + 1);
        }
        tally.torn += senders.iter().chain(receivers).map(|journal| journal.get(TORN)).sum::<u64>();
        // Each server but the first may repeat one reply.
        let repeats: u64 = senders.iter().map(|journal| journal.get(REPEATS)).sum();
        tally.duplicated += repeats.saturating_sub(receivers.len() as u64 - 1);
        if self.kind.is_broadcast() {
            tally.check_broadcast(&sent, receivers);
        } else {
            tally.check_queue(self.kind, &sent, receivers);
        }
    }
}

fn round(kind: Kind, kills: u64, fault: &str, random: &mut Random, tally: &mut Tally) {
    let (journals, folder) = (Default::default(), common::folder());
    let mut round = Round { kind, fault, random, peers: Vec::new(), journals, folder };
    tally.hung += u64::from(round.play(kills, tally).is_none());
    round.peers.clear();
    round.check(tally);
}

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn survives(kind: Kind) {
    let seed = setting("RINGSHARD_SEED").unwrap_or_else(|| RandomState::new().hash_one(0));
    let kills = setting("RINGSHARD_KILLS").unwrap_or(DEFAULT_KILLS).div_ceil(Kind::ALL.len() as u64);
    println!("{kind:?}: RINGSHARD_SEED={seed}");
    let (mut random, mut tally) = (Random(seed), Tally::default());
    while tally.kills < kills && tally.faults() == 0 {
        round(kind, KILLS_PER_ROUND.min(kills - tally.kills), "none", &mut random, &mut tally);
    }
    println!("{kind:?}: {tally:?}");
    assert_eq!(tally.faults(), 0);
}

#[test]
fn a_queue_survives() {
    survives(Kind::Queue);
}

#[test]
fn a_broadcast_survives() {
    survives(Kind::Broadcast);
}

#[test]
fn a_lossy_broadcast_survives() {
    survives(Kind::Lossy);
}

#[test]
fn a_work_queue_survives() {
    survives(Kind::WorkQueue);
}

#[test]
fn a_service_survives() {
    survives(Kind::Service);
}

#[test]
fn the_checker_sees_each_fault() {
    for kind in Kind::ALL {
        for (index, fault) in ["lose", "tear", "repeat", "hang"].into_iter().enumerate() {
            let (mut random, mut tally) = (Random(0), Tally::default());
            // A lossy receiver may miss every faulty message of a round.
            let is_seen = (0..20).any(|_| {
                round(kind, 0, fault, &mut random, &mut tally);
                [tally.lost, tally.torn, tally.duplicated, tally.hung][index] > 0
            });
            assert!(is_seen, "{kind:?} with {fault}: {tally:?}");
        }
    }
}
