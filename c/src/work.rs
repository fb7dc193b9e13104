//! Receiving on a work queue.

use std::ffi::{c_char, c_int};
use std::os::fd::AsRawFd;

use ringshard::{Opaque, Selectable, Task, Untyped, WorkReceiver};

use crate::arguments::{Out, close, get, handle, null, open, timeout};
use crate::cancel::{canceller_of, rs_canceller};
use crate::error::{guard, rs_status};
use crate::message::rs_message;
use crate::options::{Options, rs_options};
use crate::types::{rs_type, wanted};

/// Receives on a work queue.
pub struct rs_work_receiver(WorkReceiver);

/// A message of a work queue that this process holds. Any thread may end it, even after its receiver has closed. If the process
/// dies first, it is delivered again.
pub struct rs_task(Task<Untyped>);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_work_receiver_open(
    name: *const c_char,
    options: *const rs_options,
    out: *mut *mut rs_work_receiver,
) -> rs_status {
    // SAFETY: the contract.
    unsafe { open(out, || Ok(rs_work_receiver(Options::new(name, options)?.work_queue().receiver()?))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_work_receiver_close(receiver: *mut rs_work_receiver) {
    // SAFETY: the contract.
    unsafe { close(receiver) }
}

/// As rs_recv, but the message is valid until its task ends with rs_task_ack or rs_task_close. Several may be held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_work_recv(
    receiver: *mut rs_work_receiver,
    r#type: *mut rs_type,
    timeout_ns: i64,
    message: *mut rs_message,
    out: *mut *mut rs_task,
) -> rs_status {
    let make = || {
        // SAFETY: the contract.
        let (this, wanted, message) =
            unsafe { (handle(receiver, "receiver")?, wanted(r#type)?, Out::new(message, "message")?) };
        let task = this.0.recv_as(wanted.map(|wanted| &wanted.of), timeout(timeout_ns))?;
        message.set(rs_message::of(Opaque::from(&task), wanted)?)?;
        Ok(rs_task(task))
    };
    // SAFETY: the contract.
    unsafe { open(out, make) }
}

/// Says that the work is done, and frees the task.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_task_ack(task: *mut rs_task) -> rs_status {
    // SAFETY: by the contract it came from `rs_work_recv`, and is not used again.
    guard(|| (!task.is_null()).then(|| unsafe { Box::from_raw(task) }.0.ack()).ok_or_else(|| null("task")))
}

/// Frees a task that is not done, so that it is delivered again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_task_close(task: *mut rs_task) {
    // SAFETY: the contract.
    unsafe { close(task) }
}

/// How often the message has been delivered, this time included.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_task_deliveries(task: *mut rs_task, out: *mut u32) -> rs_status {
    // SAFETY: the contract.
    unsafe { get(task, out, |task| Ok(task.0.deliveries())) }
}

/// As rs_receiver_fd.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_work_receiver_fd(receiver: *mut rs_work_receiver, out: *mut c_int) -> rs_status {
    // SAFETY: the contract.
    unsafe { get(receiver, out, |this| Ok(this.0.pollable()?.as_raw_fd())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_work_receiver_canceller(
    receiver: *mut rs_work_receiver,
    out: *mut *mut rs_canceller,
) -> rs_status {
    // SAFETY: the contract.
    unsafe { canceller_of(receiver, out, |this| Ok(this.0.canceller())) }
}
