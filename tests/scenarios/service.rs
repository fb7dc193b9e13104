//! What only a service promises, and the scenarios on the way back from server to client.

use std::thread;
use std::time::Duration;

use ringshard::{Caller, Client, Error, RequestId, Result, Server};

use crate::common::{DEADLINE, Process, attach, hear, say};
use crate::fixture::{Channel, Kind, assert_died, number_of, numbered};

const BRIEF: Duration = Duration::from_millis(20);

fn client(channel: &Channel) -> Client {
    attach(|| channel.service().client()).unwrap()
}

fn server(channel: &Channel) -> Server {
    attach(|| channel.service().server()).unwrap()
}

fn ask(client: &mut Client, number: u64) -> RequestId {
    client.send_timeout(&numbered(number)[..], DEADLINE).unwrap()
}

fn call(client: &mut Client, number: u64) -> Result<u64> {
    client.call_timeout::<[u64], [u64]>(&numbered(number), DEADLINE).map(|reply| number_of(&reply))
}

fn reply(client: &mut Client) -> Result<(RequestId, u64)> {
    client.recv_timeout::<[u64]>(DEADLINE).map(|(id, reply)| (id, number_of(&reply)))
}

/// The next request, whatever clients have died.
fn request(server: &mut Server) -> (Caller, u64) {
    loop {
        match server.recv_timeout::<[u64]>(DEADLINE) {
            Err(Error::PeerDied(_)) => {}
            next => return next.map(|(request, replier)| (replier.caller(), number_of(&request))).unwrap(),
        }
    }
}

fn answer(server: &mut Server, (caller, number): (Caller, u64)) {
    server.replier(caller).send_timeout(&numbered(number)[..], DEADLINE).unwrap();
}

/// Sends as many requests as each line says, and reads no reply.
pub fn obey_as_client(args: &[String]) {
    let mut client = client(&Channel::of(args));
    while let Some(count) = hear() {
        (0..count.parse().unwrap()).for_each(|number| _ = ask(&mut client, number));
        say("ok");
    }
}

/// Echoes requests, as each line says.
pub fn obey_as_server(args: &[String]) {
    let mut server = server(&Channel::of(args));
    while let Some(order) = hear() {
        match order.split_once(' ').map(|(verb, count)| (verb, count.parse::<usize>().unwrap())) {
            Some((verb @ ("echo" | "reverse"), count)) => {
                let batch = if verb == "echo" { 1 } else { count };
                for _ in 0..count / batch {
                    let requests: Vec<_> = (0..batch).map(|_| request(&mut server)).collect();
                    requests.into_iter().rev().for_each(|request| answer(&mut server, request));
                }
            }
            // Stops half way through a reply, until told to go on.
            _ => {
                let (request, replier) = server.recv::<[u64]>().unwrap();
                let sent = replier.send_with(|sender| {
                    let mut claim = sender.claim_slice::<[u64]>(5)?;
                    claim[..2].copy_from_slice(&request[..2]);
                    say("ok");
                    hear();
                    claim[2..].copy_from_slice(&request[2..]);
                    claim.commit();
                    Ok(())
                });
                sent.unwrap();
            }
        }
        say("ok");
    }
}

fn spawn(channel: &Channel, role: impl Fn(&[String]), order: &str) -> Process {
    let process = channel.spawn(role);
    process.order(order);
    process
}

#[test]
fn replies_are_matched_with_several_in_flight_and_out_of_order() {
    let channel = Channel::new(Kind::Service);
    let (mut clients, server) = ([client(&channel), client(&channel)], channel.spawn(obey_as_server));
    for start in (0..1000).step_by(20) {
        let mut asked = [vec![], vec![]];
        for number in start..start + 20 {
            let index = number as usize % 2;
            asked[index].push((ask(&mut clients[index], number), number));
        }
        server.order("reverse 20");
        for (client, asked) in clients.iter_mut().zip(asked) {
            asked.into_iter().rev().for_each(|expected| assert_eq!(reply(client).unwrap(), expected));
            assert_fails!(client.try_recv::<[u64]>(), Error::Empty);
        }
    }
}

#[test]
fn m1_a_dead_server_is_an_error_on_every_call_until_another_comes() {
    let channel = Channel::new(Kind::Service);
    let mut early = client(&channel);
    let id = ask(&mut early, 0);
    let pid = spawn(&channel, obey_as_server, "echo 1").kill();
    assert_eq!(reply(&mut early).unwrap(), (id, 0));
    let mut clients = [early, client(&channel)];
    for client in &mut clients {
        // More than a lane holds.
        (1..200).for_each(|number| assert_died(call(client, number), "server", pid));
        assert_died(reply(client), "server", pid);
    }
    let successor = spawn(&channel, obey_as_server, "echo 0");
    successor.tell("echo 1000000");
    let [mut early, mut late] = clients;
    // Each must read the stale replies, or the server waits for it.
    thread::scope(|scope| {
        for client in [&mut early, &mut late] {
            scope.spawn(|| {
                while client.recv_timeout::<[u64]>(BRIEF).is_ok() {}
                assert_eq!(call(client, 777).unwrap(), 777);
            });
        }
    });
}

#[test]
fn a_closed_server_is_an_error_on_every_call() {
    let channel = Channel::new(Kind::Service);
    let mut client = client(&channel);
    spawn(&channel, obey_as_server, "echo 0").finish();
    (0..200).for_each(|number| assert_fails!(call(&mut client, number), Error::Closed));
}

