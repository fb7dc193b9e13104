//! Ending a wait from elsewhere.

use ringshard::Canceller;

use crate::arguments::{close, handle, open};
use crate::error::{Result, rs_status};

/// Ends one handle's waits. It may outlive that handle, and any number of threads may use it at once.
pub struct rs_canceller(Canceller);

pub(crate) unsafe fn canceller_of<H>(
    pointer: *mut H,
    out: *mut *mut rs_canceller,
    make: impl FnOnce(&mut H) -> Result<Canceller>,
) -> rs_status {
    // SAFETY: the contract.
    unsafe { open(out, || make(handle(pointer, "the handle")?).map(rs_canceller)) }
}

/// Makes its handle's present wait, and each later one, fail with RS_CANCELLED. A signal handler may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_cancel(canceller: *const rs_canceller) {
    // SAFETY: the contract.
    if let Some(canceller) = unsafe { canceller.as_ref() } {
        canceller.0.cancel();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_canceller_close(canceller: *mut rs_canceller) {
    // SAFETY: the contract.
    unsafe { close(canceller) }
}
