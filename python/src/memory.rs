//! The boundary with Python's buffers and NumPy's arrays.
//!
//! As with any NumPy call that releases the GIL, a program that changes an array on one thread while another
//! passes it here gets garbled values. They are only copied or summed, or else used as an index that is checked there.

#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_int;
use std::ptr::{self, NonNull};

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::invalid;

pub type Array<'py> = Bound<'py, PyUntypedArray>;
pub type Dtype<'py> = Bound<'py, PyArrayDescr>;

/// Contiguous bytes that a Python object owns.
pub struct Memory<'py> {
    bytes: NonNull<[u8]>,
    is_writable: bool,
    /// Keeps the object from being resized.
    _export: Option<PyUntypedBuffer>,
    _owner: Bound<'py, PyAny>,
}

impl<'py> Memory<'py> {
    fn new(owner: &Bound<'py, PyAny>, start: *mut u8, len: usize, is_writable: bool) -> Self {
        let start = NonNull::new(start).filter(|_| len > 0).unwrap_or(NonNull::<u128>::dangling().cast());
        let bytes = NonNull::slice_from_raw_parts(start, len);
        Self { bytes, is_writable, _export: None, _owner: owner.clone() }
    }

    /// The bytes of any object with a contiguous buffer.
    #[inline]
    pub fn of_buffer(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = object.cast_exact::<PyBytes>().map(PyBytesMethods::as_bytes) {
            return Ok(Self::new(object, bytes.as_ptr().cast_mut(), bytes.len(), false));
        }
        let export = PyUntypedBuffer::get(object).or_else(|_| {
            // pyo3 wants a shape and strides, which scalars and ctypes' objects leave out.
            PyUntypedBuffer::get(
                &PyMemoryView::from(object)?.call_method1(intern!(object.py(), "cast"), ("B",))?,
            )
        })?;
        if !export.is_c_contiguous() && !export.is_fortran_contiguous() {
            return Err(PyBufferError::new_err("the buffer is not contiguous"));
        }
        let memory = Self::new(object, export.buf_ptr().cast(), export.len_bytes(), false);
        Ok(Self { _export: Some(export), ..memory })
    }

    /// The bytes of an array of plain values in C order, or else of such a copy, which is not writable.
    #[inline]
    pub fn of_array(array: &Array<'py>) -> PyResult<Self> {
        let dtype = array.dtype();
        if dtype.has_object() {
            return Err(PyTypeError::new_err(format!(
                "an array of {dtype} holds Python objects, which stay in their process"
            )));
        } else if !array.is_c_contiguous() {
            let copy = array
                .py()
                .import("numpy")?
                .call_method1(intern!(array.py(), "ascontiguousarray"), (array,))?;
            return Ok(Self { is_writable: false, ..Self::of_array(copy.cast()?)? });
        }
        // SAFETY: the pointer is to a live array, and this thread has the GIL.
        let fields = unsafe { fields(array) };
        let (len, is_writable) = (array.len() * dtype.itemsize(), fields.flags & NPY_ARRAY_WRITEABLE != 0);
        Ok(Self::new(array, fields.data.cast(), len, is_writable))
    }

    /// The bytes of a CPU tensor of PyTorch.
    pub fn of_tensor(tensor: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let start: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let len = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        let is_plain = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
            && (start != 0 || len == 0);
        if !is_plain {
            return invalid("the backend \"ringshard\" takes tensors that are in the CPU's memory");
        }
        Ok(Self::new(tensor, ptr::with_exposed_provenance_mut(start), len, true))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps this many bytes here. NumPy resizes an array that is referred to only
        // with `refcheck=False`, which it documents as unsafe.
        unsafe { self.bytes.as_ref() }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.bytes().as_ptr_range(), other.bytes().as_ptr_range());
        ours.start < theirs.end && theirs.start < ours.end
    }

    pub fn values<T: FromBytes + Immutable>(&self) -> PyResult<&[T]> {
        <[T]>::ref_from_bytes(self.bytes()).or_else(|_| invalid("the array is not aligned"))
    }

    /// The caller holds no other `Memory` that [overlaps](Self::overlaps) this one.
    pub fn values_mut<T: FromBytes + IntoBytes>(&mut self) -> PyResult<&mut [T]> {
        if !self.is_writable {
            return invalid("the array must be writable, and contiguous in C order");
        }
        // SAFETY: as in `bytes`; it is writable, and no other slice in this call covers it.
        <[T]>::mut_from_bytes(unsafe { self.bytes.as_mut() }).or_else(|_| invalid("the array is not aligned"))
    }
}

