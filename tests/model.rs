//! Each kind of channel against a `VecDeque` for each sender, through wrap-around, padding, alignment,
//! kept messages and mixed sizes. The seed is fixed, unless `PROPTEST_RNG_SEED` gives another.

mod common;
mod kinds;

use std::collections::VecDeque;

use kinds::{CAPACITY, Held, Kind, MAX_BYTES, Rx, Tx};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringshard::Error;

#[derive(Clone, Copy, Debug)]
enum Step {
    Send {
        sender: usize,
        bytes: usize,
    },
    /// Commits the first half of a claim, or aborts it.
    Claim {
        sender: usize,
        bytes: usize,
        commits: bool,
    },
    Recv {
        receiver: usize,
        keeps: bool,
    },
    Release {
        index: usize,
        gives_back: bool,
    },
}

fn sizes() -> impl Strategy<Value = usize> {
    prop_oneof![6 => 0..80_usize, 3 => 0..700_usize, 1 => 0..=MAX_BYTES, 1 => MAX_BYTES - 16..=MAX_BYTES]
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        4 => (0..2_usize, sizes()).prop_map(|(sender, bytes)| Step::Send { sender, bytes }),
        1 => (0..2_usize, sizes(), any::<bool>())
            .prop_map(|(sender, bytes, commits)| Step::Claim { sender, bytes, commits }),
        5 => (0..2_usize, prop::bool::weighted(0.3)).prop_map(|(receiver, keeps)| Step::Recv { receiver, keeps }),
        2 => (0..8_usize, any::<bool>()).prop_map(|(index, gives_back)| Step::Release { index, gives_back }),
    ];
    vec(step, 0..400)
}

fn aligns() -> impl Strategy<Value = usize> {
    (3..=6).prop_map(|bits| 1_usize << bits)
}

struct Message {
    sender: usize,
    number: usize,
    payload: Vec<u8>,
    deliveries: u32,
}

struct Model {
    kind: Kind,
    align: usize,
    senders: Vec<Tx>,
    receivers: Vec<Rx>,
    unread: [VecDeque<Message>; 2],
    held: Vec<(Held, Message)>,
    sent: usize,
    missed: u64,
}

impl Model {
    /// The low bit of the first byte tells the sender. Only the first sender's messages may be empty.
    fn message(&mut self, sender: usize, bytes: usize) -> Message {
        let sender = sender % self.senders.len();
        self.sent += 1;
        let payload =
            (0..bytes.max(sender)).map(|index| (2 * self.sent + 7 * index + sender) as u8).collect();
        Message { sender, number: self.sent, payload, deliveries: 0 }
    }

    /// `send` returns whether it committed.
    fn send(&mut self, message: Message, send: impl Fn(&mut Tx, &[u8]) -> ringshard::Result<bool>) {
        let sender = message.sender;
        let mut result = send(&mut self.senders[sender], &message.payload);
        if result.is_err() && self.held.is_empty() && self.unread.iter().all(VecDeque::is_empty) {
            // An empty ring takes any message, once the receiver has passed the padding.
            assert!(!self.recv(0, false));
            result = Ok(send(&mut self.senders[sender], &message.payload).unwrap());
        }
        match result {
            Ok(true) => self.unread[sender].push_back(message),
            Ok(false) => {}
            Err(error) => assert!(matches!(error, Error::Full { .. }) && self.kind != Kind::Lossy, "{error}"),
        }
    }

    fn recv(&mut self, receiver: usize, keeps: bool) -> bool {
        let receiver = receiver % self.receivers.len();
        let receiver = &mut self.receivers[receiver];
        let look = |bytes: &[u8]| (bytes.as_ptr().addr(), bytes.to_vec());
        let result = match keeps {
            true => receiver.try_keep().map(|held| (look(&held), Some(held))),
            false => receiver.try_read(look).map(|seen| (seen, None)),
        };
        let missed = receiver.missed() - std::mem::replace(&mut self.missed, receiver.missed());
        self.unread[0].drain(..missed as usize);
        let ((address, payload), held) = match result {
            Ok(received) => received,
            Err(error) => {
                assert!(matches!(error, Error::Empty), "{error}");
                // Kept messages can fill a lossy receiver's private ring.
                let may_be_blocked = self.kind == Kind::Lossy && !self.held.is_empty();
                assert!(may_be_blocked || self.unread.iter().all(VecDeque::is_empty), "a message is unread");
                return false;
            }
        };
        let mut message =
            self.unread[payload.first().map_or(0, |&byte| byte as usize % 2)].pop_front().unwrap();
        message.deliveries += 1;
        assert_eq!((address % self.align, &payload), (0, &message.payload));
        if let Some(Held::Task(task)) = &held {
            assert_eq!(task.deliveries(), message.deliveries);
        }
        self.held.extend(held.map(|held| (held, message)));
        true
    }

    fn release(&mut self, index: usize, gives_back: bool) {
        let (held, message) = self.held.swap_remove(index % self.held.len());
        assert_eq!(*held, message.payload);
        if gives_back && self.kind == Kind::Work {
            let unread = &mut self.unread[message.sender];
            unread.insert(unread.partition_point(|other| other.number < message.number), message);
        } else {
            held.release();
        }
    }