#[test]
fn m1_m2_a_server_is_killed_mid_reply_and_its_successor_answers() {
    let channel = Channel::new(Kind::Service);
    let mut client = client(&channel);
    // A lane of replies wraps after 64.
    for number in 0..70 {
        let id = ask(&mut client, number);
        let pid = spawn(&channel, obey_as_server, "claim").kill();
        assert!(client.peers().is_empty());
        assert_died(reply(&mut client), "server", pid);
        spawn(&channel, obey_as_server, "echo 1").finish();
        assert_eq!(reply(&mut client).unwrap(), (id, number));
    }
}

#[test]
fn m3_m10_m15_a_server_is_stopped_mid_reply() {
    let channel = Channel::new(Kind::Service);
    let mut client = client(&channel);
    let (id, server) = (ask(&mut client, 1), spawn(&channel, obey_as_server, "claim"));
    server.stop();
    let stalled = client.recv_timeout::<[u64]>(10 * BRIEF);
    assert_fails!(stalled, Error::TimedOut { .. }, "server", &server.pid().to_string(), "is stopped");
    server.resume();
    server.order("go on");
    assert_eq!(reply(&mut client).unwrap(), (id, 1));

    let canceller = client.canceller();
    let blocked = thread::spawn(move || call(&mut client, 2));
    thread::sleep(BRIEF);
    canceller.cancel();
    assert_fails!(blocked.join().unwrap(), Error::Cancelled);
}

#[test]
fn a_call_never_gets_the_reply_to_one_that_timed_out() {
    let channel = Channel::new(Kind::Service);
    let (mut client, server) = (client(&channel), channel.spawn(obey_as_server));
    assert_fails!(client.call_timeout::<[u64], [u64]>(&numbered(1), BRIEF), Error::TimedOut { .. });
    server.tell("echo 2");
    assert_eq!(call(&mut client, 2).unwrap(), 2);
}

#[test]
fn a_client_never_gets_its_predecessors_replies() {
    for end in [|client: Process| _ = client.kill(), Process::finish] {
        let channel = Channel::new(Kind::Service);
        let (mut server, predecessor) = (server(&channel), spawn(&channel, obey_as_client, "3"));
        // One is answered in time, one is answered late, and one is not even read in time.
        let [early, late] = [(); 2].map(|()| request(&mut server));
        answer(&mut server, early);
        end(predecessor);
        let mut successor = client(&channel);
        let id = ask(&mut successor, 77);
        answer(&mut server, late);
        for _ in 0..2 {
            let request = request(&mut server);
            answer(&mut server, request);
        }
        assert_eq!(reply(&mut successor).unwrap(), (id, 77));
        assert_fails!(successor.try_recv::<[u64]>(), Error::Empty);
    }
}

/// Answers one request again and again until its client's lane is full. Returns how often.
fn flood(server: &mut Server, caller: Caller) -> usize {
    (0..1000).take_while(|_| server.replier(caller).try_send(&numbered(0)[..]).is_ok()).count()
}

#[test]
fn m1_m10_m15_a_client_that_does_not_read_is_named_and_its_death_frees_the_server() {
    let channel = Channel::new(Kind::Service);
    let (mut server, deaf) = (server(&channel), spawn(&channel, obey_as_client, "1"));
    let (caller, _) = request(&mut server);
    flood(&mut server, caller);
    let stalled = server.replier(caller).send_timeout(&numbered(0)[..], BRIEF);
    assert_fails!(stalled, Error::TimedOut { .. }, "client", &deaf.pid().to_string());
    let pid = deaf.kill();
    (0..3).for_each(|_| answer(&mut server, (caller, 0)));
    assert_died(server.recv_timeout::<[u64]>(DEADLINE), "client", pid);

    let _deaf = spawn(&channel, obey_as_client, "1");
    let (caller, _) = request(&mut server);
    flood(&mut server, caller);
    server.canceller().cancel();
    assert_fails!(server.replier(caller).send_timeout(&numbered(0)[..], DEADLINE), Error::Cancelled);
}

#[test]
fn a_predecessors_death_costs_a_slow_client_no_reply() {
    let channel = Channel::new(Kind::Service);
    let (mut server, predecessor) = (server(&channel), spawn(&channel, obey_as_client, "1"));
    let first = request(&mut server);
    answer(&mut server, first);
    predecessor.kill();
    let mut successor = client(&channel);
    let id = ask(&mut successor, 0);
    let (caller, _) = request(&mut server);
    for _ in 0..flood(&mut server, caller) {
        assert_eq!(successor.try_recv::<[u64]>().expect("a reply that was sent").0, id);
    }
}

#[test]
fn a_reply_to_a_dead_client_does_not_wait_for_its_idle_successor() {
    let channel = Channel::new(Kind::Service);
    let predecessor = spawn(&channel, obey_as_client, "1");
    let mut server = server(&channel);
    let (caller, _) = request(&mut server);
    server.replier(caller).send(&[0_u64; 100][..]).unwrap();
    let sent = server.replier(caller).send_with(|sender| {
        predecessor.kill();
        let _idle = client(&channel);
        // It needs the space of the padding before it, which only a reader frees.
        sender.send_timeout(&[0_u64; 480][..], Duration::from_secs(2))
    });
    sent.unwrap();
}

#[test]
fn m18_a_client_keeps_replies() {
    let channel = Channel::new(Kind::Service);
    let (mut client, server) = (client(&channel), channel.spawn(obey_as_server));
    server.tell("echo 1000");
    let [first, second] = [0, 1].map(|number| client.call::<[u64], [u64]>(&numbered(number)).unwrap().keep());
    (2..50).for_each(|number| assert_eq!(call(&mut client, number).unwrap(), number));
    assert_eq!([number_of(&first), number_of(&second)], [0, 1]);
    drop((second, first));
    (50..1000).for_each(|number| assert_eq!(call(&mut client, number).unwrap(), number));
}
