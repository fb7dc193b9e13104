//! Names that are raced for, reused, deleted or damaged.

use std::fs;
use std::os::unix::fs::FileExt;

use ringshard::Error;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::common::{DEADLINE, files_in};
use crate::fixture::{
    CAPACITY, Channel, Kind, Receiver, Sender, assert_drained, expect, lap, numbered, recv, send,
};

scenarios!(
    m5_the_sender_comes_first_with_ten_times_the_capacity,
    m5_the_sender_exits_before_anything_is_read,
    m6_processes_that_race_for_a_name_share_one_segment,
    m11_a_file_that_does_not_fit_is_named_for_what_it_is,
    m11_a_damaged_record_is_an_error,
    m11_no_damaged_word_causes_a_panic_or_a_hang,
    m12_the_file_is_deleted_and_made_again,
    m17_other_options_or_fields_are_refused,
);

fn m5_the_sender_comes_first_with_ten_times_the_capacity(kind: Kind) {
    let lap = lap(kind);
    let channel = Channel::new(kind);
    let sender = channel.puppet(&["sender"]);
    if kind.is_broadcast() {
        sender.tell("meet");
    }
    sender.tell(format_args!("send 0 {}", 10 * lap));
    sender.await_sleep();
    let mut receiver = channel.receiver().unwrap();
    expect(&mut receiver, 0..10 * lap);
    sender.finish();
    assert_drained(&mut receiver);
}

fn m5_the_sender_exits_before_anything_is_read(kind: Kind) {
    let channel = Channel::new(kind);
    let early = (!kind.is_durable()).then(|| channel.receiver().unwrap());
    channel.puppet(&["sender", "send 0 50"]).finish();
    let mut receiver = early.unwrap_or_else(|| channel.receiver().unwrap());
    expect(&mut receiver, 0..50);
    assert_drained(&mut receiver);
    drop(receiver);
    assert_eq!(files_in(&channel.folder), 0);
}

fn m6_processes_that_race_for_a_name_share_one_segment(kind: Kind) {
    let channel = Channel::new(kind);
    let crowd: Vec<_> = (0..32).map(|_| channel.puppet(&[])).collect();
    let all = |orders: &[&str]| {
        crowd.iter().for_each(|puppet| puppet.tell(orders.join("\n")));
        crowd.iter().for_each(|puppet| orders.iter().for_each(|_| puppet.expect("ok")));
    };
    let role = if !kind.is_broadcast() { "sender" } else { "receiver" };
    for _ in 0..5 {
        // Opening races with creation, and with the removal by a last closer.
        all(&[role, "close", role, "close", role]);
        let peers = if !kind.is_broadcast() {
            channel.receiver().unwrap().peers()
        } else {
            channel.sender().unwrap().peers()
        };
        assert_eq!(peers.len(), crowd.len());
        all(&["close"]);
        assert_eq!(files_in(&channel.folder), 0);
    }
}

fn overwrite(channel: &Channel, offset: usize, bytes: &[u8]) {
    let file = fs::OpenOptions::new().write(true).open(channel.path()).unwrap();
    file.write_all_at(bytes, offset as u64).unwrap();
}

fn m11_a_file_that_does_not_fit_is_named_for_what_it_is(kind: Kind) {
    let channel = Channel::new(kind);
    let owner = channel.puppet(&["sender"]);
    for other in Kind::ALL.into_iter().filter(|&other| other.name() != kind.name()) {
        let [found, asked] = [kind, other].map(|kind| format!("a {}", kind.name()));
        assert_fails!(channel.with_kind(other).receiver(), Error::Mismatch { .. }, &found, &asked);
    }
    let sound = fs::read(channel.path()).unwrap();
    overwrite(&channel, 48, &12345_u64.to_le_bytes());
    assert_fails!(channel.receiver(), Error::Corrupt { .. }, "parameters");
    overwrite(&channel, 8, &99_u32.to_le_bytes());
    assert_fails!(channel.receiver(), Error::Unsupported { .. }, "version 99");
    owner.kill();

    for (bytes, phrase) in [
        (&sound[..5000], "ends at offset 5000"),
        (&sound[..20], "ends at offset 20"),
        (b"a shopping list", "not a ringshard segment"),
        (b"", "not a ringshard segment"),
    ] {
        fs::write(channel.path(), bytes).unwrap();
        if bytes.starts_with(b"RINGSHRD") {
            assert_fails!(channel.receiver(), Error::Corrupt { .. }, phrase);
        } else {
            assert_fails!(channel.receiver(), Error::Foreign { .. }, phrase);
        }
        assert_eq!(fs::read(channel.path()).unwrap(), bytes);
    }
}

