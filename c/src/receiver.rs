//! Receiving on a queue or a broadcast.

use std::ffi::{c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;

use ringshard::binding::Found;
use ringshard::{Opaque, Received, Receiver, Selectable, Untyped};

use crate::arguments::{Out, close, get, handle, null, open, timeout};
use crate::cancel::{canceller_of, rs_canceller};
use crate::error::{Result, guard, invalid, rs_status};
use crate::message::rs_message;
use crate::options::{Options, RS_BROADCAST, RS_QUEUE, rs_options};
use crate::types::{Type, rs_type, wanted};

/// Receives on a queue or a broadcast.
pub struct rs_receiver {
    receiver: Receiver,
    /// The message that C is reading.
    held: Option<Found>,
}

/// It must not call its receiver, throw or jump out. The message is valid until it returns.
pub type rs_handler = Option<unsafe extern "C" fn(context: *mut c_void, message: *const rs_message)>;

/// Describes a message, and leaves it in the ring until it is taken again.
#[inline(always)]
pub(crate) fn hold(message: Received<'_, Untyped>, wanted: Option<&Type>) -> Result<rs_message> {
    Ok(rs_message::of(Opaque::from(&*ManuallyDrop::new(message)), wanted)?)
}

impl rs_receiver {
    pub(crate) fn new(receiver: Receiver) -> Self {
        Self { receiver, held: None }
    }

    /// The receiver, once it has released what C was reading.
    #[inline(always)]
    fn released(&mut self) -> Result<&mut Receiver> {
        if let Some(found) = self.held.take() {
            drop(self.receiver.take_found(found)?);
        }
        Ok(&mut self.receiver)
    }
}

impl Drop for rs_receiver {
    fn drop(&mut self) {
        let _ = self.released();
    }
}

/// Joins the channel of this name, and creates it if it is missing. `kind` is RS_QUEUE or RS_BROADCAST.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_receiver_open(
    kind: u32,
    name: *const c_char,
    options: *const rs_options,
    out: *mut *mut rs_receiver,
) -> rs_status {
    let make = || {
        // SAFETY: the contract.
        let options = unsafe { Options::new(name, options) }?;
        Ok(rs_receiver::new(match kind {
            RS_QUEUE => options.queue().receiver(),
            RS_BROADCAST => options.broadcast().receiver(),
            _ => {
                return Err(invalid(
                    "a receiver is of RS_QUEUE or RS_BROADCAST\n  a work queue has rs_work_receiver_open",
                ));
            }
        }?))
    };
    // SAFETY: the contract.
    unsafe { open(out, make) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_receiver_close(receiver: *mut rs_receiver) {
    // SAFETY: the contract.
    unsafe { close(receiver) }
}

/// Gives the next message, which must be of `type` unless that is null. It is valid until this receiver releases, receives, skips
/// or closes. If the process dies first, a queue's next receiver gets it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_recv(
    receiver: *mut rs_receiver,
    r#type: *mut rs_type,
    timeout_ns: i64,
    out: *mut rs_message,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, wanted, out) =
            unsafe { (handle(receiver, "receiver")?, wanted(r#type)?, Out::new(out, "out")?) };
        let receiver = this.released()?;
        let found = receiver.find_as(wanted.map(|wanted| &wanted.of), timeout(timeout_ns))?;
        out.set(hold(receiver.take_found(found)?, wanted)?)?;
        this.held = Some(found);
        Ok(())
    })
}

/// Frees the space of the last message now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_release(receiver: *mut rs_receiver) -> rs_status {
    // SAFETY: the contract.
    guard(|| unsafe { handle(receiver, "receiver") }?.released().map(drop))
}

