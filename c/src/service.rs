//! Requests and replies.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::time::Duration;

use ringshard::binding::Found;
use ringshard::{Caller, Client, Selectable, Server};

use crate::arguments::{Out, close, get, handle, null, open, timeout};
use crate::cancel::{canceller_of, rs_canceller};
use crate::error::{Failure, Result, guard, rs_status};
use crate::message::rs_message;
use crate::options::{Options, rs_options};
use crate::receiver::hold;
use crate::sender::outgoing;
use crate::types::{Type, rs_type, wanted};

/// Asks a service.
pub struct rs_client {
    client: Client,
    /// The reply that C is reading.
    held: Option<Found>,
}

/// Answers a service's clients. One process at a time is its server.
pub struct rs_server {
    server: Server,
    /// The request that C is reading.
    held: Option<(Found, Caller)>,
}

/// Whom to answer. It may be copied, and kept for a later reply.
#[repr(C)]
pub struct rs_caller {
    /// The library's.
    pub words: [u64; 3],
    /// Whether an earlier server took this request, and died.
    pub is_redelivered: bool,
}

impl rs_client {
    fn released(&mut self) -> Result<&mut Client> {
        if let Some(found) = self.held.take() {
            drop(self.client.take_found(found)?);
        }
        Ok(&mut self.client)
    }

    #[inline(always)]
    fn send(&mut self, (of, payload): (&Type, &[u8]), timeout: Option<Duration>) -> Result<Found> {
        self.client.sender().send_as(&of.of, payload, timeout)?;
        Ok(self.client.sent(of.of.id(), payload.len()))
    }

    /// Returns the id of its request too.
    #[inline(always)]
    fn hold(&mut self, found: Found, wanted: Option<&Type>) -> Result<(u64, rs_message)> {
        let (id, reply) = self.client.take_found(found)?;
        let reply = hold(reply, wanted)?;
        self.held = Some(found);
        Ok((id.number(), reply))
    }
}

impl rs_server {
    fn released(&mut self) -> Result<&mut Server> {
        if let Some((found, caller)) = self.held.take() {
            drop(self.server.take_found(found, caller)?);
        }
        Ok(&mut self.server)
    }
}

impl Drop for rs_server {
    fn drop(&mut self) {
        let _ = self.released();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_client_open(
    name: *const c_char,
    options: *const rs_options,
    out: *mut *mut rs_client,
) -> rs_status {
    // SAFETY: the contract.
    unsafe {
        open(out, || Ok(rs_client { client: Options::new(name, options)?.service().client()?, held: None }))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_client_close(client: *mut rs_client) {
    // SAFETY: the contract.
    unsafe { close(client) }
}

/// Sends a request and waits for its reply, which is valid until this client calls, receives, releases or closes. Replies to earlier
/// requests are dropped. The timeout bounds the wait for room, and then that for the reply.
/// After a failure, rs_last_error says whether the request may have been served.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_call(
    client: *mut rs_client,
    r#type: *mut rs_type,
    data: *const c_void,
    size: usize,
    reply_type: *mut rs_type,
    timeout_ns: i64,
    reply: *mut rs_message,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, request, wanted, reply) = unsafe {
            (
                handle(client, "client")?,
                outgoing(r#type, data, size)?,
                wanted(reply_type)?,
                Out::new(reply, "reply")?,
            )
        };
        wanted.map_or(Ok(()), |wanted| this.client.sender().check_type(&wanted.of))?;
        this.client.begin_call()?;
        // The request may lie in the last reply.
        let sent = this.send(request, timeout(timeout_ns))?;
        let client = this.released()?;
        client.await_only(sent);
        match client.find(timeout(timeout_ns)) {
            Ok(found) => match this.hold(found, wanted) {
                Err(Failure::Of(error)) => Err(Failure::Served(error)),
                held => reply.set(held?.1),
            },
            Err(error) if client.withdraw_found(sent) => Err(error.into()),
            Err(error) => Err(Failure::Served(error)),
        }
    })
}

/// Sends a request and does not wait for its reply. `request` gets its id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_client_send(
    client: *mut rs_client,
    r#type: *mut rs_type,
    data: *const c_void,
    size: usize,
    timeout_ns: i64,
    request: *mut u64,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, message, out) = unsafe {
            (handle(client, "client")?, outgoing(r#type, data, size)?, Out::new(request, "request")?)
        };
        out.set(this.send(message, timeout(timeout_ns))?.id())
    })
}

