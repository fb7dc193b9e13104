//! A client that withdraws, against one server or a dying one and its successor.

use loom::thread;

use super::Gate;
use crate::protocol::spsc::model_ends::{Sender, TYPE_ID, new_event, new_lane};
use crate::protocol::spsc::{Lane, Record, with_footer};
use crate::segment::SlotToken;
use crate::sys::Word;
use crate::sys::model::{check, region};

fn service() -> (Lane, Word, Sender) {
    let lane = new_lane();
    let client = Sender::new(lane.writer(&SlotToken::for_model(0), new_event()).unwrap());
    (lane, region(8).word(0), client)
}

fn ask(client: &mut Sender, number: u8) -> Record {
    client.send(number, 8);
    client.writer.last_record(TYPE_ID, 8)
}

/// A server's life. It gives each request that it took, and whether as a redelivery. One that `dies` releases none.
fn serve(lane: &Lane, gate: &Word, dies: bool) -> Vec<(u8, bool)> {
    let (mut reader, gate) = (lane.reader(&SlotToken::for_model(1)).unwrap(), Gate(gate.clone()));
    let (inherited, mut served) = (gate.last_taken(), Vec::new());
    while let Some(request) = reader.seek().unwrap() {
        if gate.take(&reader, request) {
            served.push((reader.view::<[u8]>(request).unwrap()[0], request.end() <= inherited));
            if dies {
                break;
            }
        }
        reader.pass(request);
        reader.release();
    }
    served
}

#[test]
fn a_request_is_either_withdrawn_or_served() {
    check(3, || {
        let (lane, gate, mut client) = service();
        let withdrawer = Gate(gate.clone());
        let server = thread::spawn(move || serve(&lane, &gate, false));
        let withdrawn = [1, 2].map(|number| {
            let request = ask(&mut client, number);
            withdrawer.withdraw(&mut client.writer, request)
        });
        let served = server.join().unwrap();
        assert_eq!(withdrawn, [1, 2].map(|number| !served.contains(&(number, false))));
    });
}

#[test]
fn a_successor_serves_nothing_that_was_withdrawn_and_knows_a_redelivery() {
    check(3, || {
        let (lane, gate, mut client) = service();
        let request = ask(&mut client, 1);
        let (their_lane, their_gate) = (lane.clone(), gate.clone());
        let servers =
            thread::spawn(move || [true, true].map(|dies| serve(&their_lane, &their_gate, dies)).concat());
        let is_withdrawn = Gate(gate.clone()).withdraw(&mut client.writer, request);
        let served = servers.join().unwrap();
        assert_eq!(is_withdrawn, served.is_empty());
        assert!([(1, false), (1, true)].starts_with(&served), "{served:?}");
        assert_eq!(serve(&lane, &gate, false), []);
    });
}

#[test]
fn a_client_that_dies_while_it_withdraws_leaves_the_lane_whole() {
    check(3, || {
        let (lane, gate, mut client) = service();
        let request = ask(&mut client, 1);
        let (their_lane, their_gate) = (lane.clone(), gate.clone());
        let server = thread::spawn(move || serve(&their_lane, &their_gate, false));
        client.writer.erase(request);
        drop(client);
        ask(&mut Sender::new(lane.writer(&SlotToken::for_model(0), new_event()).unwrap()), 2);
        let served = [server.join().unwrap(), serve(&lane, &gate, false)].concat();
        assert!([(1, false), (2, false)].ends_with(&served) && !served.is_empty(), "{served:?}");
    });
}

#[test]
fn a_request_is_never_seen_without_its_footer() {
    check(3, || {
        let (lane, gate, mut client) = service();
        let (ours, theirs) = (Gate(gate.clone()), Gate(gate));
        let server = thread::spawn(move || {
            let mut reader = lane.reader(&SlotToken::for_model(1)).unwrap();
            reader.seek().unwrap().inspect(|request| assert_eq!(theirs.footer(&reader, *request), Some(77)));
        });
        ours.announce_footers();
        client.await_room(with_footer(3), 8).unwrap();
        client.writer.write_with_footer(TYPE_ID, (3, 8), 77, |payload| payload.fill(1)).unwrap();
        server.join().unwrap();
    });
}

#[test]
fn a_server_that_first_sees_a_request_erased_takes_no_stale_bytes_for_the_next() {
    check(3, || {
        let (lane, gate, mut client) = service();
        // A lap later, this payload lies where the header after the request does.
        client.send(1, 96);
        client.send(1, 128);
        assert_eq!(serve(&lane, &gate, false).len(), 2);
        client.await_room(8, 8).unwrap();
        let (their_lane, their_gate) = (lane.clone(), gate.clone());
        let server = thread::spawn(move || serve(&their_lane, &their_gate, false));
        let request = ask(&mut client, 2);
        assert_eq!(Gate(gate).withdraw(&mut client.writer, request), server.join().unwrap().is_empty());
    });
}
