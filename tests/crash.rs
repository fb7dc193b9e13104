//! Kills and stops senders and receivers at random moments, on the smallest rings. Each process keeps
//! a journal of what it sent or received, and the journals are compared after each round.
//!
//! `RINGSHARD_KILLS` sets the number of kills across the kinds. `RINGSHARD_SEED` repeats a run's
//! choices, though not its timing.

mod common;

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};
use std::{env, thread};

use common::ends::{Kind, Receiver, Sender};
use common::journal::Journal;
use common::{DEADLINE, Process};
use ringshard::{Broadcast, Client, Error, Queue, Result, Service, WorkQueue};

common::roles!(send, receive);

const DEFAULT_KILLS: u64 = 500;
const KILLS_PER_ROUND: u64 = 20;
const CAPACITY: usize = 4096;
/// What one sender sends at most. It bounds the journals.
const MAX_MESSAGES: u64 = 100_000;
/// A client's requests that await a reply. They fit in their lane, and their replies often do not.
const IN_FLIGHT: usize = 8;

// The words of a journal. A receiver's deliveries follow, from `ENTRIES` on.
const ATTACHED: usize = 0;
/// Set by the parent.
const FINISH: usize = 1;
const FINISHED: usize = 2;
/// Messages committed, or deliveries entered.
const COUNT: usize = 3;
const TORN: usize = 4;
/// A client's replies that came again.
const REPEATS: usize = 5;
const ENTRIES: usize = 8;

// What became of a delivery. It is zero if a kill came first.
const RELEASED: u64 = 1;
const GIVEN_BACK: u64 = 2;

impl Journal {
    fn get(&self, word: usize) -> u64 {
        self[word].load(Acquire)
    }

    fn set(&self, word: usize, value: u64) {
        self[word].store(value, Release);
    }

    fn bump(&self, word: usize) {
        self.set(word, self.get(word) + 1);
    }

    fn deliveries(&self) -> impl Iterator<Item = Delivery> {
        (0..self.get(COUNT) as usize).map(|index| {
            let [sender, sequence, count, fate] =
                [0, 1, 2, 3].map(|word| self.get(ENTRIES + 4 * index + word));
            Delivery { sender: sender as usize, sequence, count, fate }
        })
    }
}

#[derive(Clone, Copy)]
struct Delivery {
    sender: usize,
    sequence: u64,
    /// The task's deliveries, or the receiver's missed messages so far.
    count: u64,
    fate: u64,
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.next() % bound
    }

    fn pause(&mut self, most_us: u64) {
        thread::sleep(Duration::from_micros(self.below(most_us)));
    }
}

fn checksum(words: &[u64]) -> u64 {
    words.iter().fold(words.len() as u64, |sum, word| Random(sum ^ word).next())
}

/// Fills a message with its sender, its sequence number, noise and a checksum.
fn compose(message: &mut [u64], [sender, sequence]: [u64; 2], random: &mut Random) {
    let (sum, words) = message.split_last_mut().unwrap();
    words.fill_with(|| random.next());
    words[..2].copy_from_slice(&[sender, sequence]);
    *sum = checksum(words);
}

/// The sender and the sequence number of a message, unless it is torn.
fn verify(message: &[u64]) -> Option<[u64; 2]> {
    let (&sum, words) = message.split_last()?;
    words.first_chunk().copied().filter(|_| sum == checksum(words))
}

/// What a child is told.
struct Part {
    kind: Kind,
    folder: String,
    journal: Journal,
    id: u64,
    random: Random,
    /// A mistake to make on purpose, if any.
    fault: String,
}

/// The part's channel. Its handles wait for newcomers.
macro_rules! channel {
    ($kind:ident, $part:expr) => {
        $kind::named("channel").dir(&$part.folder).capacity(CAPACITY).keep_open(true)
    };
}

impl Part {
    fn of(args: &[String]) -> Self {
        let [kind, folder, journal, id, seed, fault] = args else { panic!("{args:?}") };
        Self {
            kind: Kind::parse(kind),
            folder: folder.clone(),
            journal: Journal::open(Path::new(journal)),
            id: id.parse().unwrap(),
            random: Random(seed.parse().unwrap()),
            fault: fault.clone(),
        }
    }

    fn slips(&self, fault: &str, sequence: u64) -> bool {
        self.fault == fault && sequence % 7 == 3
    }

    /// Mostly short, and now and then most of a ring.
    fn some_words(&mut self) -> usize {
        let most = if self.random.below(16) == 0 { 480 } else { 30 };
        3 + self.random.below(most) as usize
    }

