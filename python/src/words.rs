//! Word vectors, for `ringshard.word2vec`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use numpy::{PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use ringshard::Error;
use ringshard::word2vec::{self, Format, Mode, Model, Output, Progress, Settings, Trainer};
use zerocopy::IntoBytes;

use crate::error::{Raise, choose};
use crate::memory::{self, Array};
use crate::wait::is_signalled;

/// How often a listener hears of progress.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Request {
    dim: usize,
    window: usize,
    model: String,
    hs: bool,
    negative: usize,
    ns_exponent: f64,
    max_vocab: Option<usize>,
    min_count: u64,
    sample: f64,
    epochs: u64,
    lr: f32,
    min_lr: Option<f32>,
    seed: u64,
    mode: String,
    shards: Option<usize>,
    workers: Option<usize>,
    init: Option<Py<Vectors>>,
    checkpoint: Option<PathBuf>,
    resume: bool,
}

impl Request {
    fn trainer(self) -> PyResult<Trainer> {
        let mut settings = Settings::default();
        settings.model =
            choose("model", &self.model, &[("skipgram", Model::SkipGram), ("cbow", Model::Cbow)])?;
        settings.mode =
            choose("mode", &self.mode, &[("sharded", Mode::Sharded), ("hogwild", Mode::Hogwild)])?;
        macro_rules! copy {
            ($($field:ident)*) => { $(settings.$field = self.$field;)* };
        }
        copy!(dim window hs negative ns_exponent max_vocab min_count sample epochs lr min_lr seed shards);
        settings.check().or_raise()?;
        let trainer = Trainer::new(settings).resume(self.resume).command(|_| crate::own_command());
        let trainer = self.workers.into_iter().fold(trainer, Trainer::workers);
        let trainer = self.init.iter().fold(trainer, |trainer, init| trainer.init((*init.get().0).clone()));
        Ok(self.checkpoint.into_iter().fold(trainer, Trainer::checkpoint))
    }
}

/// Returns the vectors, each epoch's loss, each word's count, and the warnings. `corpus` gives the paths, once the
/// settings are known to be good. `listener` gets the fields of a `Progress`, and what it raises ends the run.
#[pyfunction]
#[allow(clippy::type_complexity)]
pub fn train(
    corpus: &Bound<'_, PyAny>,
    request: Request,
    listener: Option<Py<PyAny>>,
) -> PyResult<(Vectors, Vec<f64>, Vec<u64>, Vec<String>)> {
    let (trainer, mut warnings) = (request.trainer()?, Vec::new());
    let paths: Vec<PathBuf> = corpus.call0()?.extract()?;
    let (mut words_read, mut reported, mut has_ended) = (0, None::<Instant>, false);
    let observe = |progress: Progress<'_>| {
        let training = match progress {
            Progress::Warning { message, .. } => {
                warnings.push(message.to_owned());
                None
            }
            Progress::Reading { words, .. } | Progress::Counted { words, .. } => {
                words_read = words;
                Some((0.0, 0, 0.0, 0.0))
            }
            Progress::Training { done, epoch, words_per_s, loss, .. } => {
                Some((done, epoch, words_per_s, loss))
            }
            _ => None,
        };
        if let Some((listener, (done, epoch, words_per_s, loss))) = listener.as_ref().zip(training)
            && !has_ended
            && (done == 1.0 || reported.is_none_or(|last| last.elapsed() >= REPORT_INTERVAL))
        {
            let call = |py: Python<'_>| {
                listener
                    .call1(py, (words_read, done, epoch, words_per_s, loss))
                    .map(drop)
                    .map_err(|error| error.restore(py))
            };
            Python::attach(call).map_err(|()| Error::Cancelled)?;
            (reported, has_ended) = (Some(Instant::now()), done == 1.0);
        }
        if is_signalled() { Err(Error::Cancelled) } else { Ok(()) }
    };
    let (vectors, report) = corpus.py().detach(|| trainer.train_with(&paths, observe)).or_raise()?;
    Ok((Vectors(Arc::new(vectors)), report.loss, report.counts, warnings))
}

#[pyclass(frozen, module = "ringshard._native")]
pub struct Vectors(Arc<word2vec::Vectors>);

#[pymethods]
impl Vectors {
    #[new]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        Ok(Self(Arc::new(py.detach(|| word2vec::Vectors::load(path)).or_raise()?)))
    }

    #[staticmethod]
    fn from_parts(
        words: Vec<PyBackedBytes>,
        dim: usize,
        values: PyReadonlyArray1<'_, f32>,
    ) -> PyResult<Self> {
        Ok(Self(Arc::new(word2vec::Vectors::from_parts(&words, dim, values.to_vec()?).or_raise()?)))
    }

    fn words<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PyBytes>> {
        (0..self.0.len()).map(|index| PyBytes::new(py, self.0.word(index))).collect()
    }

    fn array<'py>(&self, py: Python<'py>) -> PyResult<Array<'py>> {
        let shape = [self.0.len(), self.0.dim()];
        memory::lend(&numpy::dtype::<f32>(py), &shape, self.0.clone(), |vectors| vectors.values().as_bytes())
    }

    fn similar(
        &self,
        py: Python<'_>,
        vector: Vec<f32>,
        added: Vec<usize>,
        subtracted: Vec<usize>,
        k: usize,
    ) -> PyResult<Vec<(usize, f32)>> {
        py.detach(|| self.0.similar_to(&vector, &added, &subtracted, k)).or_raise()
    }

    fn save(&self, py: Python<'_>, path: PathBuf, format: Option<&str>) -> PyResult<()> {
        let formats =
            [("text", Format::Text), ("binary", Format::Binary), ("safetensors", Format::Safetensors)];
        let format =
            format.map_or_else(|| Ok(Format::for_path(&path)), |text| choose("format", text, &formats))?;
        py.detach(|| Output::new(path, format)?.write(&self.0)).or_raise()
    }
}
