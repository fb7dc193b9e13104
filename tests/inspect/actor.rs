//! A process that takes the steps that it is told. A step acts on the handle that was opened last.

use std::time::Duration;
use std::{mem, thread};

use ringshard::shard::{Split, Table};
use ringshard::{Broadcast, Error, Framer, Queue, Service, Untyped, WorkQueue};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::common::ends::{Receiver, Sender};
use crate::common::{DEADLINE, hear, say};

pub const CAPACITY: usize = 4096;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Tick {
    id: u64,
    price: f64,
}
ringshard::message!(Tick { id, price }, type_id = 1, joins);

fn tick(id: u64) -> Tick {
    Tick { id, price: 9.5 }
}

/// The message of a flood that has this number.
pub fn wave(number: u64) -> Vec<u64> {
    vec![number; 2 + number as usize % 41]
}

fn flood(mut sender: Sender) {
    for number in 0.. {
        let Ok(()) = sender.send_timeout(&wave(number)[..], DEADLINE) else { return };
        // A lull lets even a starved tap see something.
        if number % 4096 < 16 {
            thread::sleep(Duration::from_micros(500));
        }
    }
}

fn drain(mut receiver: Receiver) {
    while matches!(receiver.recv_timeout::<Untyped>(DEADLINE), Ok(_) | Err(ringshard::Error::PeerDied(_))) {}
}

pub fn act(args: &[String]) {
    let (mut senders, mut receivers, mut tables) = (Vec::new(), Vec::new(), Vec::new());
    while let Some(step) = hear() {
        let (verb, word) = step.split_once(' ').unwrap_or((&step, ""));
        macro_rules! small {
            ($kind:ident) => {
                $kind::named(word).dir(&args[0]).capacity(CAPACITY).keep_open(true)
            };
        }
        let plain = |sender: ringshard::Result<ringshard::Sender>| Sender::Plain(sender.unwrap().into());
        match (verb, senders.last_mut(), receivers.last_mut()) {
            ("sender", ..) => senders.push(plain(small!(Queue).sender())),
            ("broadcaster", ..) => senders.push(plain(small!(Broadcast).sender())),
            ("employer", ..) => senders.push(plain(small!(WorkQueue).sender())),
            ("client", ..) => senders.push(Sender::Client(small!(Service).client().unwrap().into())),
            ("receiver", ..) => receivers.push(Receiver::Plain(small!(Queue).receiver().unwrap().into())),
            ("listener" | "lossy", ..) => receivers
                .push(Receiver::Plain(small!(Broadcast).lossy(verb == "lossy").receiver().unwrap().into())),
            ("worker", ..) => receivers.push(Receiver::Work(small!(WorkQueue).receiver().unwrap().into())),
            ("server", ..) => receivers.push(Receiver::Server(small!(Service).server().unwrap().into())),
            ("table", ..) => tables.push(
                Table::named(word).dir(&args[0]).split(Split::Columns).shards(2).create(10, 32).unwrap(),
            ),
            ("close", ..) => (senders, receivers) = (Vec::new(), Vec::new()),

            ("tick", Some(sender), _) => sender.try_send(&tick(word.parse().unwrap())).unwrap(),
            ("bytes", Some(sender), _) => {
                let bytes: Vec<u8> = word.split(' ').map(|byte| byte.parse().unwrap()).collect();
                sender.try_send(&bytes[..]).unwrap();
            }
            ("frame", Some(sender), _) => {
                let mut framer = Framer::<Tick>::new(3);
                let mut builder = framer.begin(vec![0; 256]).unwrap();
                [4, 9, 4].into_iter().for_each(|id| builder.stack(&tick(id)).unwrap());
                sender.try_send(builder.frame()).unwrap();
            }
            ("fill", Some(sender), _) => {
                let refusal = (0..).find_map(|id| sender.try_send(&tick(id)).err());
                assert!(matches!(refusal, Some(Error::Full { .. })));
            }
            ("claim", Some(sender), _) => sender.with(|sender| mem::forget(sender.claim::<Tick>().unwrap())),
            ("flood", ..) => drop(senders.pop().map(|sender| thread::spawn(|| flood(sender)))),
            // These three go on waiting in a thread.
            ("push", ..) => drop(
                senders
                    .pop()
                    .map(|mut sender| thread::spawn(move || sender.send_timeout(&tick(0), DEADLINE))),
            ),
            ("call", ..) => {
                let Some(Sender::Client(mut client)) = senders.pop() else { panic!("no client") };
                thread::spawn(move || client.call::<Tick, Tick>(&tick(0)).map(drop));
            }
            ("drain", ..) => drop(receivers.pop().map(|receiver| thread::spawn(|| drain(receiver)))),

            ("take", _, Some(receiver)) => drop(receiver.try_recv::<Tick>().unwrap()),
            ("keep", _, Some(receiver)) => mem::forget(receiver.try_recv::<Tick>().unwrap().keep()),
            ("reply", _, Some(Receiver::Server(server))) => {
                server.recv::<Tick>().unwrap().1.send(&77_u32).unwrap()
            }
            _ => panic!("cannot {step}"),
        }
        say("done");
    }
}
