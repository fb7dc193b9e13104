//! `ringshard similar`

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use ringshard::word2vec::Vectors;

use crate::command::output::printable;

/// List the words nearest to others: a line for each, with the word, a tab and the cosine
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ringshard similar vectors.bin king -k 5\n  ringshard similar vectors.bin king - man + woman"
)]
pub struct Similar {
    /// word2vec text or binary, GloVe text, or safetensors, compressed or not
    vectors: PathBuf,
    /// The words to look up, each in turn; those with + or - between them make one analogy
    #[arg(required = true, value_name = "WORD")]
    words: Vec<OsString>,
    /// Neighbours of each word
    #[arg(short, default_value_t = 10)]
    k: usize,
}

/// Words, each with whether it is subtracted.
type Query<'a> = Vec<(&'a [u8], bool)>;

fn queries(arguments: &[OsString]) -> Vec<Query<'_>> {
    let (mut queries, mut sign) = (Vec::<Query<'_>>::new(), None);
    let mut words = arguments
        .iter()
        .flat_map(|argument| argument.as_bytes().split(|byte| *byte == b' '))
        .filter(|word| !word.is_empty())
        .peekable();
    while let Some(word) = words.next() {
        let operator = [("+", false), ("-", true), ("\u{2212}", true)]
            .into_iter()
            .find(|(text, _)| text.as_bytes() == word);
        match (sign.take(), queries.last_mut(), operator) {
            (Some(is_subtracted), Some(query), _) => query.push((word, is_subtracted)),
            (_, Some(_), Some((_, subtracts))) if words.peek().is_some() => sign = Some(subtracts),
            _ => queries.push(vec![(word, false)]),
        }
    }
    queries
}

/// Up to five words that are one or two slips away, ignoring case: the nearest first, and then the most frequent.
fn spellings(vectors: &Vectors, word: &[u8]) -> Vec<String> {
    let lower = |word| String::from_utf8_lossy(word).to_lowercase();
    let wanted = lower(word);
    let (length, most) = (wanted.chars().count(), if wanted.chars().count() > 4 { 2 } else { 1 });
    let distance = |index| {
        let other = Some(lower(vectors.word(index)))
            .filter(|other| length <= 100 && other.chars().count().abs_diff(length) <= most)?;
        Some((strsim::osa_distance(&wanted, &other), index)).filter(|found| found.0 <= most)
    };
    let mut found: Vec<_> = (0..vectors.len()).filter_map(distance).collect();
    found.sort_unstable();
    found.iter().take(5).map(|found| printable(vectors.word(found.1))).collect()
}

impl Similar {
    pub fn run(self) -> Result<()> {
        let (vectors, queries) = (Vectors::load(&self.vectors)?, queries(&self.words));
        let find = |word: &[u8]| {
            vectors.find(word).ok_or_else(|| {
                let hint = match spellings(&vectors, word) {
                    near if near.is_empty() => "case matters, and rare words have no vector".into(),
                    near => format!("did you mean: {}", near.join(", ")),
                };
                anyhow!(
                    "\"{}\" is not among the {} words of {:?}\n  {hint}",
                    printable(word),
                    vectors.len(),
                    self.vectors
                )
            })
        };
        let side = |query: &Query<'_>, wanted| {
            query.iter().filter(|term| term.1 == wanted).map(|term| find(term.0)).collect::<Result<Vec<_>>>()
        };
        let sides = queries
            .iter()
            .map(|query| Ok((side(query, false)?, side(query, true)?)))
            .collect::<Result<Vec<_>>>()?;
        if sides.is_empty() {
            return Err(crate::command::error::Usage("there is no word to look up".into()).into());
        }
        let mut out = io::stdout().lock();
        for (query, (added, subtracted)) in queries.iter().zip(sides) {
            if queries.len() > 1 {
                let terms: String = query
                    .iter()
                    .map(|(word, minus)| format!(" {} {}", if *minus { '-' } else { '+' }, printable(word)))
                    .collect();
                let _ = writeln!(io::stderr(), "{}:", &terms[3..]);
            }
            for (other, cosine) in vectors.similar(&added, &subtracted, self.k)? {
                writeln!(out, "{}\t{cosine:.4}", printable(vectors.word(other)))?;
            }
        }
        Ok(())
    }
}
