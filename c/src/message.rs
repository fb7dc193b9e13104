//! A received message.

use std::ffi::c_void;

use ringshard::Opaque;

use crate::arguments::null;
use crate::error::{Failure, guard, rs_status};
use crate::types::{Type, required, rs_type};

/// A message, read in place. Its bytes are the channel's, and must not be written.
#[repr(C)]
pub struct rs_message {
    /// Aligned for its type.
    pub data: *const c_void,
    pub size: usize,
    pub type_id: i32,
    /// For rs_message_check.
    pub fingerprint: u32,
}

impl rs_message {
    #[inline(always)]
    pub(crate) fn new(payload: &[u8], type_id: i32, key: Option<u64>) -> Self {
        Self {
            data: payload.as_ptr().cast(),
            size: payload.len(),
            type_id,
            fingerprint: key.unwrap_or(0) as u32,
        }
    }

    /// Fails unless it is of the `wanted` type, if there is one.
    #[inline(always)]
    pub(crate) fn of(message: Opaque<'_>, wanted: Option<&Type>) -> ringshard::Result<Self> {
        let Some(wanted) = wanted else {
            return Ok(Self::new(message.payload(), message.id(), message.key()));
        };
        message.check(&wanted.of)?;
        let found = Self::new(message.payload(), message.id(), Some(wanted.of.binding_key()));
        if found.fits(wanted) { Ok(found) } else { Err(message.is_not(&wanted.of)) }
    }

    #[inline(always)]
    pub(crate) fn fits(&self, wanted: &Type) -> bool {
        self.type_id == wanted.of.id()
            && wanted.has_size(self.size)
            && self.data.addr() & (wanted.of.binding_align() - 1) == 0
    }
}

/// Whether a message that was received with a null type may be read as this one: RS_OK, RS_WRONG_TYPE, or RS_MISMATCH if its
/// sender has other fields under the same id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_message_check(message: *const rs_message, r#type: *mut rs_type) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (message, wanted) =
            unsafe { (message.as_ref().ok_or_else(|| null("message"))?, required(r#type)?) };
        let (of, rs_message { type_id, size, .. }) = (&wanted.of, message);
        // An external sender records no layout.
        if *type_id == of.id() && ![0, of.binding_key() as u32].contains(&message.fingerprint) {
            Err(Failure::Told(
                rs_status::RS_MISMATCH,
                format!("the sender's type {type_id} has other fields than {of}"),
            ))
        } else if message.fits(wanted) {
            Ok(())
        } else {
            Err(Failure::Told(
                rs_status::RS_WRONG_TYPE,
                format!("a message of type {type_id} and {size} bytes is no {of:?}"),
            ))
        }
    })
}
