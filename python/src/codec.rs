//! How bytes and arrays travel on a channel, and sending them. `form` is the other direction.
//!
//! Bytes are Rust's `[u8]`. A vector of other numbers is a Rust slice of them, and so is a vector of a dtype that
//! the channel was given, which may follow a header. Any other array follows an [`ArrayHeading`].

use std::time::Duration;

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyTuple};
use ringshard::binding::Description;
use ringshard::group::{bf16, f16};
use ringshard::message::MessageType;
use ringshard::{Message, Result, Sender};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::channel::{self, Settings};
use crate::error::invalid;
use crate::memory::{self, Array, Dtype, Memory};

/// `words` has the length of each dimension, the dtype as text, zeros up to a multiple of 64 bytes, and the values.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct ArrayHeading {
    dimensions: u32,
    dtype_bytes: u32,
    words: [u32],
}
ringshard::message!(
    ArrayHeading { dimensions, dtype_bytes, ..words },
    type_id = MessageType::FIRST_BUILT_IN_ID + 0x30
);

pub const HEADING_ALIGN: usize = 64;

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

pub fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    MODULE.get_or_try_init(py, || py.import("ringshard._dtypes").map(Bound::unbind))?.bind(py).getattr(name)
}

fn bfloat16(py: Python<'_>) -> PyResult<&Dtype<'_>> {
    static DTYPE: PyOnceLock<Py<numpy::PyArrayDescr>> = PyOnceLock::new();
    Ok(DTYPE.get_or_try_init(py, || helper(py, "bfloat16")?.extract().map_err(PyErr::from))?.bind(py))
}

pub fn is_built_in(id: i32) -> bool {
    [u8::TYPE, ArrayHeading::TYPE, bf16::TYPE]
        .iter()
        .chain(NUMBERS.iter().map(|number| &number.0))
        .any(|of| of.id() == id)
}

/// The dtype of the number with this type id.
pub fn number_dtype(py: Python<'_>, id: i32) -> PyResult<Option<&Dtype<'_>>> {
    static DTYPES: PyOnceLock<Vec<Py<numpy::PyArrayDescr>>> = PyOnceLock::new();
    let Some(index) = NUMBERS.iter().position(|number| number.0.id() == id) else {
        return (id == bf16::TYPE.id()).then(|| bfloat16(py)).transpose();
    };
    let make =
        |(_, kind, size): &(_, u8, usize)| numpy::PyArrayDescr::new(py, format!("{}{size}", *kind as char));
    let dtypes =
        DTYPES.get_or_try_init(py, || NUMBERS.iter().map(|one| make(one).map(Bound::unbind)).collect())?;
    Ok(Some(dtypes[index].bind(py)))
}

/// A message's type, and what goes before its values.
pub struct Preamble {
    pub of: MessageType,
    pub prefix: Vec<u8>,
    /// For a message of a type that is unknown here: its id, and its layout if the channel had one.
    pub forwarded: Option<Box<(i32, Option<Description>)>>,
}

impl Preamble {
    fn new(of: MessageType, prefix: Vec<u8>) -> Self {
        Self { of, prefix, forwarded: None }
    }

    /// For items of this dtype after a `header`.
    pub fn of_headed(
        settings: &Settings,
        header: &Bound<'_, PyAny>,
        dtype: &Dtype<'_>,
        shape: &[usize],
    ) -> PyResult<Self> {
        let found = helper(header.py(), "find_headed")?.call1((&settings.types, header, dtype, shape))?;
        let (given, prefix): (Py<channel::MessageType>, _) = found.extract()?;
        Ok(Self::new(given.get().rust, prefix))
    }

    /// Changes the length of an array's first axis.
    pub fn set_len(&mut self, len: usize) {
        if self.is_heading() {
            self.prefix[8..16].copy_from_slice(len.as_bytes());
        }
    }

    fn is_heading(&self) -> bool {
        !self.prefix.is_empty() && self.of.id() == ArrayHeading::TYPE.id()
    }

    pub fn id(&self) -> i32 {
        self.forwarded.as_ref().map_or(self.of.id(), |forwarded| forwarded.0)
    }

    pub fn of_array(settings: &Settings, dtype: &Dtype<'_>, shape: &[usize]) -> PyResult<Self> {
        let (py, plain) = (dtype.py(), |of| Ok(Self::new(of, Vec::new())));
        let given = settings
            .types
            .iter()
            .map(Py::get)
            .find(|given| given.dtypes.1.is_none() && given.dtypes.0.bind(py).is_equiv_to(dtype));
        let number = NUMBERS.iter().find(|number| (number.1, number.2) == (dtype.kind(), dtype.itemsize()));
        match (shape.len(), given, number) {
            (0 | 1, Some(given), _) => return plain(given.rust),
            (1, _, Some(number)) if dtype.is_native_byteorder() != Some(false) => return plain(number.0),
            (1, ..) if dtype.kind() == b'V' && dtype.is_equiv_to(bfloat16(py)?) => return plain(bf16::TYPE),
            _ => {}
        }
        let text = helper(py, "describe")?.call1((dtype,))?.cast_into::<PyBytes>()?;
        let counts = [shape.len() as u32, text.as_bytes().len() as u32];
        let mut prefix = [counts.as_bytes(), shape.as_bytes(), text.as_bytes()].concat();
        prefix.resize(prefix.len().next_multiple_of(HEADING_ALIGN), 0);
        Ok(Self::new(ArrayHeading::TYPE, prefix))
    }

    /// The size of the message with this many bytes of values.
    pub fn bytes(&self, values: usize) -> usize {
        self.prefix.len() + if self.is_heading() { values.next_multiple_of(4) } else { values }
    }

    /// Sends the message.
    #[inline]
    pub fn write(&self, sender: &mut Sender, values: &[u8], timeout: Option<Duration>) -> Result<()> {
        if let Some(forwarded) = &self.forwarded {
            return sender.forward_copy(forwarded.0, forwarded.1.as_ref(), values, timeout);
        }
        let mut claim = sender.claim_as(&self.of, self.bytes(values.len()), timeout)?;
        self.fill(&mut claim, values);
        claim.commit();
        Ok(())
    }

    #[inline]
    pub fn fill(&self, payload: &mut [u8], values: &[u8]) {
        let (prefix, rest) = payload.split_at_mut(self.prefix.len());
        prefix.copy_from_slice(&self.prefix);
        rest[..values.len()].copy_from_slice(values);
    }
}

/// The preamble and the values of what the user sends.
#[inline]
pub fn encode<'py>(settings: &Settings, message: &Bound<'py, PyAny>) -> PyResult<(Preamble, Memory<'py>)> {
    let bytes = |memory| (Preamble::new(u8::TYPE, Vec::new()), memory);
    if message.is_exact_instance_of::<PyBytes>() {
        return Memory::of_buffer(message).map(bytes);
    } else if let Ok(array) = message.cast_exact::<PyUntypedArray>() {
        let dtype = array.dtype();
        if dtype.kind() == b'V'
            && dtype.itemsize() == 2
            && !dtype.has_fields()
            && dtype.getattr("name")?.eq("bfloat16")?
        {
            return encode(settings, &helper(message.py(), "as_message")?.call1((message,))?);
        }
        let values = Memory::of_array(array)?;
        return Ok((Preamble::of_array(settings, &dtype, array.shape())?, values));
    } else if let Some((header, items)) =
        message.cast_exact::<PyTuple>().ok().and_then(|pair| pair.extract().ok())
    {
        let (header, items): (Bound<'py, PyAny>, Bound<'py, PyAny>) = (header, items);
        let items: Array<'py> = helper(message.py(), "as_items")?.call1((items,))?.cast_into()?;
        return Ok((
            Preamble::of_headed(settings, &header, &items.dtype(), items.shape())?,
            Memory::of_array(&items)?,
        ));
    } else if message.is_instance_of::<PyBytes>() && message.is_instance(&helper(message.py(), "Opaque")?)? {
        let (id, text) = (message.getattr("type_id")?.extract()?, message.getattr("layout")?.extract()?);
        let record: Option<(u64, usize, usize)> = message.getattr("_record")?.extract()?;
        let of = record.map(|(key, size, align)| Description { key, size, align, text });
        let (plain, values) = bytes(Memory::of_buffer(message)?);
        return Ok((Preamble { forwarded: Some(Box::new((id, of))), ..plain }, values));
    }
    let plain = helper(message.py(), "as_message")?.call1((message,))?;
    if plain.is_exact_instance_of::<PyUntypedArray>() {
        encode(settings, &plain)
    } else {
        Memory::of_buffer(&plain).map(bytes)
    }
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
