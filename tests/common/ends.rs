//! One interface to the two ends of every kind of channel. A client sends, and a server receives.

use std::ops::Deref;
use std::time::Duration;

use ringshard::{Canceller, Client, Message, PeerInfo, Result, Server, Task, WorkReceiver};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Queue,
    Broadcast,
    Lossy,
    WorkQueue,
    Service,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Queue, Self::Broadcast, Self::Lossy, Self::WorkQueue, Self::Service];

    pub fn parse(text: &str) -> Self {
        Self::ALL.into_iter().find(|kind| format!("{kind:?}") == text).unwrap()
    }

    /// What errors call it.
    pub fn name(self) -> &'static str {
        ["queue", "broadcast", "broadcast", "work-queue", "service"][self as usize]
    }

    /// What errors call its sending and its receiving peers.
    pub fn roles(self) -> [&'static str; 2] {
        if self == Self::Service { ["client", "server"] } else { ["sender", "receiver"] }
    }

    /// Whether it has one sender, which goes on without receivers.
    pub fn is_broadcast(self) -> bool {
        matches!(self, Self::Broadcast | Self::Lossy)
    }

    /// Whether unread messages outlive every peer.
    pub fn is_durable(self) -> bool {
        matches!(self, Self::Queue | Self::WorkQueue)
    }
}

/// Evaluates `$body` with `$handle` bound to whichever variant `$end` is.
macro_rules! each {
    ($end:expr, $($variant:ident)|*, $handle:ident => $body:expr) => {
        match $end {
            $(Self::$variant($handle) => $body,)*
        }
    };
}

pub enum Sender {
    Plain(Box<ringshard::Sender>),
    Client(Box<Client>),
}

impl Sender {
    /// Lends the handle that sends the messages or the requests.
    pub fn with<T>(&mut self, act: impl FnOnce(&mut ringshard::Sender) -> T) -> T {
        match self {
            Self::Plain(sender) => act(sender),
            Self::Client(client) => {
                let mut outcome = None;
                let lent = client.send_with(|sender| {
                    outcome = Some(act(sender));
                    Ok(())
                });
                lent.ok().and(outcome).unwrap()
            }
        }
    }

    pub fn try_send<T: Message + ?Sized>(&mut self, message: &T) -> Result<()> {
        each!(self, Plain | Client, sender => sender.try_send(message).map(drop))
    }

    pub fn send_timeout<T: Message + ?Sized>(&mut self, message: &T, timeout: Duration) -> Result<()> {
        each!(self, Plain | Client, sender => sender.send_timeout(message, timeout).map(drop))
    }

    pub fn check(&mut self) -> Result<()> {
        self.with(ringshard::Sender::check)
    }

    pub fn peers(&self) -> Vec<PeerInfo> {
        each!(self, Plain | Client, sender => sender.peers())
    }

    pub fn canceller(&self) -> Canceller {
        each!(self, Plain | Client, sender => sender.canceller())
    }
}

pub enum Receiver {
    Plain(Box<ringshard::Receiver>),
    Work(Box<WorkReceiver>),
    Server(Box<Server>),
}

/// A message in the ring. Dropping it releases or acknowledges it.
pub enum Received<'a, T: ?Sized> {
    Plain(ringshard::Received<'a, T>),
    Task(Acked<T>),
}

impl<T: ?Sized + Sync + 'static> Received<'_, T> {
    pub fn keep(self) -> Box<dyn Deref<Target = T> + Send> {
        match self {
            Self::Plain(message) => Box::new(message.keep()),
            Self::Task(task) => Box::new(task),
        }
    }
}

impl<T: ?Sized> Deref for Received<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        each!(self, Plain | Task, message => message)
    }
}

pub struct Acked<T: ?Sized>(Option<Task<T>>);

impl<T: ?Sized> Deref for Acked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T: ?Sized> Drop for Acked<T> {
    fn drop(&mut self) {
        self.0.take().unwrap().ack();
    }
}

macro_rules! receive {
    ($receiver:expr, $method:ident($($timeout:ident)?)) => {
        Ok(match $receiver {
            Self::Plain(receiver) => Received::Plain(receiver.$method($($timeout)?)?),
            Self::Work(receiver) => Received::Task(Acked(Some(receiver.$method($($timeout)?)?))),
            Self::Server(server) => Received::Plain(server.$method($($timeout)?)?.0),
        })
    };
}

impl Receiver {
    pub fn try_recv<T: Message + ?Sized>(&mut self) -> Result<Received<'_, T>> {
        receive!(self, try_recv())
    }

    pub fn recv_timeout<T: Message + ?Sized>(&mut self, timeout: Duration) -> Result<Received<'_, T>> {
        receive!(self, recv_timeout(timeout))
    }

    /// Discards a batch of up to `max`, and returns its size. A server has no batches, and takes one.
    pub fn skip_batch(&mut self, max: usize) -> Result<usize> {
        match self {
            Self::Plain(receiver) => receiver.recv_batch(max, |_: &[u64]| {}),
            Self::Work(receiver) => receiver.recv_batch(max, Task::<[u64]>::ack),
            Self::Server(server) => server.recv::<[u64]>().map(|_| 1),
        }
    }

    pub fn missed(&self) -> u64 {
        if let Self::Plain(receiver) = self { receiver.missed() } else { 0 }
    }

    pub fn peers(&self) -> Vec<PeerInfo> {
        each!(self, Plain | Work | Server, receiver => receiver.peers())
    }

    pub fn canceller(&self) -> Canceller {
        each!(self, Plain | Work | Server, receiver => receiver.canceller())
    }
}
