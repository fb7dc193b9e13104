//! Reading a DLPack capsule. NumPy's own reader refuses bfloat16, and in some versions gives only read-only arrays.

#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::invalid;

const CPU: i32 = 1;

/// `DLTensor` of dlpack.h, with which a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: usize,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const isize,
    /// In elements. Null means C order.
    strides: *const isize,
    byte_offset: usize,
}

type Described = (usize, (u8, u8), Vec<isize>, Option<Vec<isize>>);

/// The address, the type's code and bits, the shape and the strides. The capsule is not consumed, so it keeps the memory.
#[pyfunction]
pub fn read_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<Described> {
    // SAFETY: by the protocol, a capsule of this name holds a `DLManagedTensor` for as long as it lives.
    let tensor = unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() };
    if tensor.device_type != CPU || tensor.lanes != 1 {
        return invalid("a tensor must be of plain numbers, in the CPU's memory");
    }
    let read = |numbers: *const isize| {
        // SAFETY: by the protocol, the shape has a number for each dimension, and so do the strides unless they are null.
        Vec::from_iter((0..tensor.dimensions).map(|axis| unsafe { *numbers.add(axis as usize) }))
    };
    let strides = (!tensor.strides.is_null()).then(|| read(tensor.strides));
    Ok((tensor.data + tensor.byte_offset, (tensor.code, tensor.bits), read(tensor.shape), strides))
}
