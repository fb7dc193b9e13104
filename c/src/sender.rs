//! Sending on a queue, a broadcast or a work queue.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use ringshard::{Claim, Sender};

use crate::arguments::{Out, close, get, handle, input, open, timeout};
use crate::cancel::{canceller_of, rs_canceller};
use crate::error::{Result, guard, invalid, rs_status};
use crate::options::{Options, RS_BROADCAST, RS_QUEUE, RS_WORK_QUEUE, rs_options};
use crate::types::{Type, cached, required, rs_type};

/// Sends on a queue, a broadcast or a work queue. While there is room, a call makes no system call and learns nothing of the
/// receivers. One that must wait gives RS_PEER_DIED or RS_CLOSED if they have gone, except on a broadcast.
pub struct rs_sender {
    /// It borrows the sender.
    claim: Option<(Claim<'static, [u8]>, &'static Type)>,
    /// A leaked box, so that no reference to this struct covers it.
    sender: NonNull<Sender>,
    shortcut: Shortcut,
}

type SendFn = unsafe extern "C" fn(*mut rs_sender, *mut rs_type, *const c_void, usize, i64) -> rs_status;

/// What rs_send has checked of its last message, and the function for another like it. Any other use of the sender clears it.
struct Shortcut {
    of: Option<&'static Type>,
    size: usize,
    type_id: i32,
    send: SendFn,
}

impl Shortcut {
    const NONE: Self = Self { of: None, size: 0, type_id: 0, send };

    fn to(of: &'static Type, size: usize) -> Self {
        let send: SendFn = match size {
            8 => send_words::<1>,
            16 => send_words::<2>,
            24 => send_words::<3>,
            32 => send_words::<4>,
            40 => send_words::<5>,
            48 => send_words::<6>,
            56 => send_words::<7>,
            64 => send_words::<8>,
            _ => send,
        };
        Self { of: Some(of), size, type_id: of.of.id(), send }
    }
}

impl rs_sender {
    #[inline(always)]
    fn sender<'a>(&mut self) -> Result<&'a mut Sender> {
        if self.claim.is_some() {
            return Err(invalid("this sender has an open claim\n  commit or abort it first"));
        }
        self.shortcut = Shortcut::NONE;
        // SAFETY: no claim borrows it. Each caller drops the reference before it returns to C, or puts it into `claim`.
        Ok(unsafe { self.sender.as_mut() })
    }
}

impl Drop for rs_sender {
    fn drop(&mut self) {
        self.claim = None;
        // SAFETY: it came from a box, and nothing borrows it now.
        drop(unsafe { Box::from_raw(self.sender.as_ptr()) });
    }
}

/// Joins the channel of this name, and creates it if it is missing. `kind` is RS_QUEUE, RS_BROADCAST or RS_WORK_QUEUE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_sender_open(
    kind: u32,
    name: *const c_char,
    options: *const rs_options,
    out: *mut *mut rs_sender,
) -> rs_status {
    let make = || {
        // SAFETY: the contract.
        let options = unsafe { Options::new(name, options) }?;
        let sender = match kind {
            RS_QUEUE => options.queue().sender(),
            RS_BROADCAST => options.broadcast().sender(),
            RS_WORK_QUEUE => options.work_queue().sender(),
            _ => return Err(invalid(format!("{kind} is no kind of channel"))),
        }?;
        Ok(rs_sender { claim: None, sender: Box::leak(Box::new(sender)).into(), shortcut: Shortcut::NONE })
    };
    // SAFETY: the contract.
    unsafe { open(out, make) }
}

/// Aborts an open claim too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_sender_close(sender: *mut rs_sender) {
    // SAFETY: the contract.
    unsafe { close(sender) }
}

/// A message's type and bytes.
#[inline(always)]
pub(crate) unsafe fn outgoing<'a>(
    of: *mut rs_type,
    data: *const c_void,
    size: usize,
) -> Result<(&'static Type, &'a [u8])> {
    // SAFETY: the contract.
    let (of, payload) = unsafe { (required(of)?, input(data.cast::<u8>(), size, "data")?) };
    of.check_size(size).map(|()| (of, payload))
}

