//! Skip-gram requests that join in a frame.

use std::path::Path;

use ringshard::shard::{Handlers, Shard, Split, Table};
use ringshard::word2vec::{SkipGramHandler, SkipGramRequest};
use ringshard::{Frame, Framer, Queue};

use crate::common::{Process, folder};

const WORDS: usize = 6;

fn request() -> SkipGramRequest {
    SkipGramRequest::new(0, 1, 0.01, 119).hierarchical(&[3, 4, 5], &[0, 1, 0]).unwrap()
}

fn send(queue: &Queue, request: &SkipGramRequest, frames: usize, copies: usize) {
    let (mut sender, mut framer) = (queue.sender().unwrap(), Framer::new(9));
    for _ in 0..frames {
        let mut frame = sender.claim_frame(&mut framer, 512).unwrap();
        (0..copies).for_each(|_| frame.stack(request).unwrap());
        assert_eq!(frame.frame().len(), 1);
        frame.commit();
    }
}

pub fn send_joined_requests(args: &[String]) {
    ["seen", "applied"].iter().for_each(|name| send(&Queue::named(*name).dir(&args[0]), &request(), 1, 11));
}

/// The table after a shard has applied all that is on the queue.
fn apply(folder: &Path, queue: &Queue) -> Vec<[f32; 2]> {
    let table = Table::named("table").dir(folder).split(Split::Columns).create(3 * WORDS, 2).unwrap();
    table.write_rows(1, &[0.5, -2.0]).unwrap();
    let handler = SkipGramHandler::new(&[1; WORDS], 2).unwrap();
    Shard::join(&table, 0)
        .unwrap()
        .run(&mut [queue.receiver().unwrap()], Handlers::new().with(handler))
        .unwrap();
    let mut rows = vec![[0.0; 2]; table.rows()];
    rows.iter_mut().zip(0..).for_each(|(row, id)| table.pull(&[id], row).unwrap());
    rows
}

#[test]
fn a_joined_request_trains_as_eleven_separate_ones() {
    let folder = folder();
    let queue = |name| Queue::named(name).dir(folder.path());
    Process::spawn(send_joined_requests, &[folder.path().to_str().unwrap()]).finish();
    let mut seen = queue("seen").receiver().unwrap();
    let frame = seen.recv::<Frame<SkipGramRequest>>().unwrap();
    assert_eq!(frame.entries().map(Result::unwrap).collect::<Vec<_>>(), [(&request(), 11)]);

    send(&queue("separate"), &request(), 11, 1);
    let joined = apply(folder.path(), &queue("applied"));
    assert_eq!(joined, apply(folder.path(), &queue("separate")));

    // word2vec's rule for hierarchical softmax, in f64.
    let (mut input, mut nodes) = ([0.5, -2.0], [[0.0_f64; 2]; 3]);
    for _ in 0..11 {
        let before = input;
        for (node, code) in nodes.iter_mut().zip([0.0, 1.0, 0.0]) {
            let step = 0.01 * (1.0 - code - 1.0 / (1.0 + (-node[0] * before[0] - node[1] * before[1]).exp()));
            for column in 0..2 {
                input[column] += step * node[column];
                node[column] += step * before[column];
            }
        }
    }
    for (row, expected) in [(1, input), (15, nodes[0]), (16, nodes[1]), (17, nodes[2])] {
        assert!((0..2).all(|column| (f64::from(joined[row][column]) - expected[column]).abs() < 1e-5));
    }
}

#[test]
fn negatives_move_the_word_towards_its_context_and_the_noise_away() {
    let folder = folder();
    let queue = Queue::named("requests").dir(folder.path());
    send(&queue, &SkipGramRequest::new(0, 1, 0.01, 119).negatives(50), 1, 1);
    let rows = apply(folder.path(), &queue);
    assert!(rows[WORDS][0] > 0.0 && rows[WORDS + 1..2 * WORDS].iter().all(|row| row[0] < 0.0), "{rows:?}");
}

#[test]
fn a_shard_with_part_of_each_row_refuses_requests() {
    let folder = folder();
    let queue = Queue::named("requests").dir(folder.path());
    send(&queue, &request(), 1, 1);
    let table = Table::named("table")
        .dir(folder.path())
        .split(Split::Columns)
        .shards(2)
        .create(3 * WORDS, 64)
        .unwrap();
    let handlers = Handlers::new().with(SkipGramHandler::new(&[1; WORDS], 64).unwrap());
    let error = Shard::join(&table, 0).unwrap().run(&mut [queue.receiver().unwrap()], handlers).unwrap_err();
    assert!(error.to_string().contains("whole rows of 64"), "{error}");
}
