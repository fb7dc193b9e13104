//! What becomes of a request whose call fails, that expires, or whose server dies.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;
use std::{env, thread};

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use ringshard::{Client, Error, Server};

use crate::common::{DEADLINE, Process, attach, say};
use crate::fixture::{Channel, Kind};
use crate::service::obey_as_server;

const BRIEF: Duration = Duration::from_millis(5);

fn client(channel: &Channel) -> Client {
    attach(|| channel.service().client()).unwrap()
}

fn server(channel: &Channel) -> Server {
    attach(|| channel.service().server()).unwrap()
}

/// Each request that is waiting, and whether it is a redelivery.
fn waiting(server: &mut Server) -> Vec<(u64, bool)> {
    let next =
        || server.try_recv::<[u64]>().ok().map(|(request, to)| (request[0], to.caller().is_redelivered()));
    std::iter::from_fn(next).collect()
}

#[test]
fn a_call_that_fails_is_not_served_and_a_request_that_was_sent_is() {
    let channel = Channel::new(Kind::Service);
    let mut client = client(&channel);
    client.send(&1_u64).unwrap();
    assert_fails!(client.call_timeout::<u64, u64>(&2, BRIEF), Error::TimedOut { .. }, "not served");
    drop(server(&channel));
    assert_fails!(client.call::<u64, u64>(&3), Error::Closed);
    client.send(&4_u64).unwrap();
    channel.spawn(obey_as_server).order("echo 0");
    // More than the lane holds.
    for number in 5..500 {
        let error = client.request::<u64, u64>(&number, None).unwrap_err();
        assert!(matches!(error.cause, Error::PeerDied(_)) && !error.may_be_served, "{error}");
    }
    let mut server = server(&channel);
    assert_eq!(waiting(&mut server), [(1, false), (4, false)]);

    let canceller = client.canceller();
    let calling = thread::spawn(move || (client.request::<u64, u64>(&500, None).unwrap_err(), client));
    ringshard::select(&mut [&mut server], Some(DEADLINE)).unwrap();
    canceller.cancel();
    let (error, _client) = calling.join().unwrap();
    assert!(matches!(error.cause, Error::Cancelled) && !error.may_be_served, "{error}");
    assert_eq!(waiting(&mut server), []);
}

#[test]
fn a_call_that_a_dying_server_took_is_perhaps_served_and_never_again() {
    let channel = Channel::new(Kind::Service);
    let (mut client, server_process) = (client(&channel), channel.spawn(obey_as_server));
    let calling = thread::spawn(move || (client.request::<[u64], [u64]>(&[7; 5], None).unwrap_err(), client));
    server_process.order("claim");
    server_process.kill();
    let (error, _client) = calling.join().unwrap();
    assert!(error.may_be_served && error.to_string().contains("perhaps served"), "{error}");
    assert_eq!(waiting(&mut server(&channel)), []);
}

#[test]
fn a_successor_knows_a_redelivery_or_drops_it() {
    for (at_most_once, expected) in [(false, &[(1, true), (2, false)][..]), (true, &[(2, false)])] {
        let channel = Channel::new(Kind::Service);
        let mut client = attach(|| channel.service().at_most_once(at_most_once).client()).unwrap();
        [1_u64, 2].iter().for_each(|number| _ = client.send(&[*number; 5][..]).unwrap());
        channel.spawn(obey_as_server).order("claim");
        assert_eq!(waiting(&mut server(&channel)), expected);
    }
}

#[test]
fn no_server_sees_a_request_that_has_expired() {
    let channel = Channel::new(Kind::Service);
    let (mut client, mut server) = (client(&channel), server(&channel));
    // Many laps, with every size of padding.
    for len in 1..200 {
        client.send_expiring(&vec![0_u8; len][..], Duration::ZERO).unwrap();
        let ids = [client.send_expiring(&vec![1_u8; len][..], DEADLINE), client.send(&vec![2_u8; len][..])];
        for (number, id) in (1..).zip(ids) {
            let (request, replier) = server.try_recv::<[u8]>().unwrap();
            assert_eq!(*request, vec![number; len]);
            replier.send(&number).unwrap();
            assert_eq!(client.try_recv::<u8>().unwrap().0, id.unwrap());
        }
    }
    let error = client.request::<u64, u64>(&1, Some(BRIEF)).unwrap_err();
    assert!(matches!(error.cause, Error::TimedOut { .. }) && !error.may_be_served, "{error}");
    client.send_expiring(&2_u64, BRIEF).unwrap();
    drop(client);
    thread::sleep(BRIEF);
    assert_eq!(waiting(&mut server), []);
}

