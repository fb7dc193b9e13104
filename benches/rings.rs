//! The instructions of sending and receiving, with both ends on one core.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ringshard::{Queue, Receiver, Sender};

const MESSAGES: u64 = 256;

/// Times a burst of 32-byte messages. `receive` returns the sum of their first words.
fn burst(
    criterion: &mut Criterion,
    name: &str,
    send: impl Fn(&mut Sender, u64),
    receive: impl Fn(&mut Receiver) -> u64,
) {
    let queue = Queue::named(format!("bench-rings-{}", std::process::id()));
    let (mut sender, mut receiver) = (queue.sender().unwrap(), queue.receiver().unwrap());
    criterion.benchmark_group("burst").throughput(Throughput::Elements(MESSAGES)).bench_function(
        name,
        |bencher| {
            bencher.iter(|| {
                (0..MESSAGES).for_each(|number| send(&mut sender, black_box(number)));
                assert_eq!(receive(&mut receiver), MESSAGES * (MESSAGES - 1) / 2);
            });
        },
    );
}

fn rings(criterion: &mut Criterion) {
    let copy = |sender: &mut Sender, number| sender.send([number; 4].as_slice()).unwrap();
    let claim = |sender: &mut Sender, number| {
        let mut words = sender.claim_slice::<[u64]>(4).unwrap();
        words.fill(number);
        words.commit();
    };
    let singly = |receiver: &mut Receiver| (0..MESSAGES).map(|_| receiver.recv::<[u64]>().unwrap()[0]).sum();
    let batch = |receiver: &mut Receiver| {
        let mut sum = 0;
        receiver.recv_batch(MESSAGES as usize, |words: &[u64]| sum += words[0]).unwrap();
        sum
    };
    burst(criterion, "send, receive singly", copy, singly);
    burst(criterion, "send, receive a batch", copy, batch);
    burst(criterion, "claim and commit, receive a batch", claim, batch);
}

criterion_group!(benches, rings);
criterion_main!(benches);