/// Gives the next reply, valid as that of rs_call, and the id of its request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_client_recv(
    client: *mut rs_client,
    r#type: *mut rs_type,
    timeout_ns: i64,
    reply: *mut rs_message,
    request: *mut u64,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, wanted, reply, request) = unsafe {
            (
                handle(client, "client")?,
                wanted(r#type)?,
                Out::new(reply, "reply")?,
                Out::new(request, "request")?,
            )
        };
        let found = this.released()?.find(timeout(timeout_ns))?;
        let (id, message) = this.hold(found, wanted)?;
        request.set(id).and(reply.set(message))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_client_release(client: *mut rs_client) -> rs_status {
    // SAFETY: the contract.
    guard(|| unsafe { handle(client, "client") }?.released().map(drop))
}

/// As rs_receiver_fd, for replies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_client_fd(client: *mut rs_client, out: *mut c_int) -> rs_status {
    // SAFETY: the contract.
    unsafe { get(client, out, |this| Ok(this.client.pollable()?.as_raw_fd())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_client_canceller(
    client: *mut rs_client,
    out: *mut *mut rs_canceller,
) -> rs_status {
    // SAFETY: the contract.
    unsafe { canceller_of(client, out, |this| Ok(this.client.canceller())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_server_open(
    name: *const c_char,
    options: *const rs_options,
    out: *mut *mut rs_server,
) -> rs_status {
    // SAFETY: the contract.
    unsafe {
        open(out, || Ok(rs_server { server: Options::new(name, options)?.service().server()?, held: None }))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_server_close(server: *mut rs_server) {
    // SAFETY: the contract.
    unsafe { close(server) }
}

/// Gives the next request, which is valid until this server receives, releases or closes. If the process dies first, the next server
/// gets it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_server_recv(
    server: *mut rs_server,
    r#type: *mut rs_type,
    timeout_ns: i64,
    request: *mut rs_message,
    caller: *mut rs_caller,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, wanted, request, out) = unsafe {
            (
                handle(server, "server")?,
                wanted(r#type)?,
                Out::new(request, "request")?,
                Out::new(caller, "caller")?,
            )
        };
        let server = this.released()?;
        let (found, caller) =
            server.find_checked(timeout(timeout_ns), |request| rs_message::of(request, wanted).map(drop))?;
        request.set(hold(server.take_found(found, caller)?, wanted)?)?;
        this.held = Some((found, caller));
        out.set(rs_caller { words: caller.to_words(), is_redelivered: caller.is_redelivered() })
    })
}

/// Sends a copy of a reply. A caller may get any number, now or later. If it has gone, they are dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_reply(
    server: *mut rs_server,
    caller: *const rs_caller,
    r#type: *mut rs_type,
    data: *const c_void,
    size: usize,
    timeout_ns: i64,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (this, caller, (of, payload)) = unsafe {
            (
                handle(server, "server")?,
                caller.as_ref().ok_or_else(|| null("caller"))?,
                outgoing(r#type, data, size)?,
            )
        };
        let (replier, timeout) = (this.server.replier(Caller::from_words(caller.words)), timeout(timeout_ns));
        Ok(replier.send_within(timeout, |sender| sender.send_as(&of.of, payload, timeout))?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_server_release(server: *mut rs_server) -> rs_status {
    // SAFETY: the contract.
    guard(|| unsafe { handle(server, "server") }?.released().map(drop))
}

/// As rs_receiver_fd, for requests.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_server_fd(server: *mut rs_server, out: *mut c_int) -> rs_status {
    // SAFETY: the contract.
    unsafe { get(server, out, |this| Ok(this.server.pollable()?.as_raw_fd())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_server_canceller(
    server: *mut rs_server,
    out: *mut *mut rs_canceller,
) -> rs_status {
    // SAFETY: the contract.
    unsafe { canceller_of(server, out, |this| Ok(this.server.canceller())) }
}
