//! The senders and receivers that get killed.

use std::collections::VecDeque;
use std::path::Path;
use std::thread;
use std::time::Duration;

use ringshard::{Broadcast, Client, Error, Queue, Result, Service, WorkQueue};

use crate::common::ends::{Kind, Receiver, Sender};
use crate::common::journal::Journal;
use crate::records::*;

const CAPACITY: usize = 4096;
/// What one sender sends at most. It bounds the journals.
pub const MAX_MESSAGES: u64 = 100_000;
/// A client's requests that await a reply. They fit in their lane, and their replies often do not.
const IN_FLIGHT: usize = 8;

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

pub fn send(args: &[String]) {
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

pub fn receive(args: &[String]) {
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