    /// Now and then gives up the core, so that kills also find a claim open or a message held.
    fn dawdle(&mut self) {
        if self.random.below(32) == 0 {
            thread::yield_now();
        }
    }

    /// Sends one message, by copy or in place.
    fn write(&mut self, sender: &mut ringshard::Sender, label: [u64; 2], words: usize) -> Result<()> {
        if self.random.below(2) == 0 {
            let message = &mut [0; 512][..words];
            compose(message, label, &mut self.random);
            return sender.send(message);
        }
        let mut claim = sender.claim_slice::<[u64]>(words)?;
        compose(&mut claim, label, &mut self.random);
        claim[words / 2] ^= u64::from(self.slips("tear", label[1]));
        self.dawdle();
        claim.commit();
        Ok(())
    }

    /// Enters a message in the journal. Returns the word for its fate, and its label.
    fn enter(&mut self, message: &[u64], count: u64) -> Option<(usize, [u64; 2])> {
        let Some([sender, sequence]) = verify(message) else {
            self.journal.bump(TORN);
            return None;
        };
        if self.fault == "hang" {
            thread::sleep(Duration::MAX);
        }
        if self.slips("lose", sequence) {
            return None;
        }
        let entry = ENTRIES + 4 * self.journal.get(COUNT) as usize;
        (entry..).zip([sender, sequence, count]).for_each(|(word, value)| self.journal.set(word, value));
        self.journal.bump(COUNT);
        self.dawdle();
        Some((entry + 3, [sender, sequence]))
    }

    fn take(&mut self, receiver: &mut Receiver, timeout: Duration) -> Result<()> {
        let mut fate = RELEASED;
        let entered = match receiver {
            Receiver::Plain(receiver) if self.kind == Kind::Lossy => {
                let message = receiver.recv_timeout::<[u64]>(timeout)?.keep();
                self.enter(&message, receiver.missed())
            }
            Receiver::Plain(receiver) => self.enter(&receiver.recv_timeout::<[u64]>(timeout)?, 0),
            Receiver::Work(receiver) => {
                let task = receiver.recv_timeout::<[u64]>(timeout)?;
                let entered = self.enter(&task, task.deliveries().into());
                if self.random.below(32) == 0 {
                    fate = GIVEN_BACK
                } else {
                    task.ack()
                }
                entered
            }
            Receiver::Server(server) => {
                let (request, replier) = server.recv_timeout::<[u64]>(timeout)?;
                let (entered, words) = (self.enter(&request, 0), self.some_words());
                replier.send_with(|sender| self.write(sender, [request[0], request[1]], words))?;
                entered
            }
        };
        entered.inspect(|&(word, _)| self.journal.set(word, fate));
        Ok(())
    }
}

/// Tries again for as long as a peer's death is the only trouble.
fn persist<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            Err(Error::PeerDied(_)) => thread::sleep(Duration::from_micros(100)),
            outcome => return outcome,
        }
    }
}

fn send(args: &[String]) {
    let mut part = Part::of(args);
    let mut sender = match part.kind {
        Kind::Queue => Sender::Plain(channel!(Queue, part).sender().unwrap().into()),
        Kind::WorkQueue => Sender::Plain(channel!(WorkQueue, part).sender().unwrap().into()),
        Kind::Service => Sender::Client(channel!(Service, part).client().unwrap().into()),
        _ => Sender::Plain(channel!(Broadcast, part).sender().unwrap().into()),
    };
    part.journal.set(ATTACHED, 1);
    let (mut ids, mut awaited) = (Vec::new(), VecDeque::new());
    for sequence in 0.. {
        while sequence == MAX_MESSAGES && part.journal.get(FINISH) == 0 {
            thread::sleep(Duration::from_millis(1));
        }
        // The last message is sent after the word to finish, so every receiver is there for it.
        let (is_last, label) = (part.journal.get(FINISH) == 1, [part.id, sequence]);
        for _ in 0..=u8::from(part.slips("repeat", sequence)) {
            let words = part.some_words().min(if part.kind == Kind::Service { 24 } else { usize::MAX });
            let mut write = |sender: &mut ringshard::Sender| persist(|| part.write(sender, label, words));
            match &mut sender {
                Sender::Plain(sender) => write(sender).unwrap(),
                Sender::Client(client) => {
                    ids.push((client.send_with(write).unwrap(), label));
                    awaited.push_back(ids.len() - 1);
                }
            }
        }
        part.journal.bump(COUNT);
        if let Sender::Client(client) = &mut sender {
            while awaited.len() > if is_last { 0 } else { IN_FLIGHT } {
                match reply(client, &ids) {
                    None => part.journal.bump(TORN),
                    Some(index) if index < awaited[0] => {
                        part.journal.bump(REPEATS);
                        continue;
                    }
                    // If a reply is skipped, this client waits for it for ever.
                    Some(index) if index > awaited[0] => continue,
                    Some(_) => {}
                }
                awaited.pop_front();
            }
        }
        if is_last {
            break;
        }
        part.dawdle();
    }
    drop(sender);
    part.journal.set(FINISHED, 1);
}

