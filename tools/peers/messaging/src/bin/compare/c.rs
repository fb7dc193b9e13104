//! ringshard through its shared C library, which the harness calls as it does Aeron's.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::slice;

use anyhow::{Result, ensure};
use ringshard::launch::Scope;

use crate::harness::case::{Case, Part, Wait};
use crate::harness::workload::{Link, Outcome, fill, play};

const QUEUE: u32 = 1;
const CLOSED: c_int = 4;
const FOREVER: i64 = -1;
const SMALL: usize = 32;

#[repr(C)]
struct Type(*const c_char, *const Field, u32, i32, u32, u32, bool, u32, *mut c_void);
#[repr(C)]
struct Field(*const c_char, *const Type, u32, u32);
#[repr(C)]
struct Options(usize, *const c_char, usize, usize, usize, u64, u64);
#[repr(C)]
struct Message(*const u8, usize, i32, u32);
type Handle = *mut c_void;
type Handler = unsafe extern "C" fn(*mut c_void, *const Message);

#[link(name = "ringshard")]
unsafe extern "C" {
    fn rs_sender_open(kind: u32, name: *const c_char, options: &Options, out: &mut Handle) -> c_int;
    fn rs_receiver_open(kind: u32, name: *const c_char, options: &Options, out: &mut Handle) -> c_int;
    fn rs_sender_wait_for_receivers(sender: Handle, count: usize, timeout: i64) -> c_int;
    fn rs_send(sender: Handle, of: *mut Type, data: *const u8, size: usize, timeout: i64) -> c_int;
    fn rs_claim(sender: Handle, of: *mut Type, size: usize, timeout: i64, out: &mut *mut u8) -> c_int;
    fn rs_commit(sender: Handle, size: usize) -> c_int;
    fn rs_recv(receiver: Handle, of: *mut Type, timeout: i64, out: &mut Message) -> c_int;
    fn rs_recv_batch(
        receiver: Handle,
        of: *mut Type,
        max: usize,
        timeout: i64,
        handler: Handler,
        context: *mut c_void,
        count: &mut usize,
    ) -> c_int;
    fn rs_sender_close(sender: Handle);
    fn rs_receiver_close(receiver: Handle);
}

#[inline(always)]
fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, "the C library gave the status {status}");
    Ok(())
}

struct Ends {
    sender: Handle,
    receiver: Handle,
    of: *mut Type,
}

/// # Safety
/// `visit` is an `F`, and `message` has been received.
unsafe extern "C" fn handle<F: FnMut(&[u8])>(visit: *mut c_void, message: *const Message) {
    // SAFETY: the caller's promise.
    unsafe { (*visit.cast::<F>())(slice::from_raw_parts((*message).0, (*message).1)) }
}

fn handler_of<F: FnMut(&[u8])>(_: &F) -> Handler {
    handle::<F>
}

impl Link for Ends {
    #[inline(always)]
    fn send(&mut self, size: usize, number: u64) -> Result<()> {
        let (mut small, mut room) = ([0; SMALL], null_mut());
        // SAFETY: the sender is open and this thread's, and a claim that succeeded has `size` bytes.
        unsafe {
            if size == SMALL {
                fill(&mut small, number);
                return check(rs_send(self.sender, self.of, small.as_ptr(), SMALL, FOREVER));
            }
            check(rs_claim(self.sender, self.of, size, FOREVER, &mut room))?;
            fill(slice::from_raw_parts_mut(room, size), number);
            check(rs_commit(self.sender, size))
        }
    }

    #[inline(always)]
    fn recv(&mut self, _: usize, max: usize, mut visit: impl FnMut(&[u8])) -> Result<bool> {
        let mut message = Message(null(), 0, 0, 0);
        // SAFETY: the receiver is open and this thread's, and the handler takes `visit`.
        let status = unsafe {
            match max {
                1 => match rs_recv(self.receiver, self.of, FOREVER, &mut message) {
                    0 => (visit(slice::from_raw_parts(message.0, message.1)), 0).1,
                    status => status,
                },
                _ => rs_recv_batch(
                    self.receiver,
                    self.of,
                    max,
                    FOREVER,
                    handler_of(&visit),
                    (&raw mut visit).cast(),
                    &mut 0,
                ),
            }
        };
        if status == CLOSED { Ok(false) } else { check(status).map(|()| true) }
    }
}

impl Drop for Ends {
    fn drop(&mut self) {
        // SAFETY: each is open or null, and is not used again.
        unsafe {
            rs_sender_close(self.sender);
            rs_receiver_close(self.receiver);
        }
    }
}

pub fn run(scope: &Scope, case: &Case, part: Part) -> Result<Outcome> {
    let byte = Type(c"u8".as_ptr(), null(), 0, 0x7253_0001, 1, 1, false, 0, null_mut());
    let field = Field(c"bytes".as_ptr(), &byte, case.size as u32, 0);
    let mut of = Type(c"Bytes".as_ptr(), &field, 1, 1, case.size as u32, 1, false, 0, null_mut());
    let dir = CString::new(scope.dir().as_os_str().as_encoded_bytes())?;
    let capacity = (2 * case.size + 1024).next_power_of_two().max(1 << 20);
    let options =
        Options(size_of::<Options>(), dir.as_ptr(), capacity, 0, 0, 0, (case.wait == Wait::Spin).into());
    let (is_sender, echoes) = (matches!(part, Part::Sender(_)), case.echoes(part));
    let (output, input) = if is_sender { ("forth", "back") } else { ("back", "forth") };
    let (output, input) = (CString::new(scope.name(output))?, CString::new(scope.name(input))?);
    let mut ends = Ends { sender: null_mut(), receiver: null_mut(), of: &mut of };
    // SAFETY: the arguments are as the header asks.
    unsafe {
        if !is_sender || echoes {
            check(rs_receiver_open(QUEUE, input.as_ptr(), &options, &mut ends.receiver))?;
        }
        if is_sender || echoes {
            check(rs_sender_open(QUEUE, output.as_ptr(), &options, &mut ends.sender))?;
            check(rs_sender_wait_for_receivers(ends.sender, 1, FOREVER))?;
        }
    }
    play(case, part, ends)
}
