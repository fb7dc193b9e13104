//! Types that come, change and are forwarded while a channel stays open.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use ringshard::{Error, Queue, Untyped};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::common::attach;
use crate::fixture::{Channel, Kind};

#[derive(Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Old {
    spare: u64,
}
ringshard::message!(Old { spare }, type_id = 1);

#[derive(Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, align(32))]
struct New {
    venues: [u64; 4],
}
ringshard::message!(New { venues }, type_id = 1);

const OLD: Old = Old { spare: 1 };
const NEW: New = New { venues: [2; 4] };

scenarios!(an_id_is_free_once_its_layout_is_unused_and_read);

fn an_id_is_free_once_its_layout_is_unused_and_read(kind: Kind) {
    let channel = Channel::new(kind);
    let (mut receiver, mut old) = (channel.receiver().unwrap(), channel.sender().unwrap());
    old.try_send(&OLD).unwrap();
    assert_fails!(old.try_send(&NEW), Error::Mismatch { .. }, "this handle has used");
    assert_fails!(receiver.try_recv::<New>(), Error::Mismatch { .. }, "spare", "venues", "uses the former");
    drop(old);
    let mut new = channel.sender().unwrap();
    assert_fails!(new.try_send(&NEW), Error::Mismatch { .. }, "is unread");
    drop(receiver.try_recv::<Untyped>().unwrap());
    assert_fails!(receiver.try_recv::<Untyped>(), Error::Empty);
    new.try_send(&NEW).unwrap();
    assert_eq!(receiver.try_recv::<New>().unwrap().venues, NEW.venues);
    drop(new);
    assert_fails!(channel.sender().unwrap().try_send(&OLD), Error::Mismatch { .. }, "uses the former");
}

#[test]
fn a_dead_peer_uses_no_layout() {
    let channel = Channel::new(Kind::Queue);
    let (mut receiver, process) = (channel.receiver().unwrap(), channel.spawn(send_old));
    process.expect("sent");
    drop(receiver.try_recv::<Untyped>().unwrap());
    assert_fails!(receiver.try_recv::<New>(), Error::Mismatch { .. }, &process.pid().to_string());
    process.kill();
    assert_fails!(receiver.recv_timeout::<New>(crate::common::DEADLINE), Error::PeerDied(_));
}

pub fn send_old(args: &[String]) {
    let mut sender = Channel::of(args).sender().unwrap();
    sender.try_send(&OLD).unwrap();
    crate::common::say("sent");
    crate::common::hear();
}

#[test]
fn a_newcomer_does_not_start_with_a_message_of_a_former_layout() {
    for kind in [Kind::Broadcast, Kind::Lossy] {
        let channel = Channel::new(kind);
        let mut old = channel.sender().unwrap();
        old.try_send(&OLD).unwrap();
        let mut upgraded = attach(|| channel.broadcast().keep_open(true).receiver()).unwrap();
        drop(old);
        assert_fails!(upgraded.try_recv::<New>(), Error::Empty);
        let mut late = attach(|| channel.broadcast().from_latest(true).receiver()).unwrap();
        channel.sender().unwrap().try_send(&NEW).unwrap();
        assert_eq!(late.try_recv::<Untyped>().unwrap().bytes().len(), 32);
        assert_eq!(late.missed(), 0);
    }
}

#[test]
fn a_forwarder_follows_a_change_of_layout() {
    let folder = crate::common::folder();
    let [near, far] = ["near", "far"].map(|name| Queue::named(name).dir(folder.path()).keep_open(true));
    let (mut input, mut output) = attach(|| (near.receiver().unwrap(), far.sender().unwrap()));
    attach(|| near.sender()).unwrap().send(&OLD).unwrap();
    output.forward(&input.try_recv::<Untyped>().unwrap()).unwrap();
    attach(|| near.sender()).unwrap().send(&NEW).unwrap();
    let message = input.try_recv::<Untyped>().unwrap();
    assert_fails!(output.forward(&message), Error::Mismatch { .. }, "Old{spare:u64}", "is unread");
    assert_eq!(attach(|| far.receiver()).unwrap().try_recv::<Old>().unwrap().spare, 1);
    let mut receiver = attach(|| far.receiver()).unwrap();
    for _ in 0..3 {
        output.try_forward(&message).unwrap();
        assert_eq!(receiver.try_recv::<New>().unwrap().venues, NEW.venues);
    }
}

#[test]
fn other_types_are_skipped_and_do_not_put_off_a_timeout() {
    let channel = Channel::new(Kind::Broadcast);
    let mut receiver = attach(|| channel.broadcast().skip_other_types(true).receiver()).unwrap();
    let (mut sender, is_over) = (channel.sender().unwrap(), AtomicBool::new(false));
    sender
        .try_send(&1_u8)
        .and_then(|()| sender.try_send(&OLD))
        .and_then(|()| sender.try_send(&1_u8))
        .unwrap();
    assert_eq!(receiver.try_recv_batch(9, |old: &Old| assert_eq!(old.spare, 1)).unwrap(), 1);
    assert_fails!(receiver.try_recv::<Old>(), Error::Empty);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                let _ = sender.try_send(&1_u8);
            }
        });
        let waited = receiver.recv_timeout::<Old>(Duration::from_millis(20)).map(drop);
        is_over.store(true, Relaxed);
        assert_fails!(waited, Error::TimedOut { .. });
    });
}

#[test]
fn a_task_of_another_type_is_left_to_others() {
    let channel = Channel::new(Kind::WorkQueue);
    let work = channel.work_queue().skip_other_types(true);
    let (mut sender, mut receiver) = attach(|| (work.sender().unwrap(), work.receiver().unwrap()));
    sender.send(&1_u8).and_then(|()| sender.send(&OLD)).unwrap();
    receiver.try_recv::<Old>().unwrap().ack();
    assert_fails!(receiver.try_recv::<Old>(), Error::Empty);
    assert_eq!(receiver.try_recv::<u8>().unwrap().deliveries(), 1);
}

#[test]
fn a_server_that_forwards_replies_has_one_layout_for_all_its_clients() {
    let (channel, folder) = (Channel::new(Kind::Service), crate::common::folder());
    let [old, new] = ["old", "new"].map(|name| Queue::named(name).dir(folder.path()));
    attach(|| old.sender()?.send(&OLD).and_then(|()| new.sender()?.send(&NEW))).unwrap();
    let [mut old, mut new] = [old, new].map(|queue| attach(|| queue.receiver()).unwrap());
    let [old, new] = [old.try_recv::<Untyped>().unwrap(), new.try_recv().unwrap()];
    let mut server = attach(|| channel.service().server()).unwrap();
    let mut clients = [(); 2].map(|()| attach(|| channel.service().client()).unwrap());
    let mut answer = |client: &mut ringshard::Client, reply| {
        client.send(&0_u8).and_then(|_| server.try_recv::<u8>()?.1.send_with(|sender| sender.forward(reply)))
    };
    answer(&mut clients[0], &old).unwrap();
    drop(clients[0].try_recv::<Untyped>().unwrap());
    answer(&mut clients[1], &new).unwrap();
    assert_fails!(answer(&mut clients[0], &old), Error::Mismatch { .. }, "is unread");
}
