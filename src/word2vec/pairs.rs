//! Scores vectors on pairs of words whose similarity people have judged.

use std::path::Path;

use serde::Serialize;

use super::Vectors;
use super::lexicon::{Lexicon, read_text};
use crate::kernel::Kernels;
use crate::{Error, Result};

/// How well vectors order a file's pairs. [`Vectors::score_pairs`] has an example.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PairScore {
    /// Spearman's correlation of the cosines with the judgements. Nothing, if too few pairs are covered to tell.
    pub spearman: Option<f64>,
    /// The pairs of which both words have a vector.
    pub covered: usize,
    /// All the pairs.
    pub total: usize,
}

impl Vectors {
    /// Scores a file with two words and a number on each line, separated by tabs, commas, semicolons or spaces. It may have a
    /// header, comments after `#`, and further columns, of which the first with numbers counts. Case is ignored.
    ///
    /// ```
    /// # let folder = tempfile::tempdir()?;
    /// # let (vectors, pairs) = (folder.path().join("vectors.txt"), folder.path().join("pairs.csv"));
    /// # std::fs::write(&vectors, "king 1 0.1\napple 0 1\nqueen 1 0.2\n")?;
    /// std::fs::write(&pairs, "King,Queen,8.5\nking,apple,1\nking,cabbage,0.2\n")?;
    /// let score = ringshard::word2vec::Vectors::load(&vectors)?.score_pairs(&pairs)?;
    /// assert_eq!((score.spearman, score.covered, score.total), (Some(1.0), 2, 3));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn score_pairs(&self, path: impl AsRef<Path>) -> Result<PairScore> {
        let (pairs, lexicon, kernels) = (read(path.as_ref())?, Lexicon::new(self), Kernels::new()?);
        let cosine = |[a, b]: &[Vec<u8>; 2]| {
            Some(self.cosine(kernels, self.vector(lexicon.find(a)?), lexicon.find(b)?))
        };
        let (ours, theirs): (Vec<f64>, Vec<f64>) =
            pairs.iter().filter_map(|(words, score)| Some((f64::from(cosine(words)?), *score))).unzip();
        Ok(PairScore {
            spearman: correlation(&ranks(&ours), &ranks(&theirs)),
            covered: ours.len(),
            total: pairs.len(),
        })
    }
}

fn read(path: &Path) -> Result<Vec<([Vec<u8>; 2], f64)>> {
    let text = read_text(path)?;
    let wrong = |what: String| {
        let remedy =
            "give two words and a number on each line, separated by tabs, commas, semicolons or spaces";
        Error::Invalid(format!("cannot read pairs from {path:?}: {what}\n  {remedy}"))
    };
    let is_data = |line: &&[u8]| !line.trim_ascii().is_empty() && !line.starts_with(b"#");
    let last = text.split(|byte| *byte == b'\n').rfind(is_data).ok_or_else(|| wrong("it has none".into()))?;
    let delimiter = match last.iter().filter(|byte| **byte == b',').count() {
        _ if last.trim_ascii().contains(&b'\t') => b'\t',
        _ if last.iter().filter(|byte| **byte == b';').count() >= 2 => b';',
        2.. => b',',
        _ => b' ',
    };
    let mut reader = csv::ReaderBuilder::new();
    reader
        .has_headers(false)
        .flexible(true)
        .comment(Some(b'#'))
        .delimiter(delimiter)
        .quoting(delimiter != b' ')
        .trim(csv::Trim::All);
    let (mut rows, mut skipped) = (Vec::new(), 0);
    for record in reader.from_reader(text.as_slice()).byte_records() {
        let record = record.map_err(|cause| wrong(cause.to_string()))?;
        // A table's index has no title.
        skipped |= usize::from(
            rows.is_empty()
                && delimiter != b' '
                && record.len() > 3
                && record[0].is_empty()
                && !record[1].is_empty(),
        );
        let fields: Vec<_> =
            record.iter().skip(skipped).filter(|field| !field.is_empty()).map(<[u8]>::to_vec).collect();
        // The position is that of any comments before the record.
        let start = record.position().map_or(0, |position| position.byte() as usize);
        let before = text[start..].split(|byte| *byte == b'\n').take_while(|line| !is_data(line)).count();
        rows.extend(
            (!fields.is_empty())
                .then(|| (record.position().map_or(0, |position| position.line() as usize) + before, fields)),
        );
    }

    let number = |fields: &[Vec<u8>], column: usize| {
        str::from_utf8(fields.get(column)?).ok()?.parse::<f64>().ok().filter(|score| score.is_finite())
    };
    let sample = &rows.get(1).or(rows.first()).ok_or_else(|| wrong("it has none".into()))?.1;
    let numeric = |fields: &[Vec<u8>]| (2..fields.len()).find(|column| number(fields, *column).is_some());
    let column = numeric(sample).or_else(|| numeric(&rows[0].1)).unwrap_or(2);
    let has_header = rows.len() > 1 && number(&rows[0].1, column).is_none();
    let pair = |(line, fields): &(usize, Vec<Vec<u8>>)| {
        let score = number(fields, column)
            .ok_or_else(|| wrong(format!("line {line} has no number in column {}", column + 1 + skipped)))?;
        Ok(([fields[0].clone(), fields[1].clone()], score))
    };
    rows[usize::from(has_header)..].iter().map(pair).collect()
}

/// Equal values share the mean of their ranks.
fn ranks(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = |value: &f64| {
        sorted.partition_point(|other| other < value) + sorted.partition_point(|other| other <= value)
    };
    values.iter().map(|value| rank(value) as f64 / 2.0).collect()
}

fn correlation(a: &[f64], b: &[f64]) -> Option<f64> {
    let mean = a.len() as f64 / 2.0;
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| (a - mean) * (b - mean)).sum::<f64>();
    Some(dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()).filter(|correlation| correlation.is_finite())
}
