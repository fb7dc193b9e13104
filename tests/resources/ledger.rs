//! Leases, among processes that are killed and stopped.

use std::path::Path;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use ringshard::Error;
use ringshard::inspect::Folder;
use ringshard::resources::{Ledger, Resources};

use crate::common::{Process, files_in, folder, say, wait_until};

fn parse(text: &str) -> Resources {
    text.parse().unwrap()
}

/// The cores need not exist, since nothing is pinned.
fn ledger(folder: &Path, total: &str) -> Ledger {
    let ledger = Ledger::open(Some(folder)).unwrap();
    ledger.amend(&parse(total)).unwrap();
    ledger
}

#[test]
fn leases_are_whole_and_particular() {
    let folder = folder();
    let ledger =
        ledger(folder.path(), "cores:[900-903];cpus:3;cpus(lab):1;gpus:{a,b};ports:[80-80,90-99];mem:100");
    let take = |request| ledger.lease(&parse(request), "test");
    let first = take("cpus:1.5;gpus:1;ports:2;mem:60").unwrap();
    assert_eq!(*first.resources(), parse("cores:[900-901];cpus:1.5;gpus:{a};ports:[80-80,90-90];mem:60"));
    let half = take("cpus:0.5").unwrap();
    assert_eq!(half.cores(), [901]);

    let before = ledger.status().unwrap().free;
    for request in ["cpus:1;mem:41", "cpus:2", "cores:[903-903]", "gpus:2", "tpus:1"] {
        let error = take(request).unwrap_err().to_string();
        assert!(
            error.contains("free: cores:[902-902]")
                && error.contains(&format!("\"test\" (pid {}", std::process::id())),
            "{error}"
        );
    }
    assert_eq!(ledger.status().unwrap().free, before);
    assert_eq!(take("cpus(lab):1").unwrap().cores(), [903]);

    ledger.amend(&Resources::new()).unwrap();
    drop((first, half, ledger));
    assert_eq!(files_in(folder.path()), 0);
}

pub fn churn(args: &[String]) {
    let ledger = Ledger::open(Some(args[0].as_ref())).unwrap();
    say("ready");
    for request in ["cpus:1", "cpus:2;mem:1"].map(parse).iter().cycle() {
        match ledger.lease(request, "churn") {
            Ok(lease) => {
                let holder = |core: usize| format!("{}/{core}", args[1]);
                // Whoever else had the core meanwhile would put its own id there.
                let id = std::process::id().to_string();
                lease.cores().into_iter().for_each(|core| std::fs::write(holder(core), &id).unwrap());
                sleep(2);
                if lease.cores().into_iter().any(|core| std::fs::read_to_string(holder(core)).unwrap() != id)
                {
                    std::fs::write(format!("{}/twice", args[1]), "a core was leased twice").unwrap();
                }
            }
            Err(Error::Busy { .. } | Error::TimedOut { .. }) => sleep(1),
            Err(error) => std::fs::write(format!("{}/twice", args[1]), error.to_string()).unwrap(),
        }
    }
}

fn sleep(ms: u64) {
    std::thread::sleep(Duration::from_millis(ms));
}

#[test]
fn no_core_is_leased_twice_among_sixteen_that_are_killed() {
    let (folder, locks) = (folder(), folder());
    let ledger = ledger(folder.path(), "cores:[900-905];cpus:6");
    let start = || {
        let process =
            Process::spawn(churn, &[folder.path().to_str().unwrap(), locks.path().to_str().unwrap()]);
        process.expect("ready");
        process
    };
    let (mut processes, mut random) =
        (Vec::from_iter((0..16).map(|_| start())), rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(1));
    for _ in 0..std::env::var("RINGSHARD_KILLS").map_or(100, |kills| kills.parse().unwrap()) {
        std::thread::sleep(Duration::from_micros(random.random_range(0..10_000)));
        std::mem::replace(&mut processes[random.random_range(0..16)], start()).kill();
    }
    processes.into_iter().for_each(|process| _ = process.kill());
    let status = ledger.status().unwrap();
    assert!(status.holders.is_empty() && status.free == status.total);
    assert_eq!(
        (std::fs::read_to_string(locks.path().join("twice")).ok(), files_in(locks.path()) > 1),
        (None, true)
    );
}

#[test]
fn one_that_is_stopped_inside_the_ledger_is_named() {
    let (folder, locks) = (folder(), folder());
    let ledger = ledger(folder.path(), "cores:[900-905];cpus:6");
    let process = Process::spawn(churn, &[folder.path().to_str().unwrap(), locks.path().to_str().unwrap()]);
    let inspector = Folder::new(Some(folder.path())).unwrap().open("ringshard.ledger").unwrap();
    wait_until("it stops with the lock", || {
        process.resume();
        sleep(1);
        process.stop();
        inspector.snapshot().unwrap().peer(0).is_some()
    });
    let error = ledger.lease(&parse("cpus:1"), "test").unwrap_err().to_string();
    assert!(error.contains(&format!("pid {}", process.pid())) && error.contains("stopped"), "{error}");
    process.kill();
    ledger.lease(&parse("cpus:6"), "test").unwrap();
}
