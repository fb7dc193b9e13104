//! Sending and receiving on tokio.

use std::ops::Deref;

use tokio::task::coop::consume_budget;

use super::reactor::signalled;
use super::{
    CallError, Client, Received, Receiver, Replier, RequestId, Selectable, Sender, Server, Task, WorkReceiver,
};
use crate::protocol::spsc::Record;
use crate::wait::Deadline;
use crate::{Error, Message, Result};

/// A handle whose waits are `async`, on a tokio runtime with I/O enabled. Every call is cancel-safe:
/// if its future is dropped, nothing has been sent or received. All the handles on a runtime share one task and
/// four descriptors.
///
/// ```
/// use ringshard::{Async, Queue};
///
/// # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
/// let queue = Queue::named("doc-async");
/// let (mut sender, mut receiver) = (Async::new(queue.sender()?), Async::new(queue.receiver()?));
/// let (number, sent) = tokio::join!(receiver.recv::<u64>(), sender.send(&7_u64));
/// assert_eq!((*number?, sent?), (7, ()));
/// # Ok::<(), ringshard::Error>(()) })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Async<H> {
    handle: H,
}

async fn send<T: Message + ?Sized>(sender: &mut Sender, message: &T) -> Result<()> {
    loop {
        consume_budget().await;
        match sender.try_send(message) {
            Err(Error::Full { .. }) => signalled(&mut sender.waiter).await?,
            sent => return sent,
        }
    }
}

impl<H> Async<H> {
    /// Wraps a [`Sender`], [`Receiver`], [`WorkReceiver`], [`Client`] or [`Server`].
    pub fn new(handle: H) -> Self {
        Self { handle }
    }

    /// The handle, for its `try_` calls.
    pub fn get_mut(&mut self) -> &mut H {
        &mut self.handle
    }

    /// Unwraps the handle.
    pub fn into_inner(self) -> H {
        self.handle
    }
}

impl<H> Deref for Async<H> {
    type Target = H;

    fn deref(&self) -> &H {
        &self.handle
    }
}

impl<H: Selectable> Async<H> {
    /// Waits until the handle [is ready](Selectable::is_ready).
    pub async fn ready(&mut self) -> Result<()> {
        loop {
            consume_budget().await;
            if self.handle.is_ready() {
                return Ok(());
            }
            signalled(self.handle.parts().waiter).await?;
        }
    }

    /// A handle that is ready may find nothing all the same: a task that is taken, or a message that it drops.
    async fn until<T>(&mut self, mut attempt: impl FnMut(&mut H) -> Result<T>) -> Result<T> {
        loop {
            self.ready().await?;
            match attempt(&mut self.handle) {
                Err(Error::Empty) => {}
                found => return found,
            }
        }
    }
}

impl Async<Sender> {
    /// As [`Sender::send`].
    pub async fn send<T: Message + ?Sized>(&mut self, message: &T) -> Result<()> {
        send(&mut self.handle, message).await
    }
}

impl Async<Receiver> {
    /// As [`Receiver::recv`].
    pub async fn recv<T: Message + ?Sized>(&mut self) -> Result<Received<'_, T>> {
        let record = self.until(|receiver| receiver.next::<T>(Deadline::Now)).await?;
        self.handle.take(record)
    }
}

impl Async<WorkReceiver> {
    /// As [`WorkReceiver::recv`].
    pub async fn recv<T: Message + ?Sized>(&mut self) -> Result<Task<T>> {
        self.until(WorkReceiver::try_recv).await
    }
}

impl Async<Client> {
    /// As [`Client::send`].
    pub async fn send<T: Message + ?Sized>(&mut self, request: &T) -> Result<RequestId> {
        send(&mut self.handle.requests, request).await?;
        Ok(self.handle.last_request())
    }

    /// As [`Client::recv`].
    pub async fn recv<T: Message + ?Sized>(&mut self) -> Result<(RequestId, Received<'_, T>)> {
        self.ready().await?;
        self.handle.try_recv()
    }

    /// As [`Client::call`]. If its future is dropped, the request is withdrawn, unless a server has taken it. The next
    /// call then drops the reply.
    pub async fn call<Q: Message + ?Sized, R: Message + ?Sized>(
        &mut self,
        request: &Q,
    ) -> Result<Received<'_, R>> {
        Ok(self.request(request).await?)
    }

    /// As [`call`](Self::call), with an error that says whether the request may have been served.
    pub async fn request<Q: Message + ?Sized, R: Message + ?Sized>(
        &mut self,
        request: &Q,
    ) -> Result<Received<'_, R>, CallError> {
        self.handle.prepare_call::<R>().map_err(CallError::not_served)?;
        send(&mut self.handle.requests, request).await.map_err(CallError::not_served)?;
        let sent = self.handle.requests.writer.last_record(Q::TYPE.id, size_of_val(request));
        self.handle.want_only(sent);
        let mut pending = Pending { client: self, sent: Some(sent) };
        let ready = pending.client.ready().await;
        pending.sent = None;
        drop(pending);
        ready.map_err(|cause| CallError { cause, may_be_served: !self.handle.withdraw(sent) })?;
        self.handle.finish_call(sent, Deadline::Now)
    }
}

/// Withdraws a call's request if its future is dropped.
struct Pending<'a> {
    client: &'a mut Async<Client>,
    sent: Option<Record>,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if let Some(sent) = self.sent {
            self.client.handle.withdraw(sent);
        }
    }
}

impl Async<Server> {
    /// As [`Server::recv`]. Answer with [`Replier::try_send`], which never blocks the runtime.
    pub async fn recv<T: Message + ?Sized>(&mut self) -> Result<(Received<'_, T>, Replier<'_>)> {
        let next = self.until(|server| server.next::<T>(Deadline::Now)).await?;
        self.handle.take(next)
    }
}