#[test]
fn a_request_of_the_wrong_type_is_not_taken() {
    let channel = Channel::new(Kind::Service);
    let (mut client, mut server) = (client(&channel), server(&channel));
    let canceller = client.canceller();
    let calling = thread::spawn(move || client.request::<u8, u8>(&1, None).unwrap_err());
    assert_fails!(server.recv_timeout::<u64>(DEADLINE), Error::WrongType { .. });
    canceller.cancel();
    assert!(!calling.join().unwrap().may_be_served);
}

#[cfg(feature = "tokio")]
#[test]
fn a_call_whose_future_is_dropped_is_withdrawn() {
    let channel = Channel::new(Kind::Service);
    let (mut client, mut server) = (ringshard::Async::new(client(&channel)), server(&channel));
    tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
        let is_sent = async {
            while !ringshard::Selectable::is_ready(&mut server) {
                tokio::task::yield_now().await;
            }
        };
        tokio::select! {
            reply = client.call::<u64, u64>(&1) => panic!("{reply:?}"),
            () = is_sent => {}
        }
    });
    assert_eq!(waiting(&mut server), []);
}

/// A kill can cut a write only where it crosses a page, which lines of 32 bytes never do.
fn log(channel: &Channel) -> impl FnMut(&str, u64) + use<> {
    let mut file = File::options().create(true).append(true).open(channel.folder.join(".log")).unwrap();
    move |event, order| file.write_all(format!("{event:<10} {order:<20}\n").as_bytes()).unwrap()
}

pub fn serve_for_ever(args: &[String]) {
    let channel = Channel::of(args);
    let (mut server, mut log) = (server(&channel), log(&channel));
    say("ready");
    loop {
        if let Ok((order, replier)) = server.recv::<u64>() {
            log(if replier.caller().is_redelivered() { "again" } else { "served" }, *order);
            replier.send(&*order).unwrap();
        }
    }
}

/// Its timeouts are so short that they race with the server.
pub fn order_for_ever(args: &[String]) {
    let channel = Channel::of(args);
    let (mut client, mut log) = (client(&channel), log(&channel));
    say("ready");
    for order in u64::from(std::process::id()) << 32.. {
        let outcome =
            match client.request::<u64, u64>(&order, Some(Duration::from_micros(order % 7 * (order % 97)))) {
                Ok(reply) if *reply == order => "answered",
                Ok(_) => "garbled",
                Err(error) if error.may_be_served => "perhaps",
                Err(_) => "withdrawn",
            };
        log(outcome, order);
    }
}

#[test]
fn executions_agree_with_outcomes_under_random_kills() {
    let kills = env::var("RINGSHARD_KILLS").map_or(60, |kills| kills.parse().unwrap());
    for at_most_once in [false, true] {
        let channel = Channel::new(Kind::Service);
        let _keeper = attach(|| channel.service().at_most_once(at_most_once).client()).unwrap();
        let start = |index: usize| {
            let process =
                if index == 0 { channel.spawn(serve_for_ever) } else { channel.spawn(order_for_ever) };
            process.expect("ready");
            Some(process)
        };
        let (mut processes, mut random) = ([0, 1].map(start), Xoshiro256PlusPlus::seed_from_u64(20));
        for _ in 0..kills {
            thread::sleep(Duration::from_micros(random.random_range(0..4000)));
            let victim = random.random_range(0..2);
            processes[victim].take().map(Process::kill);
            processes[victim] = start(victim);
        }
        drop(processes);

        let (text, mut events) =
            (fs::read_to_string(channel.folder.join(".log")).unwrap(), HashMap::<_, Vec<_>>::new());
        for (event, order) in text.lines().map(|line| line.split_at(10)) {
            events.entry(order.trim()).or_default().push(event.trim());
        }
        for (order, events) in &events {
            let count = |event| events.iter().filter(|found| **found == event).count();
            let (first, again) = (count("served"), count("again"));
            let is_right = first <= 1
                && count("garbled") == 0
                && (count("withdrawn") == 0 || first + again == 0)
                && (count("answered") == 0 || first + again >= 1)
                && (!at_most_once || again == 0);
            assert!(is_right, "{order}: {events:?}");
        }
        assert!(text.contains("withdrawn") && text.contains("answered"));
    }
}
