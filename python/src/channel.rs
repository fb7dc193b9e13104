//! What the ends of a channel are opened from.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringshard::recording::Recording;
use ringshard::{Broadcast, Queue, Result, Service, Stamps, Wait, WorkQueue};

use crate::error::{choose, invalid};
use crate::wait::seconds;

/// The dtype of a message's items, and that of the header before them if it has one.
#[derive(FromPyObject)]
pub struct Dtypes(pub Py<PyArrayDescr>, pub Option<Py<PyArrayDescr>>);

/// A Rust message type, and the dtypes that stand for it.
#[pyclass(frozen, module = "ringshard._native")]
pub struct MessageType {
    pub rust: ringshard::message::MessageType,
    pub dtypes: Dtypes,
}

#[pymethods]
impl MessageType {
    #[new]
    fn new(py: Python<'_>, id: i32, fields: &str, align: usize, dtypes: Dtypes) -> PyResult<Self> {
        let (items, fixed) = (dtypes.0.bind(py), dtypes.1.as_ref().unwrap_or(&dtypes.0).bind(py));
        match ringshard::message::MessageType::leak(id, fields, fixed.itemsize(), align, dtypes.1.is_some()) {
            Some(rust) if !items.has_object() && !fixed.has_object() && items.itemsize() > 0 => {
                Ok(Self { rust, dtypes })
            }
            _ => invalid(format!(
                "{fixed} cannot be the message type {id}: ids start at 1, and a type has fields, whose names take up to 8 KiB"
            )),
        }
    }

    #[getter]
    fn dtypes(&self) -> (&Py<PyArrayDescr>, &Option<Py<PyArrayDescr>>) {
        (&self.dtypes.0, &self.dtypes.1)
    }
}

/// What becomes of a message whose type the channel was not given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unknown {
    Raise,
    Skip,
    Bytes,
    Learn,
}

fn unknown(name: &Bound<'_, PyAny>) -> PyResult<Unknown> {
    let choices = [
        ("raise", Unknown::Raise),
        ("skip", Unknown::Skip),
        ("bytes", Unknown::Bytes),
        ("learn", Unknown::Learn),
    ];
    choose("unknown", name.extract()?, &choices)
}

fn stamps(name: &Bound<'_, PyAny>) -> PyResult<Stamps> {
    choose(
        "stamps",
        name.extract()?,
        &[("off", Stamps::Off), ("sampled", Stamps::Sampled), ("all", Stamps::All)],
    )
}

/// One that is infinite never ends.
fn attach_timeout(timeout: &Bound<'_, PyAny>) -> PyResult<Option<Duration>> {
    let given: Option<f64> = timeout.extract()?;
    Ok(given.and(Some(seconds(given)?.unwrap_or(Duration::MAX))))
}

/// The fields of a channel's Python class. Those that its kind lacks have their defaults.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    kind: String,
    name: String,
    dir: PathBuf,
    capacity: Option<usize>,
    align: Option<usize>,
    #[pyo3(from_py_with = crate::wait::mode)]
    wait: Wait,
    #[pyo3(from_py_with = stamps)]
    stamps: Stamps,
    /// A recording, and the sequence in it to start from.
    #[pyo3(default)]
    catch_up: Option<(PathBuf, u64)>,
    keep_open: bool,
    group_access: bool,
    max_senders: Option<usize>,
    max_receivers: Option<usize>,
    lossy: bool,
    from_latest: bool,
    lossy_only: bool,
    at_most_once: bool,
    #[pyo3(from_py_with = attach_timeout)]
    attach_timeout: Option<Duration>,
    #[pyo3(from_py_with = unknown)]
    pub unknown: Unknown,
    /// A `dict`: for the key of each type that has been read from the segment, its `Dtypes` or `None`.
    pub learned: Py<PyDict>,
    pub types: Vec<Py<MessageType>>,
}

#[pyclass(frozen, module = "ringshard._native")]
pub struct Options(pub Arc<Settings>);

#[pymethods]
impl Options {
    #[new]
    fn new(settings: Settings) -> Self {
        Self(Arc::new(settings))
    }
}

/// A builder of `$kind` with the options that all kinds have, and then each `$method` whose value was given.
macro_rules! builder {
    ($settings:ident, $kind:ident $(, $method:ident($field:ident))*) => {{
        let builder = $kind::named(&$settings.name).dir(&$settings.dir).wait($settings.wait).stamps($settings.stamps);
        let builder = builder.keep_open($settings.keep_open).group_access($settings.group_access);
        let builder = $settings.capacity.into_iter().fold(builder, $kind::capacity);
        let builder = $settings.attach_timeout.into_iter().fold(builder, $kind::attach_timeout);
        $(let builder = $settings.$field.into_iter().fold(builder, $kind::$method);)*
        $settings.align.into_iter().fold(builder, $kind::align)
    }};
}

impl Settings {
    fn queue(&self) -> Queue {
        builder!(self, Queue, max_senders(max_senders))
    }

    fn broadcast(&self) -> Broadcast {
        builder!(self, Broadcast, max_receivers(max_receivers))
            .lossy(self.lossy)
            .lossy_only(self.lossy_only)
            .from_latest(self.from_latest)
    }

    pub fn work_queue(&self) -> WorkQueue {
        builder!(self, WorkQueue, max_senders(max_senders), max_receivers(max_receivers))
    }

    pub fn service(&self) -> Service {
        builder!(self, Service, max_clients(max_senders)).at_most_once(self.at_most_once)
    }

    pub fn sender(&self) -> Result<ringshard::Sender> {
        match self.kind.as_str() {
            "broadcast" => self.broadcast().sender(),
            "work-queue" => self.work_queue().sender(),
            _ => self.queue().sender(),
        }
    }

    pub fn receiver(&self) -> Result<ringshard::Receiver> {
        match (self.kind.as_str(), &self.catch_up) {
            (_, Some((folder, sequence))) => Recording::open(folder)?.catch_up(&self.broadcast(), *sequence),
            ("broadcast", _) => self.broadcast().receiver(),
            _ => self.queue().receiver(),
        }
    }
}
