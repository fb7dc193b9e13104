//! How bytes and arrays travel on a channel.
//!
//! Bytes are Rust's `[u8]`. A vector of other numbers is a Rust slice of them, and so is a vector of a dtype that
//! the channel was given. Any other array follows an [`ArrayHeading`].

use std::ops::Range;
use std::time::Duration;

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyMemoryView};
use ringshard::group::f16;
use ringshard::message::MessageType;
use ringshard::{Message, Result, Sender};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::channel::Settings;
use crate::error::{Raise, invalid, raise};
use crate::memory::{self, Array, Dtype, Memory};
use crate::wait::LARGE_BYTES;

/// `words` has the length of each dimension, the dtype as text, zeros up to a multiple of 64 bytes, and the values.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct ArrayHeading {
    dimensions: u32,
    dtype_bytes: u32,
    words: [u32],
}
ringshard::message!(
    ArrayHeading { dimensions, dtype_bytes, ..words },
    type_id = MessageType::FIRST_BUILT_IN_ID + 0x30
);

const HEADING_ALIGN: usize = 64;

/// The numbers that Rust and NumPy share, each with its dtype's kind and size.
const NUMBERS: [(MessageType, u8, usize); 10] = [
    (f32::TYPE, b'f', 4),
    (f64::TYPE, b'f', 8),
    (i64::TYPE, b'i', 8),
    (i32::TYPE, b'i', 4),
    (f16::TYPE, b'f', 2),
    (i16::TYPE, b'i', 2),
    (i8::TYPE, b'i', 1),
    (u64::TYPE, b'u', 8),
    (u32::TYPE, b'u', 4),
    (u16::TYPE, b'u', 2),
];

fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    MODULE.get_or_try_init(py, || py.import("ringshard._dtypes").map(Bound::unbind))?.bind(py).getattr(name)
}

fn number_dtype(py: Python<'_>, index: usize) -> PyResult<Dtype<'_>> {
    static DTYPES: PyOnceLock<Vec<Py<numpy::PyArrayDescr>>> = PyOnceLock::new();
    let make =
        |(_, kind, size): &(_, u8, usize)| numpy::PyArrayDescr::new(py, format!("{}{size}", *kind as char));
    let dtypes =
        DTYPES.get_or_try_init(py, || NUMBERS.iter().map(|one| make(one).map(Bound::unbind)).collect())?;
    Ok(dtypes[index].bind(py).clone())
}

/// A message's type, and what goes before its values.
pub struct Preamble {
    pub of: MessageType,
    pub prefix: Vec<u8>,
}

impl Preamble {
    pub fn of_array(settings: &Settings, dtype: &Dtype<'_>, shape: &[usize]) -> PyResult<Self> {
        let (py, plain) = (dtype.py(), |of| Ok(Self { of, prefix: Vec::new() }));
        let given = settings.types.iter().map(Py::get).find(|given| given.dtype.bind(py).is_equiv_to(dtype));
        let number = NUMBERS.iter().find(|number| (number.1, number.2) == (dtype.kind(), dtype.itemsize()));
        match (shape.len(), given, number) {
            (0 | 1, Some(given), _) => return plain(given.rust),
            (1, _, Some(number)) if dtype.is_native_byteorder() != Some(false) => return plain(number.0),
            _ => {}
        }
        let text = helper(py, "describe")?.call1((dtype,))?.cast_into::<PyBytes>()?;
        let counts = [shape.len() as u32, text.as_bytes().len() as u32];
        let mut prefix = [counts.as_bytes(), shape.as_bytes(), text.as_bytes()].concat();
        prefix.resize(prefix.len().next_multiple_of(HEADING_ALIGN), 0);
        Ok(Self { of: ArrayHeading::TYPE, prefix })
    }

    /// The size of the message with this many bytes of values.
    pub fn bytes(&self, values: usize) -> usize {
        if self.prefix.is_empty() { values } else { self.prefix.len() + values.next_multiple_of(4) }
    }

    /// Sends the message.
    #[inline]
    pub fn write(&self, sender: &mut Sender, values: &[u8], timeout: Option<Duration>) -> Result<()> {
        let mut claim = sender.claim_as(&self.of, self.bytes(values.len()), timeout)?;
        let (prefix, rest) = claim.split_at_mut(self.prefix.len());
        prefix.copy_from_slice(&self.prefix);
        rest[..values.len()].copy_from_slice(values);
        claim.commit();
        Ok(())
    }
}

/// The preamble and the values of what the user sends.
#[inline]
pub fn encode<'py>(settings: &Settings, message: &Bound<'py, PyAny>) -> PyResult<(Preamble, Memory<'py>)> {
    let bytes = |memory| (Preamble { of: u8::TYPE, prefix: Vec::new() }, memory);
    if message.is_exact_instance_of::<PyBytes>() {
        return Memory::of_buffer(message).map(bytes);
    } else if let Ok(array) = message.cast_exact::<PyUntypedArray>() {
        let values = Memory::of_array(array)?;
        return Ok((Preamble::of_array(settings, &array.dtype(), array.shape())?, values));
    }
    let plain = helper(message.py(), "as_message")?.call1((message,))?;
    if plain.is_exact_instance_of::<PyUntypedArray>() {
        encode(settings, &plain)
    } else {
        Memory::of_buffer(&plain).map(bytes)
    }
}