/// # Safety
/// No Python code runs while the result lives.
#[allow(clippy::mut_from_ref)]
unsafe fn fields<'a>(array: &'a Array<'_>) -> &'a mut npyffi::PyArrayObject_fields {
    // SAFETY: the object is an array, and the caller has the GIL.
    unsafe { &mut *npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()) }
}

/// Clears the array's flag `WRITEABLE`.
pub fn freeze(array: &Array<'_>) {
    // SAFETY: the borrow ends here.
    unsafe { fields(array) }.flags &= !NPY_ARRAY_WRITEABLE;
}

/// The size of an array, if NumPy can make one of this shape.
pub fn array_bytes(dtype: &Dtype<'_>, shape: &[usize]) -> Option<usize> {
    let bytes = shape.iter().try_fold(dtype.itemsize(), |bytes, len| bytes.checked_mul(*len))?;
    let fits = |len: &usize| isize::try_from(*len).is_ok();
    (shape.iter().all(fits) && fits(&bytes) && !dtype.has_object() && !dtype.has_subarray()).then_some(bytes)
}

/// # Safety
/// `data` is null, or stays valid for the array's size while the array lives.
unsafe fn new_array<'py>(
    dtype: &Dtype<'py>,
    shape: &[usize],
    data: *mut u8,
    flags: c_int,
) -> PyResult<Array<'py>> {
    let py = dtype.py();
    // SAFETY: the call takes over one reference to the dtype, and only reads the shape.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.clone().into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_ptr().cast::<npy_intp>().cast_mut(),
            ptr::null_mut(),
            data.cast(),
            flags,
            ptr::null_mut(),
        );
        Bound::from_owned_ptr_or_err(py, array).map(|array| array.cast_into_unchecked())
    }
}

/// An array that the caller must fill.
pub fn empty<'py>(dtype: &Dtype<'py>, shape: &[usize]) -> PyResult<Array<'py>> {
    // SAFETY: NumPy allocates the data.
    unsafe { new_array(dtype, shape, ptr::null_mut(), 0) }
}

/// The base of an array whose memory belongs to Rust.
#[pyclass(frozen, module = "ringshard._native")]
struct Owner(#[allow(dead_code)] Box<dyn Any + Send + Sync>);

/// # Safety
/// `bytes` stay mapped while `owner` lives. If `is_writable`, nothing in Rust reads them meanwhile but through the array.
pub unsafe fn view<'py>(
    dtype: &Dtype<'py>,
    shape: &[usize],
    bytes: *const [u8],
    is_writable: bool,
    owner: impl Any + Send + Sync,
) -> PyResult<Array<'py>> {
    assert_eq!(array_bytes(dtype, shape), Some(bytes.len()));
    let (py, flags) = (dtype.py(), if is_writable { NPY_ARRAY_WRITEABLE } else { 0 });
    let owner = Bound::new(py, Owner(Box::new(owner)))?;
    // SAFETY: the size was just checked, and the array gets the owner as its base, whose reference that call takes.
    unsafe {
        let array = new_array(dtype, shape, bytes.cast::<u8>().cast_mut(), flags)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), owner.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// A read-only array over what `owner` holds.
pub fn lend<'py, O: Any + Send + Sync>(
    dtype: &Dtype<'py>,
    shape: &[usize],
    owner: O,
    bytes: impl for<'a> FnOnce(&'a O) -> &'a [u8],
) -> PyResult<Array<'py>> {
    let owner = std::sync::Arc::new(owner);
    // SAFETY: the bytes are borrowed from the owner, which is never moved or borrowed mutably again.
    unsafe { view(dtype, shape, bytes(&owner), false, owner.clone()) }
}

/// A writable array of bytes that takes over `owner`.
pub fn adopt<T: FromBytes + IntoBytes>(
    py: Python<'_>,
    owner: impl std::ops::DerefMut<Target = [T]> + Any + Send + Sync,
) -> PyResult<Array<'_>> {
    let mut owner = owner;
    let bytes: *mut [u8] = owner.as_mut_bytes();
    // SAFETY: the callers give a `Vec` or a group's buffer, whose elements stay where they are when it moves.
    unsafe { view(&numpy::dtype::<u8>(py), &[bytes.len()], bytes, true, owner) }
}