/// Sends a copy of `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_send(
    sender: *mut rs_sender,
    r#type: *mut rs_type,
    data: *const c_void,
    size: usize,
    timeout_ns: i64,
) -> rs_status {
    let address = |known: Option<&Type>| known.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the contract. A shortcut has the size that its function reads, and there is none while a claim is open.
    unsafe {
        if let Some(shortcut) = sender.as_ref().map(|sender| &sender.shortcut)
            && !r#type.is_null()
            && address(cached(r#type)) == address(shortcut.of)
            && size == shortcut.size
        {
            return (shortcut.send)(sender, r#type, data, size, timeout_ns);
        }
        send(sender, r#type, data, size, timeout_ns)
    }
}

/// The usual way for a small message. Stores reach the cache in order, so each one that saves a register waits behind the ring's. This
/// therefore makes only tail calls, and has nothing that can panic.
///
/// The caller has probably just stored the fields. A load that spans two such stores would wait for them all, so it loads single words.
#[inline(never)]
unsafe extern "C" fn send_words<const N: usize>(
    this: *mut rs_sender,
    of: *mut rs_type,
    data: *const c_void,
    _: usize,
    timeout_ns: i64,
) -> rs_status {
    #[repr(C, packed)]
    struct Unaligned(u64);
    // SAFETY: `this` has a shortcut to here, so no claim borrows the sender. By the contract `data` has `N` words if it is not null.
    unsafe {
        let (sender, id) = ((*this).sender.as_mut(), (*this).shortcut.type_id);
        if let Some(words) = NonNull::new(data.cast::<Unaligned>().cast_mut())
            && let Some(must_wake) = sender.send_words::<N>(id, |index| words.add(index).read_volatile().0)
        {
            return if must_wake { wake(sender, 8 * N) } else { rs_status::RS_OK };
        }
        send(this, of, data, 8 * N, timeout_ns)
    }
}

#[inline(never)]
extern "C" fn wake(sender: &mut Sender, bytes: usize) -> rs_status {
    guard(|| {
        sender.wake_for_last(bytes);
        Ok(())
    })
}

#[inline(never)]
unsafe extern "C" fn send(
    sender: *mut rs_sender,
    of: *mut rs_type,
    data: *const c_void,
    size: usize,
    timeout_ns: i64,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, (of, payload)) = unsafe { (handle(sender, "sender")?, outgoing(of, data, size)?) };
        let sender = this.sender()?;
        sender.send_as(&of.of, payload, timeout(timeout_ns))?;
        if size <= 64 && sender.is_plain(&of.of) {
            this.shortcut = Shortcut::to(of, size);
        }
        Ok(())
    })
}

/// Gives `size` bytes to write in place. They hold stale data, and are the caller's until rs_commit or rs_abort, one of which must
/// be the sender's next call. If the process dies first, nothing is sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_claim(
    sender: *mut rs_sender,
    r#type: *mut rs_type,
    size: usize,
    timeout_ns: i64,
    out: *mut *mut c_void,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (sender, of, out) =
            unsafe { (handle(sender, "sender")?, required(r#type)?, Out::new(out, "out")?) };
        of.check_size(size)?;
        let claim = sender.sender()?.claim_as(&of.of, size, timeout(timeout_ns))?;
        out.set(sender.claim.insert((claim, of)).0.as_mut_ptr().cast())
    })
}

/// Sends the first `size` bytes of the claim. If that is a wrong size, the claim stays open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_commit(sender: *mut rs_sender, size: usize) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let sender = unsafe { handle(sender, "sender") }?;
        let (claim, of) = sender.claim.as_ref().ok_or_else(|| invalid("this sender has no open claim"))?;
        if size > claim.len() {
            return Err(invalid(format!(
                "the claim has {} bytes, so {size} cannot be committed",
                claim.len()
            )));
        }
        of.check_size(size)?;
        sender.claim.take().into_iter().for_each(|(claim, _)| claim.commit_first(size));
        Ok(())
    })
}

/// Gives up the open claim, if there is one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_abort(sender: *mut rs_sender) -> rs_status {
    // SAFETY: the contract.
    guard(|| unsafe { handle(sender, "sender") }.map(|sender| sender.claim = None))
}

/// Waits until so many receivers are attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_sender_wait_for_receivers(
    sender: *mut rs_sender,
    count: usize,
    timeout_ns: i64,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        Ok(unsafe { handle(sender, "sender") }?.sender()?.wait_for_receivers(count, timeout(timeout_ns))?)
    })
}

/// Asks the kernel about the receivers now, and gives RS_PEER_DIED once for each that has died.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_sender_check(sender: *mut rs_sender) -> rs_status {
    // SAFETY: the contract.
    guard(|| Ok(unsafe { handle(sender, "sender") }?.sender()?.check()?))
}

/// The size of the largest message that the channel can carry.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_sender_max_size(sender: *mut rs_sender, out: *mut usize) -> rs_status {
    // SAFETY: the contract.
    unsafe { get(sender, out, |sender| Ok(sender.sender()?.max_message_bytes())) }
}

/// A descriptor for epoll, as rs_receiver_fd: it is readable when there may be room, and RS_FULL arms it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_sender_fd(sender: *mut rs_sender, out: *mut c_int) -> rs_status {
    // SAFETY: the contract.
    unsafe { get(sender, out, |sender| Ok(sender.sender()?.pollable()?.as_raw_fd())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_sender_canceller(
    sender: *mut rs_sender,
    out: *mut *mut rs_canceller,
) -> rs_status {
    // SAFETY: the contract.
    unsafe { canceller_of(sender, out, |sender| Ok(sender.sender()?.canceller())) }
}
