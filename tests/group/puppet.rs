//! A rank that is a real process, and makes the calls that it is told to.

use std::path::Path;
use std::thread;
use std::time::Duration;

use ringshard::group::{Buffer, Group, Reduction};
use ringshard::{Error, Result};

use crate::common::{Process, hear, say};

/// Long enough for a loan, and for several steps without one.
const LEN: usize = 100_000;

/// A result, or an error's kind, the rank that it blames and its message.
fn report(outcome: Result<String>) {
    let error = match outcome {
        Ok(line) => return say(line),
        Err(error) => error,
    };
    let (kind, peer) = match &error {
        Error::PeerDied(peer) => ("died", Some(peer)),
        Error::PeerLeft { peer, .. } => ("left", Some(peer)),
        Error::TimedOut { peer, .. } => ("late", peer.as_ref()),
        Error::Cancelled => ("cancelled", None),
        _ => ("failed", None),
    };
    let rank = peer.and_then(|peer| peer.rank).map_or(String::new(), |rank| format!(" {rank}"));
    say(format_args!("{kind}{rank}: {}", error.to_string().replace('\n', " ")));
}

fn summary(values: &[i32]) -> String {
    if values.iter().all(|value| *value == values[0]) { format!("all {}", values[0]) } else { "mixed".into() }
}

fn obey(mut group: Group) {
    let mut buffer: Option<Buffer<i32>> = None;
    say(format_args!("joined {} of {}", group.rank(), group.size()));
    while let Some(line) = hear() {
        let (verb, number) = line.split_once(' ').map_or((&*line, 0), |(verb, n)| (verb, n.parse().unwrap()));
        let ok = |()| "ok".to_owned();
        let sum = |group: &mut Group, data: &mut [i32]| {
            data.fill(group.rank() as i32 + 1);
            group.all_reduce(data, Reduction::Sum).map(|()| summary(data))
        };
        say("calling");
        report(match verb {
            "barrier" => (0..number.max(1)).try_for_each(|_| group.barrier()).map(ok),
            "sum" => sum(&mut group, &mut vec![0; LEN]),
            "alloc" => group.alloc(LEN).map(|new| buffer = Some(new)).map(ok),
            "lend" => sum(&mut group, buffer.as_mut().unwrap()),
            "fill" => Ok(buffer.as_mut().unwrap()).map(|buffer| buffer.fill(number as i32)).map(ok),
            "look" => Ok(summary(buffer.as_ref().unwrap())),
            "send" => group.send(number, &vec![0; LEN]).map(ok),
            "recv" => group.recv_vec::<i32>(number).map(|values| summary(&values)),
            "timeout" => {
                group.set_timeout((number > 0).then(|| Duration::from_millis(number as u64)));
                Ok(ok(()))
            }
            "cancel" => {
                let canceller = group.canceller();
                thread::spawn(move || canceller.cancel()).join().map(|()| Ok(ok(()))).unwrap()
            }
            "regroup" => group.regroup().map(|new| {
                assert_eq!((group.size(), group.completed()), (new.previous_ranks.len(), new.completed));
                format!("lost {:?}, kept {:?}, completed {}", new.lost, new.previous_ranks, new.completed)
            }),
            _ => panic!("unknown verb {verb}"),
        });
    }
}

pub fn by_name(args: &[String]) {
    let (rank, size) = (args[1].parse().unwrap(), args[2].parse().unwrap());
    say("calling");
    Group::named("g").dir(&args[0]).rank(rank).join(size).map_or_else(|error| report(Err(error)), obey);
}

pub fn from_env(_: &[String]) {
    Group::from_env().map_or_else(|error| report(Err(error)), obey);
}

pub struct Puppet(pub Process);

impl Puppet {
    /// Starts one, without waiting for it to have joined.
    pub fn spawn(folder: &Path, rank: usize, size: usize) -> Self {
        let process =
            Process::spawn(by_name, &[folder.to_str().unwrap(), &rank.to_string(), &size.to_string()]);
        process.expect("calling");
        Self(process)
    }

    pub fn group<const SIZE: usize>(folder: &Path) -> [Self; SIZE] {
        let puppets = std::array::from_fn(|rank| Self::spawn(folder, rank, SIZE));
        for (rank, puppet) in puppets.iter().enumerate() {
            puppet.expect(&format!("joined {rank} of {SIZE}"));
        }
        puppets
    }

    pub fn start(&self, call: &str) {
        self.0.tell(call);
        self.0.expect("calling");
    }

    /// Starts a call, and waits until it sleeps in it.
    pub fn block_in(&self, call: &str) {
        self.start(call);
        self.0.await_sleep();
    }

    /// Its answer, which must start so.
    #[track_caller]
    pub fn expect(&self, start: &str) -> String {
        let line = self.0.hear();
        assert!(line.starts_with(start), "{line:?} does not start with {start:?}");
        line
    }

    #[track_caller]
    pub fn call(&self, call: &str, start: &str) -> String {
        self.start(call);
        self.expect(start)
    }
}

#[track_caller]
pub fn all_call(puppets: &[&Puppet], call: &str, start: &str) {
    puppets.iter().for_each(|puppet| puppet.start(call));
    for puppet in puppets {
        puppet.expect(start);
    }
}
