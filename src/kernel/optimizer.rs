//! Optimizers, each as one pass over a row, its state and its gradient.

use std::fmt;

use fearless_simd::Simd;

use super::slices;
use super::vector::Vector;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    Sgd = 1,
    Adagrad = 2,
    RowAdagrad = 3,
    Adam = 4,
}

/// How a gradient changes a row. Rows that get no gradient keep their values and their state.
///
/// ```
/// use ringshard::kernel::{Kernels, Optimizer};
///
/// let optimizer = Optimizer::sgd(0.5).momentum(0.9);
/// let (mut row, mut state) = ([1.0, 1.0], vec![0.0; optimizer.state_columns(2)]);
/// Kernels::new()?.step(&optimizer.at_step(1), &[2.0, 4.0], &mut row, &mut state);
/// assert_eq!(row, [0.0, -1.0]);
/// # Ok::<(), ringshard::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    pub(crate) rule: Rule,
    pub(crate) learning_rate: f64,
    momentum: f64,
    weight_decay: f64,
    betas: [f64; 2],
    epsilon: f64,
}

impl Optimizer {
    const fn new(rule: Rule, learning_rate: f64, betas: [f64; 2], epsilon: f64) -> Self {
        Self { rule, learning_rate, momentum: 0.0, weight_decay: 0.0, betas, epsilon }
    }

    /// `g += weight_decay * w; v = momentum * v + g; w -= rate * v`. Both settings start at zero.
    pub const fn sgd(learning_rate: f64) -> Self {
        Self::new(Rule::Sgd, learning_rate, [0.0; 2], 0.0)
    }

    /// `s += g²; w -= rate * g / (√s + epsilon)`, with an epsilon of 1e-10.
    pub const fn adagrad(learning_rate: f64) -> Self {
        Self::new(Rule::Adagrad, learning_rate, [0.0; 2], 1e-10)
    }

    /// Adagrad with one `s` for each row, which grows by the mean of `g²`.
    pub const fn row_adagrad(learning_rate: f64) -> Self {
        Self::new(Rule::RowAdagrad, learning_rate, [0.0; 2], 1e-10)
    }

    /// PyTorch's `SparseAdam`, with betas of 0.9 and 0.999 and an epsilon of 1e-8. The step count is the table's.
    pub const fn adam(learning_rate: f64) -> Self {
        Self::new(Rule::Adam, learning_rate, [0.9, 0.999], 1e-8)
    }

    /// Replaces the learning rate.
    pub const fn learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate, ..self }
    }

    /// For SGD: from 0 to below 1.
    pub const fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// For SGD.
    pub const fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// For Adam: each from 0 to below 1.
    pub const fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// For Adagrad and Adam: above 0.
    pub const fn eps(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The floats of state that go with a row of this many. Adam has its first moments, and then its second.
    pub fn state_columns(&self, columns: usize) -> usize {
        match self.rule {
            Rule::Sgd if self.momentum == 0.0 => 0,
            Rule::Sgd | Rule::Adagrad => columns,
            Rule::RowAdagrad => 1,
            Rule::Adam => 2 * columns,
        }
    }

    /// What [`Kernels::step`] needs for this step, counted from 1. Only Adam depends on the count.
    pub fn at_step(&self, step: u64) -> Step {
        let [first, second] = self.betas.map(|beta| 1.0 - beta.powf(step.max(1) as f64));
        Step {
            optimizer: *self,
            rate: (self.learning_rate * second.sqrt() / first) as f32,
            momentum: self.momentum as f32,
            weight_decay: self.weight_decay as f32,
            forgetting: self.betas.map(|beta| (1.0 - beta) as f32),
            epsilon: self.epsilon as f32,
        }
    }

    /// Each setting's name and value, whether the rule has it, and its range.
    fn settings(&self) -> [(&'static str, f64, bool, std::ops::Range<f64>); 6] {
        let (is_sgd, is_adam, most) = (self.rule == Rule::Sgd, self.rule == Rule::Adam, f32::MAX.into());
        [
            ("learning rate", self.learning_rate, true, 0.0..most),
            ("momentum", self.momentum, is_sgd, 0.0..1.0),
            ("weight decay", self.weight_decay, is_sgd, 0.0..most),
            ("first beta", self.betas[0], is_adam, 0.0..1.0),
            ("second beta", self.betas[1], is_adam, 0.0..1.0),
            ("epsilon", self.epsilon, !is_sgd, 1e-37..most),
        ]
    }

    /// Fails if a setting is out of its range, or belongs to another optimizer.
    pub fn check(&self) -> Result<()> {
        for (name, value, applies, range) in self.settings() {
            if applies && !range.contains(&value) {
                return Err(Error::Invalid(
                    format!(
                        "the {name} runs from {:?} to below {:.0e}, and cannot be {value:?}",
                        range.start, range.end
                    )
                    .replace("1e0", "1"),
                ));
            } else if !applies && value != 0.0 {
                return Err(Error::Invalid(format!("{} has no {name}", self.name())));
            }
        }
        Ok(())
    }

    /// `sgd`, `adagrad`, `row-adagrad` or `adam`.
    pub fn name(&self) -> &'static str {
        ["sgd", "adagrad", "row-adagrad", "adam"][self.rule as usize - 1]
    }

    /// The rule's code, and the bits of each setting.
    #[cfg(feature = "shard")]
    pub(crate) fn to_words(self) -> [u64; 7] {
        let settings = self.settings();
        std::array::from_fn(
            |index| if index == 0 { self.rule as u64 } else { settings[index - 1].1.to_bits() },
        )
    }

    #[cfg(feature = "shard")]
    pub(crate) fn from_words(words: [u64; 7]) -> Option<Self> {
        let rule = [Rule::Sgd, Rule::Adagrad, Rule::RowAdagrad, Rule::Adam]
            .into_iter()
            .find(|rule| *rule as u64 == words[0])?;
        let [_, learning_rate, momentum, weight_decay, first, second, epsilon] = words.map(f64::from_bits);
        Some(Self { rule, learning_rate, momentum, weight_decay, betas: [first, second], epsilon })
            .filter(|one| one.check().is_ok())
    }
}

