//! `ringshard demo`

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result, ensure};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use ringshard::word2vec::{Settings, Trainer};

use crate::command::train;

const SENTENCES: usize = 200_000;
/// Each sentence ends in a number below this, so that there are words enough for two blocks.
const NUMBERS: u32 = 100;
const NEIGHBOURS: usize = 5;

/// Things of one kind, and what is said of them. Two things never share a sentence, so that only
/// their company can show them to be alike.
const TOPICS: [(&str, &str); 6] = [
    ("cat dog horse rabbit goat fox sheep wolf", "runs sleeps hunts furry wild tame barn paws"),
    ("apple pear plum cherry peach mango grape lemon", "ripens sweet juicy orchard peeled sliced jam seeds"),
    ("copper iron silver gold zinc nickel tin lead", "melts shiny forged mined alloy wire heavy ore"),
    ("violin piano flute drum harp cello trumpet oboe", "plays tuned loud melody concert solo notes band"),
    ("rain snow fog hail wind frost thunder sleet", "falls cold forecast clouds sudden winter storm sky"),
    ("truck train bus ship tram plane ferry taxi", "arrives late fast ticket engine route driver cargo"),
];
const FILLERS: [&str; 8] = ["the", "a", "and", "of", "is", "very", "often", "there"];

/// Train on a small generated corpus in real processes, and show what was learned
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard demo")]
pub struct Demo {}

fn words(list: &str) -> Vec<&str> {
    list.split(' ').collect()
}

fn write_corpus(mut out: impl Write) -> io::Result<()> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let topics = TOPICS.map(|(things, company)| (words(things), words(company)));
    for sentence in 0..SENTENCES {
        let (things, company) = &topics[sentence % topics.len()];
        let place = random.random_range(0..8);
        for index in 0..8 {
            let list = if index == place {
                things
            } else if random.random() {
                company
            } else {
                &FILLERS[..]
            };
            write!(out, "{} ", list.choose(&mut random).expect("no list is empty"))?;
        }
        writeln!(out, "{}", random.random_range(0..NUMBERS))?;
    }
    out.flush()
}

impl Demo {
    pub fn run(self) -> Result<()> {
        let corpus = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
        write_corpus(BufWriter::new(&corpus)).context("cannot write a temporary file; set TMPDIR")?;
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&corpus));

        let mut out = io::stdout();
        writeln!(out, "Workers send frames through shared memory, and each shard trains half of the rows:")?;
        let mut settings = Settings::default();
        (settings.shards, settings.epochs) = (Some(2), 3);
        let (vectors, report) =
            train::train(Trainer::new(settings).workers(2), &[path.into()], |role, pid| {
                let _ = writeln!(out, "  {role:<9} pid {pid}");
            })?;
        writeln!(
            out,
            "\n{}\n\nNearest neighbours, none of which ever shared a sentence with the word:",
            train::summary(&report)
        )?;

        let mut right = 0;
        for things in TOPICS.map(|(things, _)| words(things)) {
            let index = vectors.find(things[0].as_bytes()).context("a word of the corpus has no vector")?;
            let nearest = vectors.similar(&[index], &[], NEIGHBOURS)?;
            let nearest: Vec<_> =
                nearest.iter().map(|found| String::from_utf8_lossy(vectors.word(found.0))).collect();
            right += nearest.iter().filter(|word| things.contains(&word.as_ref())).count();
            writeln!(out, "  {:<7} {}", things[0], nearest.join(", "))?;
        }
        let all = TOPICS.len() * NEIGHBOURS;
        writeln!(
            out,
            "\n{right} of {all} are of the right kind. Next: ringshard train CORPUS -o vectors.bin"
        )?;
        ensure!(right == all, "the vectors did not learn the corpus");
        Ok(())
    }
}
