//! Stamps, and what the inspector makes of them. Times are bounded from below alone.

use std::time::Duration;

use ringshard::inspect::{Inspector, Snapshot};
use ringshard::{Received, Service, Stamps, WorkQueue};

use crate::fixture::{Site, receive, send};

const PAUSE: Duration = Duration::from_millis(30);

fn snapshot(site: &Site) -> Snapshot {
    Inspector::open(format!("{}/c", site.dir())).unwrap().snapshot().unwrap()
}

/// `receive` takes a message that has just been sent. A reply is two records.
#[track_caller]
fn assert_timed(site: &Site, slot: usize, receive: impl FnOnce()) {
    std::thread::sleep(PAUSE);
    let before = snapshot(site);
    assert!(
        before.oldest_unread_s(slot) >= Some(PAUSE.as_secs_f64())
            && before.peer(slot).unwrap().latency.is_none()
    );
    receive();
    let after = snapshot(site);
    let latency = after.peer(slot).unwrap().latency.unwrap();
    assert!(latency.samples <= 2 && latency.max_ns >= PAUSE.as_nanos() as u64, "{latency:?}");
    assert!((latency.max_ns / 10 * 9..=latency.max_ns).contains(&latency.p99_ns), "{latency:?}");
    assert!(
        latency.p50_ns == latency.p99_ns || latency.samples == 2 && latency.p50_ns < latency.p99_ns,
        "{latency:?}"
    );
}

#[test]
fn every_kind_of_receiver_is_timed() {
    let site = Site::new();
    let (mut sender, mut receiver) = (site.queue().sender().unwrap(), site.queue().receiver().unwrap());
    send(&mut sender, 0..1);
    assert_timed(&site, 0, || assert!(Received::age(&receiver.recv::<[u64]>().unwrap()) >= Some(PAUSE)));
    assert_eq!(snapshot(&site).oldest_unread_s(0), None);
    assert!(site.output("inspect c").1.contains("WORST"));
    assert!(site.output("metrics").1.contains("role=\"receiver\",slot=\"0\",quantile=\"0.99\"} "));

    for is_lossy in [false, true] {
        let site = Site::new();
        let (mut sender, mut receiver) =
            (site.broadcast().sender().unwrap(), site.broadcast().lossy(is_lossy).receiver().unwrap());
        send(&mut sender, 0..1);
        assert_timed(&site, 1, || assert!(Received::age(&receiver.recv::<[u64]>().unwrap()) >= Some(PAUSE)));
    }

    let site = Site::new();
    let work = WorkQueue::named("c").dir(site.dir());
    let mut receiver = work.receiver().unwrap();
    send(&mut work.sender().unwrap(), 0..1);
    assert_timed(&site, 0, || receiver.recv::<[u64]>().unwrap().ack());

    let site = Site::new();
    let service = Service::named("c").dir(site.dir());
    let (mut server, mut client) = (service.server().unwrap(), service.client().unwrap());
    client.send(&1_u8).unwrap();
    assert_timed(&site, 0, || server.recv::<u8>().unwrap().1.send(&2_u8).unwrap());
    assert_timed(&site, 1, || drop(client.recv::<u8>().unwrap()));
}

#[test]
fn a_stream_is_sampled_and_samples_take_no_room() {
    let fits = [Stamps::Off, Stamps::Sampled, Stamps::All].map(|stamps| {
        let site = Site::new();
        let (mut sender, mut receiver) =
            (site.queue().stamps(stamps).sender().unwrap(), site.queue().receiver().unwrap());
        let mut stamped = 0;
        for number in 0..100_000 {
            send(&mut sender, number..number + 1);
            stamped += u64::from(Received::stamp(&receiver.recv::<[u64]>().unwrap()).is_some());
        }
        let timed = snapshot(&site).peer(0).unwrap().latency.map_or(0, |latency| latency.samples);
        match stamps {
            Stamps::Off => assert_eq!((stamped, timed), (0, 0)),
            Stamps::Sampled => assert!((10..20_000).contains(&stamped) && timed <= stamped, "{stamped}"),
            _ => assert_eq!(stamped, 100_000),
        }
        send(&mut sender, 7..8);
        assert_eq!(receive(&mut receiver), 7);
        let mut fresh = site.queue().stamps(stamps).sender().unwrap();
        (0..).take_while(|_| fresh.try_send(&0_u64).is_ok()).count()
    });
    assert_eq!(fits, [255, 255, 102]);
}
