//! What the ends of a channel are opened from.

use std::path::PathBuf;
use std::sync::Arc;

use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use ringshard::{Broadcast, Queue, Result, Service, Wait, WorkQueue};

use crate::error::invalid;

/// A Rust message type, and the dtype that stands for it.
#[pyclass(frozen, module = "ringshard._native")]
pub struct MessageType {
    pub rust: ringshard::message::MessageType,
    pub dtype: Py<PyArrayDescr>,
}

#[pymethods]
impl MessageType {
    #[new]
    fn new(id: i32, fields: &str, align: usize, dtype: Bound<'_, PyArrayDescr>) -> PyResult<Self> {
        match ringshard::message::MessageType::leak(id, fields, dtype.itemsize(), align) {
            Some(rust) if !dtype.has_object() => Ok(Self { rust, dtype: dtype.unbind() }),
            _ => invalid(format!(
                "{dtype} cannot be the message type {id}: ids start at 1, and a type has fields"
            )),
        }
    }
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
    keep_open: bool,
    group_access: bool,
    max_senders: Option<usize>,
    max_receivers: Option<usize>,
    lossy: bool,
    from_latest: bool,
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
        let builder = $kind::named(&$settings.name).dir(&$settings.dir).wait($settings.wait);
        let builder = builder.keep_open($settings.keep_open).group_access($settings.group_access);
        let builder = $settings.capacity.into_iter().fold(builder, $kind::capacity);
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
            .from_latest(self.from_latest)
    }

    pub fn work_queue(&self) -> WorkQueue {
        builder!(self, WorkQueue, max_senders(max_senders), max_receivers(max_receivers))
    }

    pub fn service(&self) -> Service {
        builder!(self, Service, max_clients(max_senders))
    }

    pub fn sender(&self) -> Result<ringshard::Sender> {
        match self.kind.as_str() {
            "broadcast" => self.broadcast().sender(),
            "work-queue" => self.work_queue().sender(),
            _ => self.queue().sender(),
        }
    }

    pub fn receiver(&self) -> Result<ringshard::Receiver> {
        if self.kind == "broadcast" { self.broadcast().receiver() } else { self.queue().receiver() }
    }
}
