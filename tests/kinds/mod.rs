//! Every kind of channel behind one pair of handles, on the smallest rings.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::ops::Deref;
use std::path::Path;

use ringshard::{
    Broadcast, Client, Kept, Queue, Receiver, Result, Selectable, Sender, Server, Service, Task, WorkQueue,
    WorkReceiver,
};

pub const NAME: &str = "channel";
pub const CAPACITY: usize = 4096;
pub const MAX_BYTES: usize = CAPACITY - 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Queue,
    Broadcast,
    Lossy,
    Work,
    Service,
}

pub const KINDS: [Kind; 5] = [Kind::Queue, Kind::Broadcast, Kind::Lossy, Kind::Work, Kind::Service];

macro_rules! small {
    ($builder:ident, $folder:expr) => {
        $builder::named(NAME).dir($folder).capacity(CAPACITY)
    };
}

pub fn service(folder: &Path) -> Service {
    small!(Service, folder).max_clients(2)
}

impl Kind {
    pub fn max_senders(self) -> usize {
        if matches!(self, Self::Broadcast | Self::Lossy) { 1 } else { 2 }
    }

    pub fn sender(self, folder: &Path) -> Result<Tx> {
        self.aligned_sender(folder, 8)
    }

    pub fn aligned_sender(self, folder: &Path, align: usize) -> Result<Tx> {
        let sender = match self {
            Self::Queue => small!(Queue, folder).max_senders(2).align(align).sender(),
            Self::Broadcast | Self::Lossy => small!(Broadcast, folder).max_receivers(2).align(align).sender(),
            Self::Work => small!(WorkQueue, folder).max_senders(2).max_receivers(2).sender(),
            Self::Service => return Ok(Tx::Client(service(folder).align(align).client()?.into())),
        };
        Ok(Tx::Sender(sender?.into()))
    }

    pub fn receiver(self, folder: &Path) -> Result<Rx> {
        Ok(match self {
            Self::Queue => Rx::Receiver(small!(Queue, folder).max_senders(2).receiver()?),
            Self::Broadcast | Self::Lossy => Rx::Receiver(
                small!(Broadcast, folder).max_receivers(2).lossy(self == Self::Lossy).receiver()?,
            ),
            Self::Work => Rx::Work(small!(WorkQueue, folder).max_senders(2).max_receivers(2).receiver()?),
            Self::Service => Rx::Server(service(folder).server()?),
        })
    }
}

pub enum Tx {
    Sender(Box<Sender>),
    Client(Box<Client>),
}

impl Tx {
    pub fn with<T>(&mut self, call: impl FnOnce(&mut Sender) -> Result<T>) -> Result<T> {
        match self {
            Self::Sender(sender) => call(sender),
            Self::Client(client) => {
                let mut result = None;
                client.send_with(|sender| call(sender).map(|value| result = Some(value)))?;
                Ok(result.unwrap())
            }
        }
    }

    pub fn try_send(&mut self, bytes: &[u8]) -> Result<()> {
        self.with(|sender| sender.try_send(bytes))
    }
}

pub enum Rx {
    Receiver(Receiver),
    Work(WorkReceiver),
    Server(Server),
}

impl Rx {
    /// Reads a message in place, and releases it.
    pub fn try_read<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        Ok(match self {
            Self::Receiver(receiver) => read(&receiver.try_recv::<[u8]>()?),
            Self::Server(server) => read(&server.try_recv::<[u8]>()?.0),
            Self::Work(receiver) => {
                let task = receiver.try_recv::<[u8]>()?;
                let result = read(&task);
                task.ack();
                result
            }
        })
    }

    pub fn try_recv(&mut self) -> Result<Vec<u8>> {
        self.try_read(<[u8]>::to_vec)
    }

    pub fn try_keep(&mut self) -> Result<Held> {
        Ok(match self {
            Self::Receiver(receiver) => Held::Kept(receiver.try_recv::<[u8]>()?.keep()),
            Self::Server(server) => Held::Kept(server.try_recv::<[u8]>()?.0.keep()),
            Self::Work(receiver) => Held::Task(receiver.try_recv()?),
        })
    }

    pub fn missed(&self) -> u64 {
        if let Self::Receiver(receiver) = self { receiver.missed() } else { 0 }
    }

    pub fn selectable(&mut self) -> &mut dyn Selectable {
        match self {
            Self::Receiver(receiver) => receiver,
            Self::Work(receiver) => receiver,
            Self::Server(server) => server,
        }
    }
}

pub enum Held {
    Kept(Kept<[u8]>),
    Task(Task<[u8]>),
}

impl Held {
    pub fn release(self) {
        if let Self::Task(task) = self {
            task.ack();
        }
    }
}

impl Deref for Held {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Kept(kept) => kept,
            Self::Task(task) => task,
        }
    }
}
