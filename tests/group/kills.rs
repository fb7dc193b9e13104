//! Kills ranks at random moments, while they check a mix of collectives against the oracle.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::Signal;
use ringshard::group::{Group, Reduction};
use ringshard::{Error, Result};

use crate::common::{self, Process, hear, say};
use crate::fixture::{Random, SMALL, setting};
use crate::oracle::{Call, Case, Memory, REDUCTIONS};

const DEFAULT_KILLS: u64 = 40;

/// Checks one random case, and returns whether the ranks agree to go on.
fn step(group: &mut Group, random: &mut Random, is_ending: &AtomicBool) -> Result<bool> {
    let reduction = random.pick(&REDUCTIONS);
    let calls =
        [Call::AllReduce(reduction), random.pick(&Call::reducing(reduction)), random.pick(&Call::MOVES)];
    let case = Case {
        call: random.pick(&calls),
        len: random.pick(&[0, 3, 300, 1100, 3000]),
        memory: random.pick(&[
            Memory::Ordinary,
            Memory::Ordinary,
            Memory::Lent,
            Memory::Lent,
            Memory::LentByOddRanks,
        ]),
        root: random.below(group.size()),
        repeats: 10,
        random: Random(random.next()),
    };
    case.check_reduction::<f32>(group)?;
    let mut flag = [u8::from(is_ending.load(Relaxed))];
    group.all_reduce(&mut flag, Reduction::Max).map(|()| flag == [0])
}

/// All that it says must be the same on every survivor.
pub fn rank(args: &[String]) {
    static IS_ENDING: AtomicBool = AtomicBool::new(false);
    thread::spawn(|| IS_ENDING.store(hear().is_none(), Relaxed));
    let [rank, size, seed] = [1, 2, 3].map(|index| args[index].parse::<usize>().unwrap());
    let mut group = Group::named("g").dir(&args[0]).rank(rank).capacity(SMALL).join(size).unwrap();
    loop {
        let mut random = Random(seed as u64 ^ group.completed());
        let mut outcome = step(&mut group, &mut random, &IS_ENDING);
        if outcome.is_ok() {
            say(format_args!("running {:?}", group.ids()));
        }
        while let Ok(true) = outcome {
            outcome = step(&mut group, &mut random, &IS_ENDING);
        }
        match outcome {
            Ok(_) => return,
            Err(Error::PeerDied(_)) => {}
            Err(error) => panic!("rank {rank} was told of no death: {error}"),
        }
        let (completed, new) = (group.completed(), group.regroup().unwrap());
        assert_eq!(completed, new.completed, "deaths stop all ranks in the same collective");
        say(format_args!("{new:?} {:?}", group.ids()));
    }
}

/// Waits until exactly these ranks run together, and returns how often they regrouped on the way.
fn await_agreement(ranks: &[(String, Process)]) -> usize {
    let running = format!("running {:?}", Vec::from_iter(ranks.iter().map(|rank| &rank.0)));
    let story = |(_, process): &(String, Process)| {
        Vec::from_iter(std::iter::repeat_with(|| process.hear()).take_while(|line| *line != running))
    };
    let stories = Vec::from_iter(ranks.iter().map(story));
    assert!(stories.iter().all(|story| *story == stories[0]), "the survivors disagree: {stories:#?}");
    stories[0].iter().filter(|line| line.starts_with("Regrouped")).count()
}

#[test]
fn survivors_of_random_kills_agree_and_compute_right() {
    let (mut random, wanted) = (Random::seeded(), setting("RINGSHARD_KILLS").unwrap_or(DEFAULT_KILLS));
    let (mut kills, mut doubles, mut regroups) = (0, 0, 0);
    while kills < wanted {
        let (folder, size, seed) = (common::folder(), 3 + random.below(7), random.next().to_string());
        let spawn = |id: String| {
            let process =
                Process::spawn(rank, &[folder.path().to_str().unwrap(), &id, &size.to_string(), &seed]);
            (id, process)
        };
        let mut ranks = Vec::from_iter((0..size).map(|rank| spawn(rank.to_string())));
        await_agreement(&ranks);
        while ranks.len() > 1 {
            let is_double = ranks.len() > 3 && random.below(3) == 0;
            // The second may come at once, or about when the first is noticed.
            let delays_us = [3_000, random.pick(&[100, 5_000, 25_000])];
            let mut victims = Vec::new();
            for delay_us in &delays_us[..1 + usize::from(is_double)] {
                thread::sleep(Duration::from_micros(random.below(*delay_us) as u64));
                let (_, victim) = ranks.remove(random.below(ranks.len()));
                victim.signal(Signal::SIGKILL);
                victims.push(victim);
            }
            (kills, doubles) = (kills + victims.len() as u64, doubles + u64::from(is_double));
            regroups += await_agreement(&ranks);
        }
        ranks.into_iter().for_each(|(_, process)| process.finish());
        let left = Vec::from_iter(fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().file_name()));
        assert!(left.is_empty(), "{left:?} remain");
    }
    println!("{kills} kills, {doubles} of them just after another; {regroups} regroups");
}