/// Waits for a message, and calls `handler` for it and for some that are ready behind it, up to `max`. This is the fastest way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_recv_batch(
    receiver: *mut rs_receiver,
    r#type: *mut rs_type,
    max: usize,
    timeout_ns: i64,
    handler: rs_handler,
    context: *mut c_void,
    count: *mut usize,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, wanted, count) =
            unsafe { (handle(receiver, "receiver")?, wanted(r#type)?, Out::new(count, "count")?) };
        let handler = handler.ok_or_else(|| null("handler"))?;
        // SAFETY: the contract, by which the handler leaves the receiver alone.
        let call = |message: &rs_message| unsafe { handler(context, message) };
        let (receiver, timeout) = (this.released()?, timeout(timeout_ns));
        count.set(0)?;
        match wanted {
            Some(wanted) if !wanted.is_slice && wanted.of.binding_align() <= 8 => {
                let mut message = rs_message::new(&[], wanted.of.id(), Some(wanted.of.binding_key()));
                message.size = wanted.size;
                count.set(receiver.recv_batch_as(&wanted.of, max, timeout, |payload| {
                    message.data = payload.as_ptr().cast();
                    call(&message);
                })?)
            }
            _ => count.set(one_by_one(receiver, wanted, max, timeout, call)?),
        }
    })
}

/// A batch of messages whose sizes or types vary, or whose alignment must be checked.
fn one_by_one(
    receiver: &mut Receiver,
    wanted: Option<&Type>,
    max: usize,
    timeout: Option<std::time::Duration>,
    call: impl Fn(&rs_message),
) -> Result<usize> {
    for count in 0..max {
        let found = match count {
            0 => receiver.find_as(wanted.map(|wanted| &wanted.of), timeout)?,
            _ => match receiver.find_ready() {
                Some(found) => found,
                None => return Ok(count),
            },
        };
        match hold(receiver.take_found(found)?, wanted) {
            Ok(message) => call(&message),
            Err(error) if count == 0 => return Err(error),
            // It comes again with the next call.
            Err(_) => return Ok(count),
        }
        drop(receiver.take_found(found)?);
    }
    Ok(max)
}

/// When the message that is held was committed, in nanoseconds of CLOCK_MONOTONIC; or 0 if its sender did not stamp it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_receiver_stamp(receiver: *mut rs_receiver, out: *mut u64) -> rs_status {
    let read = |this: &mut rs_receiver| {
        let found = this.held.ok_or_else(|| invalid("this receiver holds no message"))?;
        let message = ManuallyDrop::new(this.receiver.take_found(found)?);
        Ok(Received::stamp(&message).map_or(0, |stamp| stamp.as_nanos() as u64))
    };
    // SAFETY: the contract.
    unsafe { get(receiver, out, read) }
}

/// Drops all that is unread but each sender's newest message, and says how many that was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_receiver_skip_to_latest(receiver: *mut rs_receiver, out: *mut u64) -> rs_status {
    // SAFETY: the contract.
    unsafe { get(receiver, out, |this| Ok(this.released()?.skip_to_latest()?)) }
}

/// How many messages a lossy receiver has missed so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_receiver_missed(receiver: *mut rs_receiver, out: *mut u64) -> rs_status {
    // SAFETY: the contract.
    unsafe { get(receiver, out, |this| Ok(this.receiver.missed())) }
}

/// The sequence of a broadcast's next message, for rs_recording_catch_up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_receiver_sequence(receiver: *mut rs_receiver, out: *mut u64) -> rs_status {
    let read = |this: &mut rs_receiver| {
        let sequence = this.receiver.sequence().ok_or_else(|| invalid("only a broadcast has sequences"))?;
        Ok(sequence + u64::from(this.held.is_some()))
    };
    // SAFETY: the contract.
    unsafe { get(receiver, out, read) }
}

/// A descriptor for epoll that becomes readable when a message may have come, or a death. Receive with RS_NO_WAIT until RS_EMPTY,
/// which arms it. It is the receiver's: never read or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_receiver_fd(receiver: *mut rs_receiver, out: *mut c_int) -> rs_status {
    // SAFETY: the contract.
    unsafe { get(receiver, out, |this| Ok(this.receiver.pollable()?.as_raw_fd())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_receiver_canceller(
    receiver: *mut rs_receiver,
    out: *mut *mut rs_canceller,
) -> rs_status {
    // SAFETY: the contract.
    unsafe { canceller_of(receiver, out, |this| Ok(this.receiver.canceller())) }
}
