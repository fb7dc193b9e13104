//! A thousand channels under the usual limit of descriptors, in both processes.

use nix::sys::resource::{Resource, setrlimit};
use ringshard::{Queue, Receiver, Selector};

use super::*;

const CHANNELS: usize = 1000;
const PICKED: [usize; 3] = [0, 517, 999];

fn queues(folder: &str) -> impl Iterator<Item = Queue> {
    setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap();
    (0..CHANNELS).map(move |index| Queue::named(index.to_string()).dir(folder).capacity(4096).max_senders(1))
}

/// Sends each number that it hears on the channel of that number.
pub fn send_when_told(args: &[String]) {
    let mut senders = Vec::from_iter(queues(&args[0]).map(|queue| queue.sender().unwrap()));
    common::say("attached");
    while let Some(line) = common::hear() {
        let index: usize = line.parse().unwrap();
        senders[index].send(&(index as u64)).unwrap();
    }
}

fn by_select(receivers: &mut [Receiver]) {
    let choose = |receivers: &mut [Receiver], timeout| {
        select(&mut Vec::from_iter(receivers.iter_mut().map(|it| it as &mut dyn Selectable)), Some(timeout))
    };
    for index in PICKED {
        let idle = choose(receivers, Duration::from_millis(20)).unwrap_err().to_string();
        assert!(idle.contains("or 992 more"), "{idle}");
        common::say(index);
        assert_eq!(choose(receivers, DEADLINE).unwrap(), index);
        assert_eq!(*receivers[index].try_recv::<u64>().unwrap(), index as u64);
    }
}

fn by_selector(receivers: &mut [Receiver]) {
    let mut selector = Selector::new().unwrap();
    receivers.iter_mut().enumerate().for_each(|(key, receiver)| selector.add(key, receiver).unwrap());
    // Every channel, so that the sender must wake each.
    for index in 0..CHANNELS {
        common::say(index);
        loop {
            let key = selector.wait(Some(DEADLINE)).unwrap();
            match receivers[key].try_recv::<u64>() {
                Err(Error::Empty) => {}
                number => break assert_eq!((key, *number.unwrap()), (index, index as u64)),
            }
        }
    }
}

#[cfg(feature = "tokio")]
fn by_tokio(receivers: Vec<Receiver>) -> Vec<Receiver> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let receive = async |(index, receiver)| {
            let mut receiver = ringshard::Async::<Receiver>::new(receiver);
            assert_eq!(*receiver.recv::<u64>().await.unwrap(), index as u64);
            receiver.into_inner()
        };
        let tasks = Vec::from_iter(receivers.into_iter().enumerate().map(|it| tokio::spawn(receive(it))));
        tokio::time::sleep(Duration::from_millis(50)).await;
        (0..CHANNELS).for_each(common::say);
        let mut receivers = Vec::new();
        for task in tasks {
            receivers.push(task.await.unwrap());
        }
        receivers
    })
}

/// Says the number of each channel on which it wants a message.
pub fn wait_every_way(args: &[String]) {
    let mut receivers = Vec::from_iter(queues(&args[0]).map(|queue| queue.receiver().unwrap()));
    by_select(&mut receivers);
    by_selector(&mut receivers);
    #[cfg(feature = "tokio")]
    let mut receivers = by_tokio(receivers);
    let refusal = receivers.iter_mut().find_map(|receiver| receiver.pollable().err()).unwrap().to_string();
    assert!(refusal.contains("`ulimit -n` is 1024, and this call needs up to 1028"), "{refusal}");
    common::say("done");
}

#[test]
fn every_way_of_waiting_serves_a_thousand_channels_within_1024_descriptors() {
    let folder = folder();
    let sender = Process::spawn(send_when_told, &[folder.path().to_str().unwrap()]);
    sender.expect("attached");
    let receiver = Process::spawn(wait_every_way, &[folder.path().to_str().unwrap()]);
    std::iter::repeat_with(|| receiver.hear())
        .take_while(|line| line != "done")
        .for_each(|line| sender.tell(line));
    receiver.finish();
}
