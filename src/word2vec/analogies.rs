//! Scores vectors on analogies, by 3CosAdd.
//!
//! A question's score for a word is a sum of three cosines. Questions share their words, so each distinct word's cosines
//! are computed once, for a block of the vocabulary at a time.

use std::path::Path;

use serde::Serialize;

use super::Vectors;
use super::lexicon::{Lexicon, read_text};
use super::split::is_space;
use crate::kernel::Kernels;
use crate::{Error, Result};

/// The words in a block, and the questions that are answered in one pass over the vocabulary.
const BLOCK: usize = 128;
const BATCH: usize = 1 << 15;

/// How many of a file's analogies vectors solve. [`Vectors::score_analogies`] has an example.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct AnalogyScore {
    /// The correct share of those covered, from 0 to 1. Nothing, if none is covered.
    pub accuracy: Option<f64>,
    /// The questions that were answered correctly.
    pub correct: usize,
    /// Those of which all four words have a vector.
    pub covered: usize,
    /// All the questions.
    pub total: usize,
    /// For a whole file, each section's name and score.
    #[serde(skip)]
    pub sections: Vec<(String, AnalogyScore)>,
}

impl AnalogyScore {
    fn add(&mut self, is_correct: Option<bool>) {
        self.total += 1;
        self.covered += usize::from(is_correct.is_some());
        self.correct += usize::from(is_correct == Some(true));
        self.accuracy = (self.covered > 0).then(|| self.correct as f64 / self.covered as f64);
    }
}

impl Vectors {
    /// Scores a file with a question `a b c d` on each line, and `: name` before each section. The answer is the word
    /// nearest to `b - a + c` in the whole vocabulary, other than those three. Case is ignored.
    ///
    /// ```
    /// # let folder = tempfile::tempdir()?;
    /// # let (vectors, questions) = (folder.path().join("vectors.txt"), folder.path().join("questions.txt"));
    /// # std::fs::write(&vectors, "man 1 0 0\nwoman 0 1 0\nking 1 0 1\nqueen 0 1 1\napple 1 1 -1\n")?;
    /// std::fs::write(&questions, ": family\nman woman king queen\n")?;
    /// let score = ringshard::word2vec::Vectors::load(&vectors)?.score_analogies(&questions)?;
    /// assert_eq!((score.accuracy, score.sections[0].0.as_str()), (Some(1.0), "family"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn score_analogies(&self, path: impl AsRef<Path>) -> Result<AnalogyScore> {
        let (path, lexicon, kernels) = (path.as_ref(), Lexicon::new(self), Kernels::new()?);
        let wrong = |what: String| {
            let remedy = "give four words on each line, and \": name\" before each section";
            Error::Invalid(format!("cannot read analogies from {path:?}: {what}\n  {remedy}"))
        };
        let (mut score, mut questions, mut places) = (AnalogyScore::default(), Vec::new(), Vec::new());
        for (line, number) in read_text(path)?.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).zip(1..) {
            let words: Vec<_> = line.split(|byte| is_space(*byte)).filter(|word| !word.is_empty()).collect();
            match (line, &words[..]) {
                ([] | [b'#', ..] | [b'/', b'/', ..], _) => {}
                ([b':', name @ ..], _) => score
                    .sections
                    .push((String::from_utf8_lossy(name.trim_ascii()).into(), AnalogyScore::default())),
                (_, &[a, b, c, d]) => {
                    let found = [a, b, c, d].map(|word| lexicon.find(word));
                    let is_covered = found.iter().all(Option::is_some);
                    places.push((score.sections.len().checked_sub(1), is_covered.then_some(questions.len())));
                    questions.extend(is_covered.then(|| found.map(Option::unwrap_or_default)));
                }
                _ => return Err(wrong(format!("line {number} has {} word(s)", words.len()))),
            }
        }
        if places.is_empty() {
            return Err(wrong("it has none".into()));
        }
        let answers: Vec<_> =
            questions.chunks(BATCH).flat_map(|batch| self.answer(kernels, &lexicon, batch)).collect();
        for (section, question) in places {
            let is_correct = question.map(|index| answers[index] == Some(questions[index][3]));
            score.add(is_correct);
            section.into_iter().for_each(|section| score.sections[section].1.add(is_correct));
        }
        Ok(score)
    }

    fn answer(&self, kernels: Kernels, lexicon: &Lexicon, questions: &[[usize; 4]]) -> Vec<Option<usize>> {
        let mut given: Vec<_> = questions.iter().flat_map(|question| &question[..3]).copied().collect();
        given.sort_unstable();
        given.dedup();
        let units: Vec<_> = given.iter().map(|word| self.unit(kernels, *word)).collect();
        let places: Vec<_> = questions
            .iter()
            .map(|question| [0, 1, 2].map(|n| given.partition_point(|word| *word < question[n])))
            .collect();

        let mut best = vec![(f32::NEG_INFINITY, None); questions.len()];
        // The block's unit vectors by columns, and each given word's cosines with them.
        let (mut block, mut cosines) = (vec![0.0; self.dim() * BLOCK], vec![[0.0; BLOCK]; given.len()]);
        for first in (0..self.len()).step_by(BLOCK) {
            let count = BLOCK.min(self.len() - first);
            for index in 0..count {
                block[index..]
                    .iter_mut()
                    .step_by(BLOCK)
                    .zip(self.unit(kernels, first + index))
                    .for_each(|(into, value)| *into = value);
            }
            cosines
                .iter_mut()
                .zip(&units)
                .for_each(|(cosines, unit)| kernels.combine_rows(unit, &block, cosines));
            for ((question, places), best) in questions.iter().zip(&places).zip(&mut best) {
                let [a, b, c] = places.map(|place| &cosines[place]);
                let score = |index: usize| b[index] - a[index] + c[index];
                if (0..BLOCK).fold(false, |any, index| any | (score(index) > best.0)) {
                    for index in 0..count {
                        let word = lexicon.canonical[first + index];
                        if score(index) > best.0 && !question[..3].contains(&word) {
                            *best = (score(index), Some(word));
                        }
                    }
                }
            }
        }
        best.into_iter().map(|best| best.1).collect()
    }
}
