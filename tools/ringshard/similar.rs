//! `ringshard similar`

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ringshard::word2vec::Vectors;

use crate::output::printable;

/// List the words nearest to others: a line for each, with the word, a tab and the cosine
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard similar vectors.bin king -k 5")]
pub struct Similar {
    /// word2vec text or binary, or GloVe text, compressed or not
    vectors: PathBuf,
    /// The words to look up, each in turn
    #[arg(required = true, value_name = "WORD")]
    words: Vec<OsString>,
    /// Neighbours of each word
    #[arg(short, default_value_t = 10)]
    k: usize,
}

impl Similar {
    pub fn run(self) -> Result<()> {
        let vectors = Vectors::load(&self.vectors)?;
        let find = |word: &OsString| {
            vectors.find(word.as_bytes()).with_context(|| {
                let (len, path) = (vectors.len(), &self.vectors);
                format!("{word:?} is not among the {len} words of {path:?}\n  case matters, and rare words have no vector")
            })
        };
        let mut out = io::stdout().lock();
        for index in self.words.iter().map(find).collect::<Result<Vec<_>>>()? {
            if self.words.len() > 1 {
                eprintln!("{}:", printable(vectors.word(index)));
            }
            for (other, cosine) in vectors.nearest(index, self.k)? {
                writeln!(out, "{}\t{cosine:.4}", printable(vectors.word(other)))?;
            }
        }
        Ok(())
    }
}