    fn step(&mut self, step: Step) {
        match step {
            Step::Send { sender, bytes } => {
                let message = self.message(sender, bytes);
                self.send(message, |sender, payload| sender.try_send(payload).map(|()| true));
            }
            Step::Claim { sender, bytes, commits } => {
                let message = self.message(sender, bytes / 2);
                self.send(message, |sender, payload| {
                    sender.with(|sender| {
                        let mut claim = sender.try_claim_slice::<[u8]>(bytes.max(1))?;
                        claim.fill(1);
                        claim[..payload.len()].copy_from_slice(payload);
                        Ok(commits.then(|| claim.commit_first(payload.len())).is_some())
                    })
                });
            }
            Step::Recv { receiver, keeps } => _ = self.recv(receiver, keeps),
            Step::Release { .. } if self.held.is_empty() => {}
            Step::Release { index, gives_back } => self.release(index, gives_back),
        }
    }
}

fn compare(kind: Kind, align: usize, steps: &[Step]) {
    let folder = common::folder();
    let receivers = if kind == Kind::Work { 2 } else { 1 };
    let mut model = Model {
        kind,
        align: if kind == Kind::Work { 64 } else { align },
        receivers: (0..receivers).map(|_| kind.receiver(folder.path()).unwrap()).collect(),
        senders: (0..kind.max_senders())
            .map(|_| kind.aligned_sender(folder.path(), align).unwrap())
            .collect(),
        unread: Default::default(),
        held: Vec::new(),
        sent: 0,
        missed: 0,
    };
    steps.iter().for_each(|&step| model.step(step));
    while !model.held.is_empty() {
        model.release(0, true);
    }
    while model.recv(0, false) {}
    drop(model);
    assert_eq!(common::files_in(folder.path()), 0);
}

fn config() -> ProptestConfig {
    let config = ProptestConfig::default();
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, failure_persistence: None, ..config }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_queue_matches_the_model(align in aligns(), steps in steps()) {
        compare(Kind::Queue, align, &steps);
    }

    #[test]
    fn a_broadcast_matches_the_model(align in aligns(), steps in steps()) {
        compare(Kind::Broadcast, align, &steps);
    }

    #[test]
    fn a_lossy_broadcast_matches_the_model(align in aligns(), steps in steps()) {
        compare(Kind::Lossy, align, &steps);
    }

    #[test]
    fn a_work_queue_matches_the_model(steps in steps()) {
        compare(Kind::Work, 64, &steps);
    }

    #[test]
    fn requests_match_the_model(align in aligns(), steps in steps()) {
        compare(Kind::Service, align, &steps);
    }

    #[test]
    fn replies_in_any_order_match_the_model(
        align in aligns(),
        steps in vec((0..3, 0..2_usize, 0..8_usize, sizes()), 0..300),
    ) {
        let folder = common::folder();
        let service = kinds::service(folder.path()).align(align);
        let (mut server, mut clients) = (service.server()?, [service.client()?, service.client()?]);
        let (mut open, mut unread) = (Vec::new(), [VecDeque::new(), VecDeque::new()]);
        for (number, (action, client, index, bytes)) in steps.into_iter().enumerate() {
            if action == 0 {
                let id = clients[client].try_send(&(number as u64))?;
                let (request, replier) = server.try_recv::<u64>()?;
                assert_eq!(*request, number as u64);
                open.push((client, id, replier.caller()));
            } else if action == 1 && !open.is_empty() {
                let ((client, id, caller), reply) = (open.swap_remove(index % open.len()), vec![number as u8; bytes]);
                match server.replier(caller).try_send(reply.as_slice()) {
                    Ok(()) => unread[client].push_back((id, reply)),
                    Err(Error::Full { .. }) => open.push((client, id, caller)),
                    Err(error) => panic!("{error}"),
                }
            } else {
                let reply = clients[client].try_recv::<[u8]>();
                assert!(reply.as_ref().map_or_else(
                    |error| matches!(error, Error::Empty),
                    |(_, reply)| reply.as_ptr().addr() % align == 0,
                ));
                assert_eq!(reply.ok().map(|(id, reply)| (id, reply.to_vec())), unread[client].pop_front());
            }
        }
    }
}

#[test]
fn a_lossy_receiver_gets_a_large_last_message_before_the_close() {
    let folder = common::folder();
    let mut receiver = Kind::Lossy.receiver(folder.path()).unwrap();
    let mut sender = Kind::Lossy.sender(folder.path()).unwrap();
    sender.try_send(&[1; CAPACITY / 2]).unwrap();
    receiver.try_recv().unwrap();
    sender.try_send(&[2; MAX_BYTES]).unwrap();
    drop(sender);
    assert_eq!(receiver.try_recv().unwrap(), [2; MAX_BYTES]);
    assert!(matches!(receiver.try_recv(), Err(Error::Closed)));
}
