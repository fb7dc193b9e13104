//! What a message costs to wait for, and what idling costs, by the number of channels that one thread waits on.

use std::time::{Duration, Instant};

use nix::time::ClockId;
use ringshard::{Async, Error, Queue, Receiver, Selectable, Selector, Sender, select};

const MESSAGES: u32 = 20_000;
const IDLE: Duration = Duration::from_secs(5);
/// For the first, shorter sleeps to pass.
const SETTLING: Duration = Duration::from_millis(200);

fn cpu_time() -> Duration {
    ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap().into()
}

/// The process's share of a core while others wait.
fn idle_percent() -> f64 {
    std::thread::sleep(SETTLING);
    let before = cpu_time();
    std::thread::sleep(IDLE);
    100.0 * (cpu_time() - before).div_duration_f64(IDLE)
}

/// Sends on each channel by turns, and waits for each answer. Returns the round trip, and then the idle share.
fn drive(mut senders: Vec<Sender>, mut answers: Receiver) -> (Duration, f64) {
    let mut ask = |number: u32| {
        let count = senders.len();
        senders[number as usize % count].send(&number).unwrap();
        assert_eq!(*answers.recv::<u32>().unwrap(), number);
    };
    (0..2000).for_each(&mut ask);
    let started = Instant::now();
    (0..MESSAGES).for_each(ask);
    (started.elapsed() / MESSAGES, idle_percent())
}

/// Returns false once the senders have closed.
fn answer(receiver: &mut Receiver, answers: &mut Sender) -> bool {
    match receiver.try_recv::<u32>() {
        Ok(number) => answers.send(&*number).is_ok(),
        Err(error) => matches!(error, Error::Empty),
    }
}

fn by_select(mut receivers: Vec<Receiver>, mut answers: Sender) {
    loop {
        let mut handles = Vec::from_iter(receivers.iter_mut().map(|one| one as &mut dyn Selectable));
        let index = select(&mut handles, None).unwrap();
        if !answer(&mut receivers[index], &mut answers) {
            return;
        }
    }
}

fn by_selector(mut receivers: Vec<Receiver>, mut answers: Sender) {
    let mut selector = Selector::new().unwrap();
    receivers.iter_mut().enumerate().for_each(|(key, receiver)| selector.add(key, receiver).unwrap());
    while answer(&mut receivers[selector.wait(None).unwrap()], &mut answers) {}
}

fn by_tokio(receivers: Vec<Receiver>, answers: Sender) {
    let answers = std::sync::Arc::new(std::sync::Mutex::new(answers));
    tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
        let mut tasks = tokio::task::JoinSet::new();
        for receiver in receivers {
            let (mut receiver, answers) = (Async::new(receiver), answers.clone());
            tasks.spawn(async move {
                while let Ok(number) = receiver.recv::<u32>().await {
                    answers.lock().unwrap().send(&*number).unwrap();
                }
            });
        }
        tasks.join_all().await;
    });
}

fn main() {
    let queue = |index: usize| {
        Queue::named(format!("bench-events-{}-{index}", std::process::id())).capacity(4096).max_senders(1)
    };
    println!("{:10}{:>10}{:>14}{:>12}", "", "channels", "round trip", "idle CPU");
    for (name, serve) in [("select", by_select as fn(_, _)), ("Selector", by_selector), ("tokio", by_tokio)] {
        for channels in [1, 100, 1000] {
            let ends = |index| (queue(index).sender().unwrap(), queue(index).receiver().unwrap());
            let ((senders, receivers), (answering, answers)) =
                ((0..channels).map(ends).unzip(), ends(channels));
            let server = std::thread::spawn(move || serve(receivers, answering));
            let (round_trip, idle) = drive(senders, answers);
            server.join().unwrap();
            println!("{name:10}{channels:>10}{round_trip:>14.1?}{idle:>11.3}%");
        }
    }
}
