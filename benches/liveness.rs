//! How soon a blocked receiver hears of its sender's death, and what waiting costs it.

use std::process::{Child, Command};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use nix::time::ClockId;
use ringshard::{Error, Queue, Receiver};

const KILLS: u64 = 101;

/// A receiver whose sender is a process that sends a number at this interval.
fn connect(interval_ms: u64) -> (Receiver, Child) {
    let name = format!("bench-liveness-{}", std::process::id());
    let mut receiver = Queue::named(&name).keep_open(true).receiver().unwrap();
    let sender =
        Command::new("/proc/self/exe").args(["send", &name, &interval_ms.to_string()]).spawn().unwrap();
    assert_eq!(*receiver.recv::<u64>().unwrap(), 0);
    (receiver, sender)
}

fn report_delay(pause: Duration) -> Duration {
    let (mut receiver, mut sender) = connect(60_000);
    let killer = spawn(move || {
        sleep(pause);
        let killed = Instant::now();
        sender.kill().and_then(|()| sender.wait()).unwrap();
        killed
    });
    assert!(matches!(receiver.recv::<u64>(), Err(Error::PeerDied(_))));
    let reported = Instant::now();
    reported - killer.join().unwrap()
}

/// The receiver's share of a core, in percent.
fn cpu(interval_ms: u64) -> f64 {
    let (mut receiver, mut sender) = connect(interval_ms);
    let used = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
    let (before, started) = (used(), Instant::now());
    while let Some(left) = Duration::from_secs(5).checked_sub(started.elapsed()) {
        assert!(matches!(receiver.recv_timeout::<u64>(left), Ok(_) | Err(Error::TimedOut { .. })));
    }
    let share = (used() - before).div_duration_f64(started.elapsed());
    sender.kill().and_then(|()| sender.wait()).unwrap();
    while receiver.try_recv::<u64>().is_ok() {}
    100.0 * share
}

fn main() {
    if let [_, role, name, interval_ms] = &std::env::args().collect::<Vec<_>>()[..]
        && role == "send"
    {
        let mut sender = Queue::named(name).sender().unwrap();
        for number in 0..u64::MAX {
            sender.send(&number).unwrap();
            sleep(Duration::from_millis(interval_ms.parse().unwrap()));
        }
    }
    let mut delays: Vec<_> =
        (0..KILLS).map(|kill| report_delay(Duration::from_micros(20_000 + 317 * kill))).collect();
    delays.sort_unstable();
    println!(
        "death reported after: median {:.1?}, worst {:.1?}",
        delays[delays.len() / 2],
        delays[delays.len() - 1]
    );
    println!("receiver's CPU: idle {:.2}%, with a message every 5 ms {:.2}%", cpu(60_000), cpu(5));
}
