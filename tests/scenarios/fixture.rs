//! One interface to every kind of channel, and numbered messages that show tearing.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use ringshard::{Broadcast, Error, Queue, Receiver, Result, Sender};
use tempfile::TempDir;

use crate::common::{self, DEADLINE, Process};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Queue,
    Broadcast,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Queue, Self::Broadcast];

    /// Whether unread messages wait for the next receiver. If not, a sender goes on without one.
    pub fn is_durable(self) -> bool {
        self == Self::Queue
    }

    pub fn has_many_senders(self) -> bool {
        self == Self::Queue
    }
}

/// Makes a test of each scenario for each kind.
macro_rules! scenarios {
    (@kind $module:ident $kind:ident $($scenario:ident)*) => {
        mod $module {
            $(#[test]
            fn $scenario() {
                super::$scenario(crate::fixture::Kind::$kind);
            })*
        }
    };
    ($($scenario:ident),* $(,)?) => {
        scenarios!(@kind queue Queue $($scenario)*);
        scenarios!(@kind broadcast Broadcast $($scenario)*);
    };
}

/// Evaluates `$open` with `$builder` bound to the builder of the channel's kind.
macro_rules! open {
    ($channel:expr, $builder:ident => $open:expr) => {
        match $channel.kind {
            Kind::Queue => open!(@as Queue, $channel, $builder => $open),
            Kind::Broadcast => open!(@as Broadcast, $channel, $builder => $open),
        }
    };
    (@as $kind:ident, $channel:expr, $builder:ident => $open:expr) => {{
        let mut $builder = $kind::named(NAME).dir(&$channel.folder).group_access($channel.group_access);
        if let Some(bytes) = $channel.capacity {
            $builder = $builder.capacity(bytes);
        }
        common::attach(|| $open)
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
        let kind = Kind::ALL.into_iter().find(|kind| format!("{kind:?}") == args[0]).unwrap();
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

    pub fn sender(&self) -> Result<Sender> {
        open!(self, builder => builder.sender())
    }

    pub fn receiver(&self) -> Result<Receiver> {
        open!(self, builder => builder.receiver())
    }
}

/// Its record takes 48 bytes, which no capacity is a multiple of.
pub type Numbered = [u64; 5];
/// How many messages fit before the first wrap.
pub const LAP: u64 = CAPACITY as u64 / 48;

pub fn numbered(number: u64) -> Numbered {
    [number, !number, number.wrapping_mul(0x9e37_79b9_7f4a_7c15), !number, number]
}

pub fn send(sender: &mut Sender, numbers: Range<u64>) -> Result<()> {
    numbers.into_iter().try_for_each(|number| sender.send_timeout(&numbered(number)[..], DEADLINE))
}

/// The number of the next message, which must be whole.
pub fn recv(receiver: &mut Receiver) -> Result<u64> {
    let message = receiver.recv_timeout::<[u64]>(DEADLINE)?;
    assert_eq!(*message, numbered(message[0]), "a torn message");
    Ok(message[0])
}

#[track_caller]
pub fn expect(receiver: &mut Receiver, numbers: Range<u64>) {
    for number in numbers {
        assert_eq!(recv(receiver).unwrap(), number);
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
