//! From a recording to the live ring.

use nix::sys::signal::{SIGSTOP, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use ringshard::Error;
use ringshard::inspect::Inspector;

use crate::common::wait_until;
use crate::fixture::{Site, message, receive, send};

#[test]
fn receivers_start_anywhere_and_go_live_while_the_sender_goes_on() {
    const LAST: u64 = 60_000;
    let site = &Site::new();
    let mut sender = site.broadcast().sender().unwrap();
    let running = site.record(site.recorder().file_bytes(256 << 10));
    send(&mut sender, 0..5000);
    std::thread::scope(|scope| {
        for first in [0, 1234, 4999, 5000, 20_000] {
            let mut receiver = site.recording().catch_up(&site.broadcast(), first).unwrap();
            scope.spawn(move || {
                for number in first..LAST {
                    assert_eq!((receiver.sequence(), receive(&mut receiver)), (Some(number), number));
                }
                assert!(matches!(receiver.recv::<[u64]>(), Err(Error::Closed)));
            });
        }
        send(&mut sender, 5000..LAST);
        drop(sender);
    });
    running.stop();
}

#[test]
fn padding_that_the_recorder_has_released_is_no_gap() {
    let site = Site::new();
    let mut sender = site.broadcast().sender().unwrap();
    let recorder = site.start_recorder("");
    let await_recorder = || {
        let inspector = Inspector::open(format!("{}/c", site.dir())).unwrap();
        wait_until("all is released", || {
            inspector.snapshot().unwrap().rings[0].recorder_lag_bytes == Some(0)
        });
    };
    send(&mut sender, 0..35);
    await_recorder();
    // It does not fit before the ring's end, and is never committed.
    drop(sender.claim_slice::<[u64]>(200).unwrap());
    await_recorder();
    let pid = Pid::from_raw(recorder.0.id() as i32);
    kill(pid, SIGSTOP).and_then(|()| waitpid(pid, Some(WaitPidFlag::WUNTRACED))).unwrap();
    let end = (35..).find(|number| sender.try_send(&message(*number)[..]).is_err()).unwrap();

    let mut receiver = site.recording().catch_up(&site.broadcast(), 0).unwrap();
    (0..end).for_each(|number| assert_eq!(receive(&mut receiver), number));
}

#[test]
fn it_holds_the_sender_back_only_once_it_is_live() {
    let site = Site::new();
    let (mut sender, running) = (site.broadcast().sender().unwrap(), site.record(site.recorder()));
    let mut receiver = site.recording().catch_up(&site.broadcast(), 0).unwrap();
    send(&mut sender, 0..1000);
    running.stop();
    (0..1000).for_each(|number| assert_eq!(receive(&mut receiver), number));
    assert!(matches!(receiver.try_recv::<[u64]>(), Err(Error::Empty)));
    assert!((0..1000).any(|_| sender.try_send(&1_u64).is_err()));
}

#[test]
fn a_gap_is_told_once_and_exactly() {
    for is_lossy in [false, true] {
        let site = Site::new();
        let mut sender = site.broadcast().sender().unwrap();
        // The first gap is in the recording, and the second after it.
        for (first, count) in [(0, 10), (1000, 1)] {
            let mut recorder = site.attach(site.recorder().count(count));
            send(&mut sender, first..first + 10);
            recorder.run().map(|()| drop(recorder)).unwrap();
            send(&mut sender, first + 10..first + 1000);
        }
        let mut receiver = site.recording().catch_up(&site.broadcast().lossy(is_lossy), 9).unwrap();
        let mut seen = Vec::new();
        while receiver.sequence() != Some(2000) {
            seen.push(
                receiver.try_recv::<[u64]>().map(|message| message[0]).map_err(|error| error.to_string()),
            );
        }
        let errors = Vec::from_iter(seen.iter().filter_map(|found| found.as_ref().err()));
        assert!(
            errors.iter().all(|error| error.contains("lacks"))
                && errors.len() == if is_lossy { 0 } else { 2 },
            "{seen:?}"
        );
        assert_eq!(
            (Vec::from_iter(seen.into_iter().flatten()), receiver.missed()),
            (vec![9, 999, 1999], 1988)
        );
    }
}

#[test]
fn what_was_not_recorded_is_refused() {
    let site = Site::recorded(|builder| builder.max_bytes(16 << 10), 1000);
    assert!(site.recording().catch_up(&site.broadcast(), 0).unwrap_err().to_string().contains("starts at"));
    let other = ringshard::Broadcast::named("other").dir(site.dir());
    assert!(matches!(site.recording().catch_up(&other, 999), Err(Error::Mismatch { .. })));
    // The broadcast has been made anew, and the sequences go on.
    let mut receiver = site.recording().catch_up(&site.broadcast(), 999).unwrap();
    send(&mut site.broadcast().sender().unwrap(), 1000..1002);
    assert_eq!([(); 3].map(|()| receive(&mut receiver)), [999, 1000, 1001]);
    assert_eq!(receiver.sequence(), Some(1002));
}
