//! Word vectors in memory, and the search for neighbours.

use std::fmt;

use bstr::ByteSlice;

use super::split::{WORD_BYTES_MAX, is_space};
use super::vocabulary::Words;
use crate::{Error, Result, kernel::Kernels};

/// Words, each with a vector of the same length. A word is bytes, which need not be UTF-8.
///
/// ```
/// use ringshard::word2vec::Vectors;
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("vectors.txt");
/// std::fs::write(&path, "3 2\nking 1 0.1\napple 0 1\nqueen 1 0.2\n")?;
/// let vectors = Vectors::load(&path)?;
/// let king = vectors.find(b"king").unwrap();
/// let (nearest, _cosine) = vectors.similar(&[king], &[], 1)?[0];
/// assert_eq!(vectors.word(nearest), b"queen");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct Vectors {
    words: Words,
    dim: usize,
    /// A row of `dim` values for each word.
    values: Vec<f32>,
}

impl Vectors {
    pub(super) fn new(words: Words, dim: usize, values: Vec<f32>) -> Self {
        assert!(dim > 0 && values.len() == words.len() * dim, "each word needs one row");
        Self { words, dim, values }
    }

    /// Words with a row of `dim` values each. Fails unless a vector file can hold them: a word is 1 to 65,536 bytes with no
    /// ASCII white space, and the values are finite.
    pub fn from_parts(words: &[impl AsRef<[u8]>], dim: usize, values: Vec<f32>) -> Result<Self> {
        let is_unfit =
            |word: &&[u8]| !(1..=WORD_BYTES_MAX).contains(&word.len()) || word.iter().copied().any(is_space);
        let show = |word: &[u8]| format!("{:?}", word[..word.len().min(100)].as_bstr());
        let fault = if dim == 0 || words.len().checked_mul(dim) != Some(values.len()) {
            format!("{} values are not a vector of {dim} for each of {} words", values.len(), words.len())
        } else if let Some(word) = words.iter().map(AsRef::as_ref).find(is_unfit) {
            let rule = "a word is 1 to 65,536 bytes, with no ASCII white space; join phrases with _";
            format!("a vector file cannot hold the word {}\n  {rule}", show(word))
        } else if let Some(place) = values.iter().position(|value| !value.is_finite()) {
            format!(
                "the vector of {} has {} where a finite number belongs",
                show(words[place / dim].as_ref()),
                values[place]
            )
        } else {
            return Ok(Self::new(words.iter().collect(), dim, values));
        };
        Err(Error::Invalid(fault))
    }

    /// The number of words.
    pub fn len(&self) -> usize {
        self.words.len()
    }

    /// Whether there are no words.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The length of each vector.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The word at `index`. Panics unless `index` is below [`len`](Self::len).
    pub fn word(&self, index: usize) -> &[u8] {
        self.words.get(index)
    }

    /// The vector at `index`. Panics unless `index` is below [`len`](Self::len).
    pub fn vector(&self, index: usize) -> &[f32] {
        &self.values[index * self.dim..][..self.dim]
    }

    /// All the vectors, one after another.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The first index of `word`, by a linear search.
    pub fn find(&self, word: &[u8]) -> Option<usize> {
        (0..self.len()).find(|&index| self.word(index) == word)
    }

    /// The `k` other words nearest to the sum of some words' unit vectors less those of others, as indices with their
    /// cosines, best first. For king - man + woman, king and woman are `added`. The cosine with a zero vector counts as 0.
    pub fn similar(&self, added: &[usize], subtracted: &[usize], k: usize) -> Result<Vec<(usize, f32)>> {
        self.similar_to(&vec![0.0; self.dim], added, subtracted, k)
    }

    /// As [`similar`](Self::similar), with `vector` added to that sum as it is.
    pub fn similar_to(
        &self,
        vector: &[f32],
        added: &[usize],
        subtracted: &[usize],
        k: usize,
    ) -> Result<Vec<(usize, f32)>> {
        if vector.len() != self.dim || !vector.iter().all(|value| value.is_finite()) {
            return Err(Error::Invalid(format!("a query must be {} finite numbers", self.dim)));
        }
        let (kernels, len, mut query) = (Kernels::new()?, self.len(), vector.to_vec());
        for (&index, sign) in
            added.iter().map(|index| (index, 1.0)).chain(subtracted.iter().map(|index| (index, -1.0)))
        {
            if index >= len {
                return Err(Error::Invalid(format!(
                    "there is no word {index} among {len} words\n  take the index from `Vectors::find`"
                )));
            }
            kernels.axpy(sign, &self.unit(kernels, index), &mut query);
        }
        let others = (0..len).filter(|other| !added.contains(other) && !subtracted.contains(other));
        let mut found: Vec<_> = others.map(|other| (other, self.cosine(kernels, &query, other))).collect();
        let best_first = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if k < found.len() {
            found.select_nth_unstable_by(k, best_first);
            found = found[..k].to_vec();
        }
        found.sort_unstable_by(best_first);
        Ok(found)
    }

    pub(super) fn cosine(&self, kernels: Kernels, query: &[f32], index: usize) -> f32 {
        let row = self.vector(index);
        let cosine =
            kernels.dot(query, row) / (kernels.dot(query, query).sqrt() * kernels.dot(row, row).sqrt());
        if cosine.is_finite() { cosine.clamp(-1.0, 1.0) } else { 0.0 }
    }

    /// The vector scaled to a length of 1, unless it is zero.
    pub(super) fn unit(&self, kernels: Kernels, index: usize) -> Vec<f32> {
        let (row, mut unit) = (self.vector(index), self.vector(index).to_vec());
        kernels.scale(
            Some(kernels.dot(row, row).sqrt().recip()).filter(|scale| scale.is_finite()).unwrap_or(0.0),
            &mut unit,
        );
        unit
    }
}

impl fmt::Debug for Vectors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vectors").field("len", &self.len()).field("dim", &self.dim).finish_non_exhaustive()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn ranks_the_other_words_by_cosine() {
        let values = vec![-1.0, 0.0, 2.0, 0.0, 0.0, 0.0, 30.0, 40.0, 0.5, 0.0];
        let vectors = Vectors::new(["a", "b", "c", "d", "e"].iter().collect(), 2, values);
        assert_eq!(
            vectors.similar(&[1], &[], usize::MAX).unwrap(),
            [(4, 1.0), (3, 0.6), (2, 0.0), (0, -1.0)]
        );
        assert_eq!(vectors.similar(&[1], &[], 2).unwrap(), [(4, 1.0), (3, 0.6)]);
        assert_eq!(vectors.similar(&[2], &[], 1).unwrap(), [(0, 0.0)]);
        assert!(vectors.similar(&[5], &[], 1).is_err());
    }
}
