//! What a received message becomes in Python. `codec` says how it travels.

use std::ops::Range;

use numpy::PyArrayDescrMethods;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PyTuple};
use ringshard::binding::{Description, Window};
use ringshard::{Message, Opaque};
use zerocopy::FromBytes;

use crate::channel::{Dtypes, Settings, Unknown};
use crate::codec::{self, ArrayHeading, HEADING_ALIGN, helper};
use crate::error::{Raise, raise};
use crate::memory::{self, Array, Dtype, Memory};
use crate::pages::{self, MAPPED_BYTES};
use crate::wait::LARGE_BYTES;

pub struct Form<'py> {
    kind: Kind<'py>,
    values: Range<usize>,
}

enum Kind<'py> {
    Bytes,
    Opaque(i32, Option<Description>),
    /// A vector of items, which follows a header if there is a second dtype.
    Items(Dtype<'py>, Option<Dtype<'py>>),
    Array(Dtype<'py>, Vec<usize>),
}

/// Where an array in place lies, given that no write to it may reach the ring.
pub enum Place {
    Copied,
    Mapped(Window),
    /// In a lossy receiver's own ring.
    Private,
}

impl Settings {
    #[inline]
    pub fn skips(&self, id: i32) -> bool {
        self.unknown == Unknown::Skip
            && !codec::is_built_in(id)
            && self.types.iter().all(|given| given.get().rust.id() != id)
    }

    /// As [`skips`](Self::skips), and it fails wherever [`Form::of`] would leave the message on the channel.
    #[inline]
    pub fn skips_or_refuses(&self, message: &Opaque<'_>) -> ringshard::Result<bool> {
        match self.types.iter().map(Py::get).find(|given| given.rust.id() == message.id()) {
            _ if codec::is_built_in(message.id()) => Ok(false),
            Some(given) => message.check(&given.rust).map(|()| false),
            None if self.unknown == Unknown::Raise => Err(refuse(message)),
            None => Ok(self.unknown == Unknown::Skip),
        }
    }

    /// The dtypes for the layout that the segment has for a message, if NumPy can hold that.
    fn learn(&self, py: Python<'_>, message: &Opaque<'_>) -> PyResult<Option<Dtypes>> {
        let (Some(key), learned) = (message.key(), self.learned.bind(py)) else { return Ok(None) };
        if let Some(known) = learned.get_item(key)? {
            return known.extract();
        }
        let Some(whole) = message.describe().filter(Description::is_whole) else { return Ok(None) };
        let dtypes = helper(py, "learn")?.call1((whole.layout(), whole.size))?;
        learned.set_item(key, &dtypes)?;
        dtypes.extract()
    }
}

impl<'py> Form<'py> {
    /// Fails if the message's type is `unknown` here, and it should then stay on the channel. A message that is only
    /// malformed gives `Ok(Err(_))`.
    #[inline]
    pub fn of(
        py: Python<'py>,
        settings: &Settings,
        message: &Opaque<'_>,
        unknown: Unknown,
    ) -> PyResult<PyResult<Self>> {
        let (id, bytes) = (message.id(), message.payload().len());
        let of_dtypes = |Dtypes(items, header): &Dtypes| {
            Self::of_items(
                items.bind(py).clone(),
                header.as_ref().map(|header| header.bind(py).clone()),
                bytes,
            )
        };
        if id == u8::TYPE.id() {
            Ok(Ok(Self { kind: Kind::Bytes, values: 0..bytes }))
        } else if id == ArrayHeading::TYPE.id() {
            Ok(Self::of_array(py, message.payload()))
        } else if let Some(dtype) = codec::number_dtype(py, id)? {
            Ok(Self::of_items(dtype.clone(), None, bytes))
        } else if let Some(given) = settings.types.iter().map(Py::get).find(|given| given.rust.id() == id) {
            message.check(&given.rust).or_raise()?;
            Ok(of_dtypes(&given.dtypes))
        } else if unknown == Unknown::Raise {
            Err(refuse(message)).or_raise()
        } else if unknown == Unknown::Learn
            && let Some(dtypes) = settings.learn(py, message)?
        {
            Ok(of_dtypes(&dtypes))
        } else {
            Ok(Ok(Self { kind: Kind::Opaque(id, message.describe()), values: 0..bytes }))
        }
    }

    fn of_items(dtype: Dtype<'py>, header: Option<Dtype<'py>>, bytes: usize) -> PyResult<Self> {
        let start = header.as_ref().map_or(0, Dtype::itemsize);
        let is_whole =
            bytes.checked_sub(start).is_some_and(|rest| rest.checked_rem(dtype.itemsize()) == Some(0));
        if is_whole {
            Ok(Self { kind: Kind::Items(dtype, header), values: start..bytes })
        } else {
            Err(malformed())
        }
    }

