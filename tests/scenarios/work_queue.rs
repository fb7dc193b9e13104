//! What only a work queue promises.

use std::time::Duration;

use ringshard::{Error, Task, WorkReceiver};

use crate::common::{DEADLINE, attach, files_in};
use crate::fixture::{Channel, Kind, lap, number_of, numbered, send};

/// Long enough for many probes.
const A_WHILE: Duration = Duration::from_millis(100);

fn receiver(channel: &Channel) -> WorkReceiver {
    attach(|| channel.work_queue().receiver()).unwrap()
}

#[track_caller]
fn take(receiver: &mut WorkReceiver, number: u64, deliveries: u32) -> Task<[u64]> {
    let task = receiver.recv_timeout::<[u64]>(DEADLINE).unwrap();
    assert_eq!((number_of(&task), task.deliveries()), (number, deliveries));
    task
}

#[test]
fn m2_each_kill_raises_the_delivery_count_even_with_no_peer_left() {
    for kills in 0..4 {
        let channel = Channel::new(Kind::WorkQueue);
        channel.puppet(&["sender", "send 0 2"]).finish();
        for _ in 0..kills {
            channel.puppet(&["receiver", "hold"]).kill();
        }
        let mut survivor = receiver(&channel);
        take(&mut survivor, 0, kills + 1).ack();
        take(&mut survivor, 1, 1).ack();
        assert_fails!(survivor.try_recv::<[u64]>(), Error::Closed);
        drop(survivor);
        assert_eq!(files_in(&channel.folder), 0);
    }
}

#[test]
fn m1_a_waiting_receiver_gets_the_task_of_a_killed_one() {
    let channel = Channel::new(Kind::WorkQueue);
    channel.puppet(&["sender", "send 0 3"]).finish();
    let (holder, heir) = (channel.puppet(&["receiver", "hold"]), channel.puppet(&["receiver", "recv 1 3"]));
    heir.tell("recv 0 1");
    heir.await_sleep();
    holder.kill();
    heir.expect("ok");
}

#[test]
fn the_successor_in_a_slot_does_not_pass_for_the_holder() {
    let channel = Channel::new(Kind::WorkQueue);
    let (mut survivor, _sender) = (receiver(&channel), channel.puppet(&["sender", "send 0 2"]));
    let holder = channel.puppet(&["receiver", "hold"]);
    take(&mut survivor, 1, 1).ack();
    holder.kill();
    let _idle = channel.puppet(&["receiver"]);
    take(&mut survivor, 0, 2).ack();
}

#[test]
fn m3_a_stopped_receiver_keeps_its_task() {
    let channel = Channel::new(Kind::WorkQueue);
    channel.puppet(&["sender", "send 0 10"]).finish();
    let (stopped, mut other) = (channel.puppet(&["receiver", "hold"]), receiver(&channel));
    stopped.stop();
    (1..10).for_each(|number| take(&mut other, number, 1).ack());
    // It is not closed either, since the task may yet come back.
    assert_fails!(other.recv_timeout::<[u64]>(A_WHILE), Error::TimedOut { .. });
    stopped.resume();
    stopped.order("go on");
    assert_fails!(other.recv_timeout::<[u64]>(DEADLINE), Error::Closed);
}

#[test]
fn m16_a_task_that_is_dropped_goes_to_another_process() {
    let channel = Channel::new(Kind::WorkQueue);
    let (mut first, _sender) = (receiver(&channel), channel.puppet(&["sender", "send 0 2"]));
    drop(take(&mut first, 0, 1));
    let (task, other) = (take(&mut first, 0, 2), channel.puppet(&["receiver", "recv 1 2"]));
    other.tell("recv 0 1");
    other.await_sleep();
    drop(task);
    other.expect("ok");
}

#[test]
fn m10_a_timeout_names_the_holder_of_the_oldest_task() {
    let (channel, lap) = (Channel::new(Kind::WorkQueue), lap(Kind::WorkQueue));
    let (mut sender, other) = (channel.sender().unwrap(), channel.puppet(&["receiver"]));
    send(&mut sender, 0..lap).unwrap();
    let holder = channel.puppet(&["receiver", "hold"]);
    other.order(&format!("recv 1 {lap}"));
    let stalled = sender.send_timeout(&numbered(lap)[..], A_WHILE);
    assert_fails!(stalled, Error::TimedOut { .. }, &format!("pid {}", holder.pid()));
}

#[test]
fn m1_a_sender_goes_on_while_any_receiver_lives() {
    let (channel, lap) = (Channel::new(Kind::WorkQueue), lap(Kind::WorkQueue));
    let sender = channel.puppet(&["sender", &format!("send 0 {lap}")]);
    let (holder, mut survivor) = (channel.puppet(&["receiver", "hold"]), receiver(&channel));
    (1..lap).for_each(|number| take(&mut survivor, number, 1).ack());
    sender.tell(format_args!("send {lap} 500"));
    sender.await_sleep();
    holder.kill();
    take(&mut survivor, 0, 2).ack();
    (lap..500).for_each(|number| take(&mut survivor, number, 1).ack());
    sender.expect("ok");
}