/// The index of the request that the next reply answers, unless it is torn or is another's.
fn reply(client: &mut Client, ids: &[(ringshard::RequestId, [u64; 2])]) -> Option<usize> {
    let (id, label) = persist(|| client.recv::<[u64]>().map(|(id, reply)| (id, verify(&reply)))).unwrap();
    ids.binary_search(&(id, label?)).ok()
}

fn receive(args: &[String]) {
    let mut part = Part::of(args);
    let mut receiver = match part.kind {
        Kind::Queue => Receiver::Plain(channel!(Queue, part).receiver().unwrap().into()),
        Kind::WorkQueue => Receiver::Work(channel!(WorkQueue, part).receiver().unwrap().into()),
        Kind::Service => Receiver::Server(channel!(Service, part).server().unwrap().into()),
        kind => {
            Receiver::Plain(channel!(Broadcast, part).lossy(kind == Kind::Lossy).receiver().unwrap().into())
        }
    };
    part.journal.set(ATTACHED, 1);
    loop {
        let is_last = part.journal.get(FINISH) == 1;
        match part.take(&mut receiver, Duration::from_millis(20)) {
            Err(Error::TimedOut { .. }) if is_last => break,
            Err(Error::TimedOut { .. } | Error::PeerDied(_)) => {}
            outcome => outcome.unwrap(),
        }
    }
    drop(receiver);
    part.journal.set(FINISHED, 1);
}

#[derive(Debug, Default)]
struct Tally {
    kills: u64,
    stops: u64,
    deliveries: u64,
    /// Deliveries that came again after a kill, as promised.
    redeliveries: u64,
    lost: u64,
    torn: u64,
    duplicated: u64,
    disordered: u64,
    hung: u64,
}

impl Tally {
    fn faults(&self) -> u64 {
        self.lost + self.torn + self.duplicated + self.disordered + self.hung
    }

    /// Each receiver must see an unbroken run up to the end, but for what it was told it missed.
    fn check_broadcast(&mut self, sent: &[u64], receivers: &[Journal]) {
        let starts: Vec<u64> = (0..=sent.len()).map(|sender| sent[..sender].iter().sum()).collect();
        let index = |delivery: &Delivery| starts[delivery.sender] + delivery.sequence;
        for journal in receivers {
            for (before, after) in journal.deliveries().zip(journal.deliveries().skip(1)) {
                let due = index(&before) + 1 + after.count - before.count;
                // Each killed sender may have committed one more message than anyone knows of.
                let unknown = after.sender.saturating_sub(before.sender) as u64;
                self.lost += index(&after).saturating_sub(due);
                self.duplicated += due.saturating_sub(index(&after) + unknown);
            }
            if journal.get(FINISHED) == 1 {
                self.lost +=
                    journal.deliveries().last().map_or(1, |last| starts[sent.len()] - 1 - index(&last));
            }
        }
    }

    /// Each message must arrive, and may come again only if it was not released.
    fn check_queue(&mut self, kind: Kind, sent: &[u64], receivers: &[Journal]) {
        let mut all: Vec<Delivery> = receivers.iter().flat_map(Journal::deliveries).collect();
        if kind != Kind::WorkQueue {
            let mut latest = vec![0; sent.len()];
            for Delivery { sender, sequence, .. } in &all {
                self.disordered += u64::from(std::mem::replace(&mut latest[*sender], *sequence) > *sequence);
            }
        }
        all.sort_by_key(|delivery| (delivery.sender, delivery.sequence, delivery.count));
        self.lost += sent.iter().sum::<u64>();
        for history in all.chunk_by(|a, b| (a.sender, a.sequence) == (b.sender, b.sequence)) {
            self.lost -= u64::from(history[history.len() - 1].fate != GIVEN_BACK);
            for pair in history.windows(2) {
                let is_shared = kind == Kind::WorkQueue && pair[0].count == pair[1].count;
                self.duplicated += u64::from(pair[0].fate == RELEASED || is_shared);
                self.redeliveries += u64::from(pair[0].fate == 0);
            }
        }
    }
}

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
