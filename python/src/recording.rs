//! Making and reading recordings, for `ringshard.recording`.

use std::path::PathBuf;
use std::sync::Mutex;
use std::thread::JoinHandle;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use ringshard::recording::{self, Entry, Recorded, RecordedType, RecorderBuilder};
use ringshard::{Canceller, Error, Result};

use crate::command::rows::{self, Rows};
use crate::error::Raise;
use crate::memory::{self, Array};
use crate::process::{forks, lock};
use crate::wait::seconds;

/// Between two looks for signals, so many entries are read.
const STEP: usize = 1 << 16;

/// A sequence and a time.
type Point = (u64, u64);
/// A type's name, its columns, the bytes of a row, and the rows as bytes.
type Table<'py> = (String, Vec<(String, usize, String)>, usize, Array<'py>);

/// A part of a recording, which is read once.
#[pyclass(module = "ringshard._native")]
pub struct Recording {
    recording: recording::Recording,
    /// The first that is past the part.
    end: Point,
    is_over: bool,
    /// The gaps and the damage that have been met, in words.
    faults: Vec<String>,
}

impl Recording {
    /// Reads up to `most` entries.
    fn visit(&mut self, most: usize, mut visit: impl FnMut(Recorded<'_>)) -> Result<()> {
        for _ in 0..most {
            match if self.is_over { None } else { self.recording.read()? } {
                Some(Entry::Message(message))
                    if message.sequence < self.end.0 && message.time_ns < self.end.1 =>
                {
                    visit(message)
                }
                Some(Entry::Gap(gap)) => self.faults.push(gap.to_string()),
                Some(Entry::Damage(damage)) => self.faults.push(damage.to_string()),
                _ => {
                    self.is_over = true;
                    break;
                }
            }
        }
        Ok(())
    }
}

#[pymethods]
impl Recording {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf, start: Point, end: Point) -> PyResult<Self> {
        let opened = py.detach(|| {
            let mut recording = recording::Recording::open(folder)?;
            match start {
                (0, 0) => {}
                (0, time_ns) => recording.seek_time(time_ns)?,
                (sequence, _) => recording.seek_sequence(sequence)?,
            }
            Ok::<_, Error>(recording)
        });
        Ok(Self { recording: opened.or_raise()?, end, is_over: false, faults: Vec::new() })
    }

    fn summary<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (summary, found) = (self.recording.summary().or_raise()?, PyDict::new(py));
        found.set_item("channel", summary.channel)?;
        found.set_item("kind", summary.kind)?;
        found.set_item("sequences", (summary.sequences.start, summary.sequences.end))?;
        found.set_item("times_ns", summary.times_ns)?;
        found.set_item(
            "types",
            Vec::from_iter(summary.types.iter().map(|of| (rows::name(of), of.layout()))),
        )?;
        Ok(found)
    }

    fn take_faults(&mut self) -> Vec<String> {
        std::mem::take(&mut self.faults)
    }

    /// The fields of the next `Message`, or `None` at the end.
    fn next<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut found = None;
        while found.is_none() && !self.is_over {
            let convert = |message: Recorded<'_>| {
                let Recorded { sequence, time_ns, stamp_ns, sender, type_id, payload, .. } = message;
                let layout = message.of_type().map_or("", RecordedType::layout);
                found = Some(
                    (sequence, time_ns, stamp_ns, sender, type_id, layout, PyBytes::new(py, payload))
                        .into_pyobject(py),
                );
            };
            self.visit(1, convert).or_raise()?;
        }
        found.map(|fields| fields.map(Bound::into_any)).transpose()
    }

    /// All the messages of each type that has fixed fields, or of the one with this name or id.
    fn tables<'py>(&mut self, py: Python<'py>, wanted: Option<&str>) -> PyResult<Vec<Table<'py>>> {
        let mut tables = Vec::<(RecordedType, Option<Rows>, Vec<u8>)>::new();
        while !self.is_over {
            let append = |message: Recorded<'_>| {
                let Some(of) = message.of_type() else { return };
                let index = tables.iter().position(|table| table.0 == *of).unwrap_or_else(|| {
                    let is_wanted =
                        wanted.is_none_or(|wanted| wanted == rows::name(of) || wanted == of.id().to_string());
                    tables.push((of.clone(), Rows::new(of).filter(|_| is_wanted), Vec::new()));
                    tables.len() - 1
                });
                let (_, rows, bytes) = &mut tables[index];
                rows.iter().for_each(|rows| rows.append(&message, bytes));
            };
            py.detach(|| self.visit(STEP, append)).or_raise()?;
            py.check_signals()?;
        }
        let table = |(rows, bytes): (Rows, Vec<u8>)| {
            Ok((rows::name(&rows.of), rows.columns().to_vec(), rows.row_bytes(), memory::adopt(py, bytes)?))
        };
        tables.into_iter().filter_map(|(_, rows, bytes)| Some((rows?, bytes))).map(table).collect()
    }
}

/// The arguments of `ringshard.recording.Recorder`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    name: String,
    kind: Option<String>,
    dir: PathBuf,
    folder: PathBuf,
    lossy: bool,
    keep_open: bool,
    count: Option<u64>,
    file_bytes: Option<u64>,
    max_bytes: Option<u64>,
    max_age: Option<f64>,
    sync_every: Option<f64>,
}

/// A recorder on a thread of its own.
#[pyclass(frozen, module = "ringshard._native")]
pub struct Recorder {
    /// The canceller keeps the channel mapped, so it goes with the thread.
    thread: Mutex<Option<(JoinHandle<Result<u64>>, Canceller)>>,
    forks: u64,
    #[pyo3(get)]
    why_lossy: Option<&'static str>,
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        let builder = match settings.kind.as_deref() {
            Some("queue") => recording::Recorder::of_queue(settings.name),
            Some("broadcast") => recording::Recorder::of_broadcast(settings.name),
            _ => recording::Recorder::named(settings.name),
        };
        let builder = builder.dir(settings.dir).lossy(settings.lossy).keep_open(settings.keep_open);
        let builder = settings.count.into_iter().fold(builder, RecorderBuilder::count);
        let builder = settings.file_bytes.into_iter().fold(builder, RecorderBuilder::file_bytes);
        let builder = settings.max_bytes.into_iter().fold(builder, RecorderBuilder::max_bytes);
        let builder = seconds(settings.max_age)?.into_iter().fold(builder, RecorderBuilder::max_age);
        let builder = seconds(settings.sync_every)?.into_iter().fold(builder, RecorderBuilder::sync_every);
        let mut recorder = py.detach(|| builder.attach(settings.folder)).or_raise()?;
        let (canceller, why_lossy) = (recorder.canceller(), recorder.why_lossy());
        let thread =
            std::thread::Builder::new().spawn(move || recorder.run().map(|()| recorder.messages()))?;
        Ok(Self { thread: Mutex::new(Some((thread, canceller))), forks: forks(), why_lossy })
    }

    fn is_running(&self) -> bool {
        self.forks == forks() && lock(&self.thread).as_ref().is_some_and(|(thread, _)| !thread.is_finished())
    }

    /// Returns the number of messages, the first time.
    fn stop(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        // A forked child has no such thread.
        let Some((thread, canceller)) = lock(&self.thread).take_if(|_| self.forks == forks()) else {
            return Ok(None);
        };
        canceller.cancel();
        py.detach(|| thread.join().expect("a recorder does not panic")).map(Some).or_raise()
    }
}
