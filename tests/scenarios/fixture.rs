//! A channel of any kind, and numbered messages that show tearing.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use ringshard::{Broadcast, Error, Queue, Result, Service, WorkQueue};
use tempfile::TempDir;

pub use crate::common::ends::{Kind, Receiver, Sender};
use crate::common::{self, DEADLINE, Process};

/// Makes a test of each scenario for each kind. Those after `lossless:` need a ring that can be full.
macro_rules! scenarios {
    (@kind $module:ident $kind:ident $($scenario:ident)*) => {
        mod $module {
            $(#[test]
            fn $scenario() {
                super::$scenario(crate::fixture::Kind::$kind);
            })*
        }
    };
    ($($scenario:ident),* $(; lossless: $($lossless:ident),*)? $(,)?) => {
        scenarios!(@kind queue Queue $($scenario)* $($($lossless)*)?);
        scenarios!(@kind broadcast Broadcast $($scenario)* $($($lossless)*)?);
        scenarios!(@kind lossy Lossy $($scenario)*);
        scenarios!(@kind work_queue WorkQueue $($scenario)* $($($lossless)*)?);
        scenarios!(@kind service Service $($scenario)* $($($lossless)*)?);
    };
}

/// A builder of type `$kind` with the channel's options.
macro_rules! builder {
    ($kind:ident, $channel:expr) => {{
        let builder = $kind::named(NAME).dir(&$channel.folder).group_access($channel.group_access);
        $channel.capacity.into_iter().fold(builder, $kind::capacity)
    }};
}

const NAME: &str = "ticks";
pub const CAPACITY: usize = 4096;

#[derive(Clone)]
pub struct Channel {
    pub kind: Kind,
    pub folder: PathBuf,
    pub capacity: Option<usize>,
    pub group_access: bool,
    _owned: Option<Arc<TempDir>>,
}

impl Channel {
    /// A channel with the smallest ring, in a folder of its own.
    pub fn new(kind: Kind) -> Self {
        let owned = Arc::new(common::folder());
        let folder = owned.path().to_owned();
        Self { kind, folder, capacity: Some(CAPACITY), group_access: false, _owned: Some(owned) }
    }

    /// In a child, the channel that [`spawn`](Self::spawn) passed.
    pub fn of(args: &[String]) -> Self {
        let kind = Kind::parse(&args[0]);
        let (capacity, group_access) = (args[2].parse().ok(), args[3] == "true");
        Self { kind, folder: (&args[1]).into(), capacity, group_access, _owned: None }
    }

    pub fn spawn(&self, role: impl Fn(&[String])) -> Process {
        self.spawn_under(&[], role)
    }

    pub fn spawn_under(&self, wrapper: &[&str], role: impl Fn(&[String])) -> Process {
        let (kind, group_access) = (format!("{:?}", self.kind), self.group_access.to_string());
        let capacity = self.capacity.map_or("default".to_owned(), |bytes| bytes.to_string());
        Process::spawn_under(wrapper, role, &[&kind, self.folder.to_str().unwrap(), &capacity, &group_access])
    }

    pub fn with_capacity(&self, capacity: impl Into<Option<usize>>) -> Self {
        Self { capacity: capacity.into(), ..self.clone() }
    }

    pub fn with_kind(&self, kind: Kind) -> Self {
        let mut other = self.clone();
        other.kind = kind;
        other
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(NAME)
    }

    pub fn broadcast(&self) -> Broadcast {
        builder!(Broadcast, self).lossy(self.kind == Kind::Lossy)
    }

    pub fn work_queue(&self) -> WorkQueue {
        builder!(WorkQueue, self)
    }

    pub fn service(&self) -> Service {
        builder!(Service, self)
    }

    pub fn sender(&self) -> Result<Sender> {
        common::attach(|| {
            Ok(match self.kind {
                Kind::Queue => Sender::Plain(builder!(Queue, self).sender()?.into()),
                Kind::Broadcast | Kind::Lossy => Sender::Plain(self.broadcast().sender()?.into()),
                Kind::WorkQueue => Sender::Plain(self.work_queue().sender()?.into()),
                Kind::Service => Sender::Client(self.service().client()?.into()),
            })
        })
    }

    pub fn receiver(&self) -> Result<Receiver> {
        common::attach(|| {
            Ok(match self.kind {
                Kind::Queue => Receiver::Plain(builder!(Queue, self).receiver()?.into()),
                Kind::Broadcast | Kind::Lossy => Receiver::Plain(self.broadcast().receiver()?.into()),
                Kind::WorkQueue => Receiver::Work(self.work_queue().receiver()?.into()),
                Kind::Service => Receiver::Server(self.service().server()?.into()),
            })
        })
    }
}

/// Its record takes 48 bytes, which no capacity is a multiple of.
pub type Numbered = [u64; 5];

/// How many messages fit before the first wrap. A work queue pads each record to 64 bytes.
pub fn lap(kind: Kind) -> u64 {
    CAPACITY as u64 / if kind == Kind::WorkQueue { 65 } else { 48 }
}

pub fn numbered(number: u64) -> Numbered {
    [number, !number, number.wrapping_mul(0x9e37_79b9_7f4a_7c15), !number, number]
}

pub fn send(sender: &mut Sender, numbers: Range<u64>) -> Result<()> {
    numbers.into_iter().try_for_each(|number| sender.send_timeout(&numbered(number)[..], DEADLINE))
}

/// The number of the next message, which must be whole.
pub fn recv(receiver: &mut Receiver) -> Result<u64> {
    let message = receiver.recv_timeout::<[u64]>(DEADLINE)?;
    Ok(number_of(&message))
}

#[track_caller]
pub fn number_of(message: &[u64]) -> u64 {
    assert_eq!(*message, numbered(message[0]), "a torn message");
    message[0]
}

/// Receives the message numbered `next`, or a later one if those between are counted as missed.
/// Returns the number that is due after it.
#[track_caller]
pub fn follow(receiver: &mut Receiver, next: u64) -> Result<u64> {
    let (missed, number) = (receiver.missed(), recv(receiver)?);
    assert_eq!(number, next + receiver.missed() - missed);
    Ok(number + 1)
}

#[track_caller]
pub fn expect(receiver: &mut Receiver, numbers: Range<u64>) {
    let mut next = numbers.start;
    while next < numbers.end {
        next = follow(receiver, next).unwrap();
    }
    assert_eq!(next, numbers.end);
}

/// Asserts that the senders have gone and left nothing. A server waits for new clients.
#[track_caller]
pub fn assert_drained(receiver: &mut Receiver) {
    match receiver {
        Receiver::Server(server) => assert!(matches!(server.try_recv::<[u64]>(), Err(Error::Empty))),
        _ => assert!(matches!(recv(receiver), Err(Error::Closed))),
    }
}

#[track_caller]
pub fn assert_died<T: std::fmt::Debug>(result: Result<T>, role: &str, pid: u32) {
    assert!(
        matches!(&result, Err(Error::PeerDied(peer)) if peer.pid == pid && peer.role == role),
        "{result:?}"
    );
}

/// Asserts that a result is this kind of error, and that its text has each of the phrases.
macro_rules! assert_fails {
    ($result:expr, $kind:pat $(, $phrase:expr)* $(,)?) => {{
        let error = $result.map(drop).expect_err("it should fail");
        assert!(matches!(error, $kind), "{error:?}");
        $(assert!(error.to_string().contains($phrase), "{:?} is not in: {error}", $phrase);)*
    }};
}