    fn of_array(py: Python<'py>, payload: &[u8]) -> PyResult<Self> {
        let parse = || {
            let ([dimensions, dtype_bytes], rest) = <[u32; 2]>::read_from_prefix(payload).ok()?;
            let (shape, rest) =
                rest.split_at_checked(8 * dimensions as usize).filter(|_| dimensions <= 64)?;
            let text = rest.get(..dtype_bytes as usize)?;
            let start = (8 + shape.len() + text.len()).next_multiple_of(HEADING_ALIGN);
            Some((
                Vec::from_iter(shape.as_chunks().0.iter().map(|len| usize::from_le_bytes(*len))),
                text,
                start,
            ))
        };
        let (shape, text, start) = parse().ok_or_else(malformed)?;
        let dtype = helper(py, "parse")?.call1((text,))?.cast_into()?;
        let bytes = memory::array_bytes(&dtype, &shape)
            .filter(|bytes| start + bytes.next_multiple_of(4) == payload.len());
        Ok(Self { values: start..start + bytes.ok_or_else(malformed)?, kind: Kind::Array(dtype, shape) })
    }

    /// The dtype, if the message is a plain vector.
    pub fn items(&self) -> Option<&Dtype<'py>> {
        if let Kind::Items(dtype, None) = &self.kind { Some(dtype) } else { None }
    }

    /// The whole of what is received, given how to make an array of its values.
    #[inline]
    fn assemble(
        &self,
        header: &[u8],
        array: impl FnOnce(&Dtype<'py>, &[usize]) -> PyResult<Array<'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match &self.kind {
            Kind::Array(dtype, shape) => array(dtype, shape).map(Bound::into_any),
            Kind::Items(dtype, None) => {
                array(dtype, &[self.values.len() / dtype.itemsize()]).map(Bound::into_any)
            }
            Kind::Items(dtype, Some(of_header)) => {
                let header = copy_array(of_header, &[], header)?.get_item(())?;
                let items = array(dtype, &[self.values.len() / dtype.itemsize()])?.into_any();
                PyTuple::new(dtype.py(), [header, items]).map(Bound::into_any)
            }
            Kind::Bytes | Kind::Opaque(..) => unreachable!("neither is an array"),
        }
    }

    /// A copy that belongs to the caller.
    #[inline]
    pub fn copy(&self, py: Python<'py>, payload: &[u8]) -> PyResult<Bound<'py, PyAny>> {
        let values = &payload[self.values.clone()];
        match &self.kind {
            Kind::Bytes => Ok(PyBytes::new(py, values).into_any()),
            Kind::Opaque(id, of) => {
                let (text, record) = of.as_ref().map(|of| (&*of.text, (of.key, of.size, of.align))).unzip();
                helper(py, "opaque")?.call1((PyBytes::new(py, values), id, text.unwrap_or_default(), record))
            }
            _ => {
                self.assemble(&payload[..self.values.start], |dtype, shape| copy_array(dtype, shape, values))
            }
        }
    }

    /// Where [`view`](Self::view) is to put the values of `message`.
    pub fn place(&self, message: &Opaque<'_>) -> Place {
        match (self.values.len() >= MAPPED_BYTES)
            .then(|| message.window(&message.payload()[self.values.clone()]))
        {
            Some(Some(Ok(window))) => Place::Mapped(window),
            Some(None) => Place::Private,
            None | Some(Some(Err(_))) => Place::Copied,
        }
    }

    /// With a read-only array or memoryview that holds `owner`.
    pub fn view<O: Send + Sync + 'static>(
        &self,
        py: Python<'py>,
        place: Place,
        owner: O,
        payload: impl for<'a> Fn(&'a O) -> &'a [u8],
    ) -> PyResult<Bound<'py, PyAny>> {
        if matches!(self.kind, Kind::Opaque(..)) {
            return self.copy(py, payload(&owner));
        }
        let header = if matches!(self.kind, Kind::Items(..)) {
            payload(&owner)[..self.values.start].to_vec()
        } else {
            Vec::new()
        };
        let array = |dtype: &Dtype<'py>, shape: &[usize]| match place {
            Place::Copied => {
                pages::lend_copy(dtype, shape, owner, |owner| &payload(owner)[self.values.clone()])
            }
            Place::Mapped(window) => pages::lend_window(dtype, shape, window, owner),
            Place::Private => {
                pages::lend_record(dtype, shape, owner, |owner| &payload(owner)[self.values.clone()])
            }
        };
        match self.kind {
            Kind::Bytes => PyMemoryView::from(array(&numpy::dtype::<u8>(py), &[self.values.len()])?.as_any())
                .map(Bound::into_any),
            _ => self.assemble(&header, array),
        }
    }
}

#[inline]
pub fn copy_array<'py>(dtype: &Dtype<'py>, shape: &[usize], values: &[u8]) -> PyResult<Array<'py>> {
    let array = memory::empty(dtype, shape)?;
    let mut target = Memory::of_array(&array)?;
    let target = target.values_mut::<u8>()?;
    if target.len() != values.len() {
        return Err(malformed());
    }
    let mut copy = || target.copy_from_slice(values);
    if values.len() < LARGE_BYTES {
        copy()
    } else {
        dtype.py().detach(copy)
    }
    Ok(array)
}

fn refuse(message: &Opaque<'_>) -> ringshard::Error {
    let id = message.id();
    message.unknown(&format!(
        "open the channel with types={{{id}: dtype}}, or with unknown=\"learn\", \"bytes\" or \"skip\""
    ))
}

fn malformed() -> PyErr {
    let message = "a message's length does not fit its dtype and shape, so it was dropped";
    Python::attach(|py| raise(py, "Corrupt", message, None))
}