/// What a received message is to become.
pub struct Form<'py> {
    /// Nothing means bytes.
    array: Option<(Dtype<'py>, Vec<usize>)>,
    values: Range<usize>,
}

impl<'py> Form<'py> {
    /// Fails if the message's type is unknown here, and it should then stay on the channel. A message that is only
    /// malformed gives `Ok(Err(_))`.
    #[inline]
    pub fn of(
        py: Python<'py>,
        settings: &Settings,
        (id, payload): (i32, &[u8]),
        check: impl FnOnce(&MessageType) -> Result<()>,
        name: impl FnOnce() -> String,
    ) -> PyResult<PyResult<Self>> {
        let dtype = if id == u8::TYPE.id() {
            return Ok(Ok(Self { array: None, values: 0..payload.len() }));
        } else if id == ArrayHeading::TYPE.id() {
            return Ok(Self::of_array(py, payload));
        } else if let Some(index) = NUMBERS.iter().position(|number| number.0.id() == id) {
            number_dtype(py, index)?
        } else if let Some(given) = settings.types.iter().map(Py::get).find(|given| given.rust.id() == id) {
            check(&given.rust).or_raise()?;
            given.dtype.bind(py).clone()
        } else {
            let remedy = format!("open the channel with types={{{id}: dtype}}");
            let message =
                format!("the next message has the type {id} ({})\n  {remedy}", name().escape_debug());
            return Err(raise(py, "WrongType", &message, None));
        };
        let shape = vec![payload.len() / dtype.itemsize()];
        Ok(Self::checked(dtype, shape, 0, payload.len(), 1))
    }

    fn of_array(py: Python<'py>, payload: &[u8]) -> PyResult<Self> {
        let parse = || {
            let ([dimensions, dtype_bytes], rest) = <[u32; 2]>::read_from_prefix(payload).ok()?;
            let (shape, rest) =
                rest.split_at_checked(8 * dimensions as usize).filter(|_| dimensions <= 64)?;
            let text = rest.get(..dtype_bytes as usize)?;
            let start = (8 + shape.len() + text.len()).next_multiple_of(HEADING_ALIGN);
            Some((shape.as_chunks().0.iter().map(|len| usize::from_le_bytes(*len)).collect(), text, start))
        };
        let (shape, text, start) = parse().ok_or_else(malformed)?;
        Self::checked(helper(py, "parse")?.call1((text,))?.cast_into()?, shape, start, payload.len(), 4)
    }

    fn checked(
        dtype: Dtype<'py>,
        shape: Vec<usize>,
        start: usize,
        end: usize,
        unit: usize,
    ) -> PyResult<Self> {
        let bytes =
            memory::array_bytes(&dtype, &shape).filter(|bytes| start + bytes.next_multiple_of(unit) == end);
        let bytes = bytes.ok_or_else(malformed)?;
        Ok(Self { array: Some((dtype, shape)), values: start..start + bytes })
    }

    /// A copy that belongs to the caller.
    #[inline]
    pub fn copy(&self, py: Python<'py>, payload: &[u8]) -> PyResult<Bound<'py, PyAny>> {
        let values = &payload[self.values.clone()];
        let Some((dtype, shape)) = &self.array else { return Ok(PyBytes::new(py, values).into_any()) };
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
            py.detach(copy)
        }
        Ok(array.into_any())
    }

    /// A read-only array or memoryview that holds `owner`.
    pub fn view<O: Send + Sync + 'static>(
        &self,
        py: Python<'py>,
        owner: O,
        payload: impl for<'a> FnOnce(&'a O) -> &'a [u8],
    ) -> PyResult<Bound<'py, PyAny>> {
        let bytes = (numpy::dtype::<u8>(py), vec![self.values.len()]);
        let (dtype, shape) = self.array.as_ref().unwrap_or(&bytes);
        let array = memory::lend_message(dtype, shape, owner, |owner| &payload(owner)[self.values.clone()])?
            .into_any();
        if self.array.is_some() { Ok(array) } else { PyMemoryView::from(&array).map(Bound::into_any) }
    }
}

fn malformed() -> PyErr {
    let message = "a message's length does not fit its dtype and shape, so it was dropped";
    Python::attach(|py| raise(py, "Corrupt", message, None))
}

/// The dtype, the shape and the size of an array that the user asks for.
pub fn requested<'py>(
    shape: &Bound<'py, PyAny>,
    dtype: &Bound<'py, PyAny>,
) -> PyResult<(Dtype<'py>, Vec<usize>, usize)> {
    let dtype = numpy::PyArrayDescr::new(dtype.py(), dtype)?;
    let lengths: Vec<isize> = shape.extract().map(|len| vec![len]).or_else(|_: PyErr| shape.extract())?;
    let lengths: Vec<_> = lengths.into_iter().map(isize::cast_unsigned).collect();
    match memory::array_bytes(&dtype, &lengths) {
        _ if dtype.has_object() => Err(PyTypeError::new_err("Python objects cannot be in shared memory")),
        Some(bytes) => Ok((dtype, lengths, bytes)),
        None => invalid(format!("no array of {dtype} has the shape {shape}")),
    }
}

/// The array of this dtype and shape over an array of bytes.
pub fn shaped<'py>(bytes: &Array<'py>, dtype: &Dtype<'py>, shape: &[usize]) -> PyResult<Array<'py>> {
    Ok(bytes.get_type().call1((shape, dtype, bytes))?.cast_into()?)
}
