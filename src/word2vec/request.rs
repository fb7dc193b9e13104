//! One skip-gram pair as a message that stands alone, and the handler that applies it.
//!
//! The trainer sends whole chunks instead, which is faster.

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::noise::Noise;
use super::settings::check_range;
use crate::kernel::{Kernels, Loss, Tile};
use crate::message::MessageType;
use crate::shard::{Handler, Rows};
use crate::{Error, Result};

/// word2vec's longest Huffman code.
const MAX_POINTS: usize = 40;

/// Asks a shard to train one pair of words. Equal requests join in a frame.
///
/// ```
/// use ringshard::Framer;
/// use ringshard::word2vec::SkipGramRequest;
///
/// let request = SkipGramRequest::new(0, 1, 0.01, 119).hierarchical(&[3, 4, 5], &[0, 1, 0])?;
/// let mut framer = Framer::new(0);
/// let mut builder = framer.begin(vec![0; 1024])?;
/// for _ in 0..11 {
///     builder.stack(&request)?;
/// }
/// assert_eq!(builder.frame().len(), 1);
/// assert_eq!(builder.frame().entries().next().unwrap()?.1, 11);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct SkipGramRequest {
    random_state: u64,
    /// Bit `n` is the code at point `n`.
    codes: u64,
    word: u32,
    context: u32,
    learning_rate: f32,
    negatives: u16,
    depth: u16,
    points: [u32; MAX_POINTS],
}
crate::message!(
    SkipGramRequest { random_state, codes, word, context, learning_rate, negatives, depth, points },
    type_id = MessageType::FIRST_BUILT_IN_ID + 0x102,
    joins
);

impl SkipGramRequest {
    /// A request to predict `word` from `context` at this learning rate. It trains nothing
    /// until it is given points or negatives, which are drawn from `random_state`.
    pub fn new(word: u32, context: u32, learning_rate: f32, random_state: u64) -> Self {
        Self { word, context, learning_rate, random_state, ..Self::new_zeroed() }
    }

    /// Adds hierarchical softmax over the word's path in a Huffman tree: up to 40 inner nodes, each
    /// with a code of 0 or 1.
    pub fn hierarchical(mut self, points: &[u32], codes: &[u8]) -> Result<Self> {
        if points.len() > MAX_POINTS || points.len() != codes.len() || codes.iter().any(|&code| code > 1) {
            return Err(Error::Invalid(format!(
                "a path has up to {MAX_POINTS} points, each with a code of 0 or 1, not {points:?} with {codes:?}"
            )));
        }
        self.points = [0; MAX_POINTS];
        self.points[..points.len()].copy_from_slice(points);
        let codes = codes.iter().rfold(0, |bits, &code| bits << 1 | u64::from(code));
        Ok(Self { codes, depth: points.len() as u16, ..self })
    }

    /// Adds negative sampling with this many noise words.
    #[must_use]
    pub fn negatives(self, negatives: u16) -> Self {
        Self { negatives, ..self }
    }
}

/// Applies [`SkipGramRequest`]s to a table of whole rows, three for each word: first the word
/// vectors, then the outputs of negative sampling, then the tree's inner nodes.
///
/// ```
/// use ringshard::shard::{Handlers, Shard, Split, Table};
/// use ringshard::word2vec::SkipGramHandler;
///
/// let counts = [50, 20, 10];
/// let table = Table::named("doc-skip-gram").split(Split::Columns).create(3 * counts.len(), 100)?;
/// Shard::join(&table, 0)?.run(&mut [], Handlers::new().with(SkipGramHandler::new(&counts, 100)?))?;
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Debug)]
pub struct SkipGramHandler {
    words: u32,
    dim: usize,
    noise: Noise,
    kernels: Kernels,
    /// The present request's output rows, each with its label.
    outputs: Vec<(u32, bool)>,
}

impl SkipGramHandler {
    /// A handler for words that occur this often, and vectors of `dim` numbers.
    pub fn new(counts: &[u64], dim: usize) -> Result<Self> {
        check_range("the vocabulary", counts.len(), 1..=1 << 30)?;
        Ok(Self {
            words: counts.len() as u32,
            dim,
            noise: Noise::new(counts, 0.75),
            kernels: Kernels::new()?,
            outputs: Vec::new(),
        })
    }
}

impl Handler for SkipGramHandler {
    type Message = SkipGramRequest;

    fn apply(&mut self, rows: &mut Rows<'_>, request: &SkipGramRequest) -> Result<()> {
        let part = rows.matrix()?;
        if part.columns() != self.dim {
            return Err(Error::Invalid(format!(
                "a skip-gram request needs whole rows of {}, but this shard has {} columns",
                self.dim,
                part.columns()
            )));
        }
        let (words, rows) = (self.words, part.rows());
        let points = request.points.get(..request.depth.into());
        let points = points
            .filter(|points| points.iter().chain([&request.word, &request.context]).all(|&id| id < words));
        let Some(points) = points.filter(|_| rows >= 3 * words as usize && request.learning_rate.is_finite())
        else {
            return Err(Error::Invalid(format!("{request:?} does not fit {words} words in {rows} rows")));
        };

        self.outputs.clear();
        self.outputs.extend(
            points.iter().zip(0..).map(|(point, n)| (2 * words + point, request.codes >> n & 1 == 0)),
        );
        if request.negatives > 0 {
            let mut random = Xoshiro256PlusPlus::seed_from_u64(request.random_state);
            let noise = (0..request.negatives).map(|_| self.noise.draw(random.next_u64()));
            self.outputs.push((words + request.word, true));
            self.outputs.extend(noise.filter(|&id| id != request.word).map(|id| (words + id, false)));
        }
        for outputs in self.outputs.chunks(Tile::MAX_OUTPUTS) {
            let mut ids = [0; Tile::MAX_OUTPUTS];
            ids.iter_mut().zip(outputs).for_each(|(id, output)| *id = output.0);
            let positives = outputs.iter().rfold(0, |bits, output| bits << 1 | u8::from(output.1));
            let input = [request.context];
            self.kernels.train(
                part,
                Tile::new(&input, &ids[..outputs.len()], positives, request.learning_rate),
                &mut Loss::default(),
            );
        }
        Ok(())
    }
}
