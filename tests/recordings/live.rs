//! A recorder beside live peers.

use std::time::Duration;

use ringshard::recording::{Entry, Recorder};
use ringshard::{Error, Stamps};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::common::DEADLINE;
use crate::fixture::{Seen, Site, message, numbered, receive, send};

#[test]
fn a_queue_is_recorded_whole_and_its_receiver_still_gets_everything() {
    let site = Site::new();
    let (mut receiver, mut early) = (site.queue().receiver().unwrap(), site.queue().sender().unwrap());
    send(&mut early, 0..3);
    assert_eq!(receive(&mut receiver), 0);
    let (running, mut late) =
        (site.record(site.recorder()), site.queue().stamps(Stamps::All).sender().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(move || send(&mut early, 3..5000));
        scope.spawn(move || send(&mut late, 10_000..15_000));
        assert_eq!((1..10_000).map(|_| receive(&mut receiver)).filter(|number| *number < 5000).count(), 4999);
    });
    running.1.join().unwrap();
    let (mut recording, mut next) = (site.recording(), [1, 10_000]);
    for sequence in 0..9999 {
        let Some(Entry::Message(found)) = recording.read().unwrap() else { panic!("no message {sequence}") };
        assert_eq!((found.sequence, found.sender_pid), (sequence, std::process::id()));
        assert_eq!(found.get::<[u64]>().unwrap(), message(next[found.sender]));
        assert!(found.sender == 0 || found.stamp_ns.is_some());
        next[found.sender] += 1;
    }
    assert!(recording.read().unwrap().is_none());
}

#[test]
fn a_slow_recorder_holds_the_sender_back_by_name_and_a_dead_one_does_not() {
    for is_queue in [false, true] {
        let site = Site::new();
        let (mut receiver, mut sender) = match is_queue {
            true => (site.queue().receiver().unwrap(), site.queue().sender().unwrap()),
            false => (site.broadcast().receiver().unwrap(), site.broadcast().sender().unwrap()),
        };
        let recorder = site.start_recorder("");
        let pid = nix::unistd::Pid::from_raw(recorder.0.id() as i32);
        nix::sys::signal::kill(pid, nix::sys::signal::SIGSTOP).unwrap();
        nix::sys::wait::waitpid(pid, Some(nix::sys::wait::WaitPidFlag::WUNTRACED)).unwrap();
        let mut sent = 0;
        let error = loop {
            match sender.send_timeout(&message(sent)[..], Duration::from_millis(20)) {
                Ok(()) => sent = receive(&mut receiver) + 1,
                Err(error) => break error,
            }
        };
        assert!(sent < 100 && error.to_string().contains(&format!("recorder (pid {pid})")), "{error}");
        assert!(site.output("doctor c").1.contains("held back by its recorder"));
        assert!(matches!(site.recorder().attach(site.file("other")), Err(Error::Busy { .. })));

        drop(recorder);
        for number in sent..500 {
            send(&mut sender, number..number + 1);
            assert_eq!(receive(&mut receiver), number);
        }
        let running = site.record(site.recorder());
        send(&mut sender, 500..501);
        running.stop();
        let seen = site.read();
        match is_queue {
            true => assert_eq!(seen, [Seen::Gap(0, None), Seen::Message(0, 500)]),
            false => assert!(
                matches!(seen[..], [Seen::Gap(0, Some(499 | 500)), .., Seen::Message(500, 500)]),
                "{seen:?}"
            ),
        }
    }
}

#[test]
fn a_successor_goes_on_with_no_gap_while_the_ring_has_the_rest() {
    let site = Site::new();
    let mut sender = site.broadcast().sender().unwrap();
    send(&mut sender, 0..100);
    for first in [100, 110, 120] {
        let mut recorder = site.attach(site.recorder().count(10));
        send(&mut sender, if first == 100 { 100..115 } else { first + 5..first + 15 });
        recorder.run().unwrap();
    }
    assert_eq!(site.read(), numbered(100..130));

    // A new segment of the same name counts from zero again.
    drop(sender);
    // A child that another test is starting may have shared the sender's lock, and so kept the old one.
    let _ = std::fs::remove_file(format!("{}/c", site.dir()));
    let mut sender = site.broadcast().sender().unwrap();
    send(&mut sender, 130..132);
    site.attach(site.recorder().count(2)).run().unwrap();
    assert_eq!(site.read()[30..], [Seen::Gap(130, None), Seen::Message(130, 130), Seen::Message(131, 131)]);
    let other = Recorder::of_queue("other").dir(site.dir()).attach(site.file("rec"));
    assert!(matches!(other, Err(Error::Mismatch { .. })));
}

#[test]
fn a_lossy_recorder_holds_nobody_back_and_counts_what_it_misses() {
    for is_forced in [false, true] {
        let site = Site::new();
        let mut sender = site.broadcast().lossy_only(is_forced).sender().unwrap();
        let mut recorder = site.attach(site.recorder().lossy(!is_forced));
        assert_eq!(recorder.why_lossy().is_some(), is_forced);
        send(&mut sender, 0..1000);
        drop(sender);
        recorder.run().unwrap();
        assert_eq!(site.read(), [Seen::Gap(0, Some(999)), Seen::Message(999, 999)]);
    }
}

#[derive(Debug, PartialEq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, align(64))]
struct Wide {
    values: [u64; 8],
}
ringshard::message!(Wide { values }, type_id = 1);

#[derive(Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Other {
    values: [f64; 8],
}
ringshard::message!(Other { values }, type_id = 1);

#[test]
fn messages_keep_their_types_and_alignment_up_to_the_largest() {
    let site = Site::new();
    let (running, mut sender) =
        (site.record(Recorder::of_broadcast("c")), site.broadcast().stamps(Stamps::All).sender().unwrap());
    let most = sender.max_message_bytes();
    for bytes in (0..=most).rev().step_by(61) {
        sender.send_timeout(&vec![7_u8; bytes][..], DEADLINE).unwrap();
        sender.send_timeout(&Wide { values: [bytes as u64; 8] }, DEADLINE).unwrap();
    }
    drop(sender);
    running.1.join().unwrap();
    let mut recording = site.recording();
    for bytes in (0..=most).rev().step_by(61) {
        assert!(
            matches!(recording.read().unwrap(), Some(Entry::Message(found)) if found.payload == vec![7; bytes])
        );
        let Some(Entry::Message(found)) = recording.read().unwrap() else { panic!() };
        assert_eq!(
            (found.get::<Wide>().unwrap().values[7], found.stamp_ns),
            (bytes as u64, Some(found.time_ns))
        );
        assert!(matches!(found.get::<Other>(), Err(Error::WrongType { .. })));
    }
}
