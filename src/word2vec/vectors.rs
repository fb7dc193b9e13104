//! Word vectors in memory, and the search for neighbours.

use std::{fmt, path::Path};

use super::{vector_file, vocabulary::Words};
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
/// let (nearest, _cosine) = vectors.nearest(king, 1)?[0];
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

    /// Reads word2vec text or binary, or GloVe text, compressed or not. The content tells them apart.
    /// The path `-` is standard input.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        vector_file::read(path.as_ref())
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

    /// The first index of `word`, by a linear search.
    pub fn find(&self, word: &[u8]) -> Option<usize> {
        (0..self.len()).find(|&index| self.word(index) == word)
    }

    /// The `k` other words nearest to the one at `index`, as indices with their cosines, best first.
    /// The cosine with a zero vector counts as 0.
    pub fn nearest(&self, index: usize, k: usize) -> Result<Vec<(usize, f32)>> {
        if index >= self.len() {
            let len = self.len();
            return Err(Error::Invalid(format!(
                "there is no word {index} among {len} words\n  take the index from `Vectors::find`"
            )));
        }
        let (query, kernels) = (self.vector(index), Kernels::new()?);
        let dot = |a, b| kernels.dot(a, b);
        let query_norm = dot(query, query).sqrt();
        let cosine = |row| {
            let cosine = dot(query, row) / (query_norm * dot(row, row).sqrt());
            if cosine.is_finite() { cosine.clamp(-1.0, 1.0) } else { 0.0 }
        };
        let others = (0..self.len()).filter(|&other| other != index);
        let mut found: Vec<_> = others.map(|other| (other, cosine(self.vector(other)))).collect();
        let best_first = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if k < found.len() {
            found.select_nth_unstable_by(k, best_first);
            found = found[..k].to_vec();
        }
        found.sort_unstable_by(best_first);
        Ok(found)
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
        assert_eq!(vectors.nearest(1, usize::MAX).unwrap(), [(4, 1.0), (3, 0.6), (2, 0.0), (0, -1.0)]);
        assert_eq!(vectors.nearest(1, 2).unwrap(), [(4, 1.0), (3, 0.6)]);
        assert_eq!(vectors.nearest(2, 1).unwrap(), [(0, 0.0)]);
        assert!(vectors.nearest(5, 1).is_err());
    }
}