impl fmt::Display for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self
            .settings()
            .into_iter()
            .enumerate()
            .filter(|(index, setting)| *index == 0 || setting.1 != 0.0);
        let shown: Vec<_> = shown.map(|(_, (name, value, ..))| format!("{name} {value:?}")).collect();
        write!(f, "{} ({})", self.name(), shown.join(", "))
    }
}

/// An [`Optimizer`]'s constants for one step. See there for an example.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    optimizer: Optimizer,
    rate: f32,
    momentum: f32,
    weight_decay: f32,
    forgetting: [f32; 2],
    epsilon: f32,
}

impl Step {
    pub(super) fn state_columns(&self, columns: usize) -> usize {
        self.optimizer.state_columns(columns)
    }
}

/// A gradient, its row, and that row's state.
pub(crate) type Operands<'a> = (&'a [f32], &'a mut [f32], &'a mut [f32]);

#[inline(always)]
pub(super) fn step_rows<'a, S: Simd, V: Vector<S>>(
    simd: S,
    step: &Step,
    rows: impl Iterator<Item = Operands<'a>>,
) {
    for operands in rows {
        step_row::<S, V>(simd, step, operands);
    }
}

#[inline(always)]
fn step_row<S: Simd, V: Vector<S>>(simd: S, step: &Step, (gradient, row, state): Operands<'_>) {
    let Step { optimizer, rate, momentum, weight_decay, forgetting, epsilon } = *step;
    let len = row.len();
    let pairs = row.iter_mut().zip(gradient);
    match optimizer.rule {
        Rule::Sgd if state.is_empty() => {
            for (w, g) in pairs {
                *w -= rate * (g + weight_decay * *w);
            }
        }
        Rule::Sgd => {
            for ((w, g), v) in pairs.zip(state) {
                *v = momentum * *v + (g + weight_decay * *w);
                *w -= rate * *v;
            }
        }
        Rule::RowAdagrad => {
            state[0] += slices::dot::<S, V>(simd, gradient, gradient) / len.max(1) as f32;
            slices::axpy::<S, V>(simd, -rate / (state[0].sqrt() + epsilon), gradient, row);
        }
        Rule::Adagrad => {
            for ((w, g), s) in pairs.zip(state) {
                *s += g * g;
                *w -= rate * (g / (s.sqrt() + epsilon));
            }
        }
        Rule::Adam => {
            let (first, second) = state.split_at_mut(len);
            for ((w, g), (m, v)) in pairs.zip(first.iter_mut().zip(second)) {
                *m += (g - *m) * forgetting[0];
                *v += (g * g - *v) * forgetting[1];
                *w -= rate * (*m / (v.sqrt() + epsilon));
            }
        }
    }
}
