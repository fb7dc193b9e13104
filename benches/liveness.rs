//! How soon a blocked receiver or rank hears of a death, and what waiting costs it.

use std::process::{Child, Command};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use nix::time::ClockId;
use ringshard::group::{Group, Reduction};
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

/// The time from the death of `victim` until `block` returns.
fn report_delay<T>(
    mut victim: Child,
    pause: Duration,
    block: impl FnOnce() -> ringshard::Result<T>,
) -> Duration {
    let killer = spawn(move || {
        sleep(pause);
        let killed = Instant::now();
        victim.kill().and_then(|()| victim.wait()).unwrap();
        killed
    });
    assert!(matches!(block(), Err(Error::PeerDied(_))));
    let reported = Instant::now();
    reported - killer.join().unwrap()
}

fn on_a_queue(pause: Duration) -> Duration {
    let (mut receiver, sender) = connect(60_000);
    report_delay(sender, pause, || receiver.recv::<u64>().map(drop))
}

fn reduce_for_ever(mut group: Group) -> ringshard::Result<()> {
    let mut values = vec![0.0_f32; 1 << 16];
    loop {
        group.all_reduce(&mut values, Reduction::Sum)?;
    }
}

/// Until the last of three survivors has heard.
fn in_a_group(pause: Duration) -> Duration {
    let name = format!("bench-liveness-group-{}", std::process::id());
    let victim = Command::new("/proc/self/exe").args(["reduce", &name]).spawn().unwrap();
    let joining =
        [(); 3].map(|()| Group::named(&name)).map(|builder| spawn(move || builder.join(4).unwrap()));
    let ranks = joining.map(|thread| thread.join().unwrap()).map(|group| spawn(|| reduce_for_ever(group)));
    report_delay(victim, pause, || {
        ranks.map(|thread| thread.join().unwrap()).into_iter().collect::<Result<(), _>>()
    })
}

/// The receiving process's share of a core, in percent.
fn cpu(interval_ms: u64) -> f64 {
    let (mut receiver, mut sender) = connect(interval_ms);
    let used = || Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap());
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
    if let [_, role, name] = &std::env::args().collect::<Vec<_>>()[..]
        && role == "reduce"
    {
        reduce_for_ever(Group::named(name).join(4).unwrap()).unwrap();
    }
    for (place, delay) in [("on a queue", on_a_queue as fn(_) -> _), ("in a group of 4", in_a_group)] {
        let mut delays: Vec<_> =
            (0..KILLS).map(|kill| delay(Duration::from_micros(20_000 + 317 * kill))).collect();
        delays.sort_unstable();
        let (median, worst) = (delays[delays.len() / 2], delays[delays.len() - 1]);
        println!("death reported {place} after: median {median:.1?}, worst {worst:.1?}");
    }
    println!("receiver's CPU: idle {:.2}%, with a message every 5 ms {:.2}%", cpu(60_000), cpu(5));
}
