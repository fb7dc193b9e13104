//! C's arguments as Rust's. Each function here needs the crate's contract, and names the argument that it refuses.

use std::ffi::{CStr, c_char};
use std::ptr::{self, NonNull};
use std::time::Duration;

use crate::error::{Failure, Result, guard, invalid, rs_status};

/// A timeout that never ends.
pub const RS_FOREVER: i64 = -1;
/// A timeout that gives RS_EMPTY or RS_FULL in place of a wait.
pub const RS_NO_WAIT: i64 = 0;

#[inline(always)]
pub(crate) fn timeout(nanoseconds: i64) -> Option<Duration> {
    match nanoseconds {
        ..=RS_FOREVER => None,
        RS_NO_WAIT => Some(Duration::ZERO),
        _ => Some(Duration::from_nanos(nanoseconds as u64)),
    }
}

#[cold]
pub(crate) fn null(name: &str) -> Failure {
    invalid(format!("`{name}` is null"))
}

#[inline(always)]
pub(crate) unsafe fn handle<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the contract, by which one thread at a time uses a handle.
    unsafe { pointer.as_mut() }.ok_or_else(|| null(name))
}

/// Where a result goes. What is there may be uninitialised.
pub(crate) struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    #[inline(always)]
    pub unsafe fn new(pointer: *mut T, name: &str) -> Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(|| null(name))
    }

    #[inline(always)]
    pub fn set(&self, value: T) -> Result {
        // SAFETY: the caller of `new` has the contract.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

pub(crate) unsafe fn c_text<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the contract.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }).ok_or_else(|| null(name))
}

pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the contract.
    unsafe { c_text(pointer, name) }?.to_str().map_err(|_| invalid(format!("`{name}` is not UTF-8")))
}

/// An empty array may be null.
#[inline(always)]
fn array<T>(start: *mut T, count: usize, name: &str) -> Result<*mut [T]> {
    if count == 0 {
        Ok(ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0))
    } else if start.is_null() {
        Err(null(name))
    } else if !start.is_aligned() || count > isize::MAX as usize / size_of::<T>() {
        Err(invalid(format!("`{name}` cannot be {count} items at {start:?}")))
    } else {
        Ok(ptr::slice_from_raw_parts_mut(start, count))
    }
}

#[inline(always)]
pub(crate) unsafe fn input<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: the contract, and `array` has checked the rest.
    array(start.cast_mut(), count, name).map(|items| unsafe { &*items })
}

pub(crate) unsafe fn output<'a, T>(start: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    // SAFETY: as in `input`.
    array(start, count, name).map(|items| unsafe { &mut *items })
}

/// Gives C a new handle, or null if `make` fails.
pub(crate) unsafe fn open<T>(out: *mut *mut T, make: impl FnOnce() -> Result<T>) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let out = unsafe { Out::new(out, "out") }?;
        out.set(ptr::null_mut())?;
        out.set(Box::into_raw(Box::new(make()?)))
    })
}

pub(crate) unsafe fn close<T>(pointer: *mut T) {
    guard(|| {
        // SAFETY: by the contract it came from `open`, and is not used again.
        drop((!pointer.is_null()).then(|| unsafe { Box::from_raw(pointer) }));
        Ok(())
    });
}

/// Gives C what `read` finds in a handle.
pub(crate) unsafe fn get<H, T>(
    pointer: *mut H,
    out: *mut T,
    read: impl FnOnce(&mut H) -> Result<T>,
) -> rs_status {
    // SAFETY: the contract.
    guard(|| unsafe { Out::new(out, "out")?.set(read(handle(pointer, "the handle")?)?) })
}