fn m11_a_damaged_record_is_an_error(kind: Kind) {
    for (length, type_id) in [(i32::MAX, 1), (CAPACITY as i32 + 8, 1), (4, 1), (48, 0), (48, -2)] {
        let channel = Channel::new(kind);
        let mut receiver = channel.receiver().unwrap();
        let _sender = channel.puppet(&["sender", "send 5 6"]);
        let file = fs::read(channel.path()).unwrap();
        let payload = file.windows(40).position(|bytes| bytes == numbered(5).as_bytes()).unwrap();
        overwrite(&channel, payload - 8, [length, type_id].as_bytes());
        assert_fails!(
            recv(&mut receiver),
            Error::Corrupt { .. },
            &format!("length {length} and type {type_id}")
        );
    }
}

fn m11_no_damaged_word_causes_a_panic_or_a_hang(kind: Kind) {
    let channel = Channel::new(kind);
    let in_use = || {
        let _ = fs::remove_file(channel.path());
        let (mut sender, mut receiver) = (channel.sender().unwrap(), channel.receiver().unwrap());
        send(&mut sender, 0..3).unwrap();
        expect(&mut receiver, 0..1);
        (sender, receiver)
    };
    let sound = (in_use(), fs::read(channel.path()).unwrap()).1;
    for (index, _) in sound.chunks(8).enumerate().filter(|(_, word)| *word != [0; 8]) {
        for damage in [0, 4, 1 << 40, u64::MAX - 7, u64::MAX] {
            let (sender, receiver) = in_use();
            overwrite(&channel, index * 8, &damage.to_le_bytes());
            let exercise = |sender: Option<&mut Sender>, receiver: Option<&mut Receiver>| {
                if let Some(sender) = sender {
                    (0..2 * lap(kind)).for_each(|number| drop(sender.try_send(&numbered(number)[..])));
                }
                if let Some(receiver) = receiver {
                    drop(receiver.try_recv::<[u64]>().map(|message| message.keep()));
                    match receiver {
                        Receiver::Plain(receiver) => drop(receiver.try_recv_batch(1000, |_: &[u64]| {})),
                        _ => (0..200).for_each(|_| drop(receiver.try_recv::<[u64]>())),
                    }
                }
            };
            // Each end is replaced while the other keeps the file in being, and then both are used.
            drop(sender);
            let mut sender = channel.sender().ok();
            drop(receiver);
            let mut receiver = channel.receiver().ok();
            exercise(sender.as_mut(), receiver.as_mut());
            overwrite_if_present(&channel, index * 8, damage);
            exercise(sender.as_mut(), receiver.as_mut());
        }
    }
}

fn overwrite_if_present(channel: &Channel, offset: usize, word: u64) {
    if channel.path().exists() {
        overwrite(channel, offset, &word.to_le_bytes());
    }
}

fn m12_the_file_is_deleted_and_made_again(kind: Kind) {
    let channel = Channel::new(kind);
    let (mut sender, mut receiver) = (channel.sender().unwrap(), channel.receiver().unwrap());
    fs::remove_file(channel.path()).unwrap();
    let newcomer = channel.puppet(&["receiver"]);
    assert_fails!(recv(&mut receiver), Error::Removed { .. }, "deleted");
    // A sender that never waits has to ask.
    let outcome = if kind == Kind::Lossy { sender.check() } else { send(&mut sender, 0..2 * lap(kind)) };
    assert_fails!(outcome, Error::Removed { .. });
    drop((sender, receiver));
    send(&mut channel.sender().unwrap(), 0..1).unwrap();
    newcomer.order("recv 0 1");
}

macro_rules! tick {
    ($module:ident { $($field:ident: $type:ty),* }) => {
        mod $module {
            use super::*;

            #[derive(Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
            #[repr(C)]
            pub struct Tick { $($field: $type),* }
            ringshard::message!(Tick { $($field),* }, type_id = 1);
        }
    };
}
tick!(old { id: u64, price: f64 });
tick!(new { price: f64, id: u64 });

fn m17_other_options_or_fields_are_refused(kind: Kind) {
    let channel = Channel::new(kind);
    let (_owner, path) = (channel.puppet(&["receiver"]), channel.path().display().to_string());
    assert_fails!(channel.with_capacity(8192).sender(), Error::Mismatch { .. }, "4.0 KiB", "8.0 KiB", &path);
    channel.with_capacity(None).sender().unwrap().try_send(&old::Tick::default()).unwrap();
    let refused = channel.sender().unwrap().send_timeout(&new::Tick::default(), DEADLINE);
    assert_fails!(refused, Error::Mismatch { .. }, "{id:u64,price:f64}", "{price:f64,id:u64}", &path);
}
