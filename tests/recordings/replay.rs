//! Replay, which sends stretches of like messages in a loop of their own.

use std::time::Duration;

use ringshard::recording::{Entry, Replay};
use ringshard::{Message, Queue, Stamps, Untyped};

use crate::fixture::Site;

const MESSAGES: u64 = 300;

#[test]
fn replay_gives_what_reading_does_up_to_any_sequence_or_time() {
    for stamps in [Stamps::Off, Stamps::Sampled, Stamps::All] {
        let site = Site::new();
        let mut sender = site.broadcast().stamps(stamps).sender().unwrap();
        let running = site.record(site.recorder().count(MESSAGES));
        for number in 0..MESSAGES {
            match number % 70 {
                13 | 14 => sender.send(&(number as i64)).unwrap(),
                40 => sender.send(&[number; 3][..]).unwrap(),
                _ => sender.send(&number).unwrap(),
            }
            if number % 50 == 0 {
                std::thread::sleep(Duration::from_millis(12));
            }
        }
        running.1.join().unwrap();
        let (mut recording, mut read, mut times) = (site.recording(), Vec::new(), Vec::new());
        while let Some(Entry::Message(message)) = recording.read().unwrap() {
            read.push((message.type_id, message.payload.to_vec()));
            times.push(message.time_ns);
        }
        assert_eq!((read.len(), read[13].0), (MESSAGES as usize, i64::TYPE.id()));

        let queue = Queue::named("again").dir(site.dir());
        let (mut sender, mut receiver) = (queue.sender().unwrap(), queue.receiver().unwrap());
        let flat_out = Replay::new().speed(f64::INFINITY);
        for (last, &time_ns) in times.iter().enumerate() {
            let until_then = times.partition_point(|time| *time <= time_ns);
            for (replay, count) in
                [(flat_out.to_sequence(last as u64), last + 1), (flat_out.to_time(time_ns), until_then)]
            {
                let sent = replay.run(&mut site.recording(), &mut sender, |fault| panic!("{fault:?}"));
                assert_eq!(sent.unwrap(), count as u64, "{replay:?}");
                for (type_id, payload) in &read[..count] {
                    let found = receiver.try_recv::<Untyped>().unwrap();
                    assert_eq!((found.type_id(), found.bytes()), (*type_id, &payload[..]), "{replay:?}");
                }
            }
        }
    }
}
