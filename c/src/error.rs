//! Status codes, and each thread's last error.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ringshard::Error;

/// What a call returns. Later versions may add failures.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
#[allow(clippy::upper_case_acronyms)]
pub enum rs_status {
    RS_OK = 0,
    /// What has no code of its own. The message says what.
    RS_OTHER = 0x7fff_ffff,
    /// With RS_NO_WAIT: there is no message. In a recording: there is no more.
    RS_EMPTY = 1,
    /// With RS_NO_WAIT: there is no room.
    RS_FULL = 2,
    RS_TIMED_OUT = 3,
    /// The other end has closed, and has left nothing.
    RS_CLOSED = 4,
    /// Given once for each death, after that peer's messages. The handle still works.
    RS_PEER_DIED = 5,
    RS_PEER_LEFT = 6,
    RS_CANCELLED = 7,
    RS_TOO_LARGE = 8,
    /// The next message has another type or size. It is still there.
    RS_WRONG_TYPE = 9,
    /// Another process has other options, or another layout for a type.
    RS_MISMATCH = 10,
    RS_UNSUPPORTED = 11,
    RS_BUSY = 12,
    RS_NO_SPACE = 13,
    RS_CORRUPT = 14,
    RS_REMOVED = 15,
    /// The handle was opened before a fork, by the parent.
    RS_FORKED = 16,
    /// An argument is wrong.
    RS_INVALID = 17,
    RS_IO = 18,
    /// Messages are missing at this place in a recording.
    RS_GAP = 19,
}

/// Why a call failed. Later versions may add fields.
#[repr(C)]
pub struct rs_error {
    /// What happened and what to do, in UTF-8.
    pub message: *const c_char,
    pub status: rs_status,
    /// That of the peer who died, left or was waited for; or 0.
    pub peer_pid: u32,
    /// Its rank in a group, or -1.
    pub peer_rank: i32,
    /// For RS_IO, the errno; or 0.
    pub os_error: i32,
    /// After rs_call: whether a server may have acted on the request.
    pub may_be_served: bool,
}

pub(crate) enum Failure {
    Of(Error),
    /// A call that a server may have taken.
    Served(Error),
    Told(rs_status, String),
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Of(error)
    }
}

#[cold]
pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Error::Invalid(message.into()).into()
}

impl Failure {
    fn status(&self) -> rs_status {
        use rs_status::*;
        let error = match self {
            Self::Told(status, _) => return *status,
            Self::Of(error) | Self::Served(error) => error,
        };
        match error {
            Error::Empty => RS_EMPTY,
            Error::Full { .. } => RS_FULL,
            Error::TimedOut { .. } => RS_TIMED_OUT,
            Error::Closed => RS_CLOSED,
            Error::PeerDied(_) => RS_PEER_DIED,
            Error::PeerLeft { .. } => RS_PEER_LEFT,
            Error::Cancelled => RS_CANCELLED,
            Error::TooLarge { .. } => RS_TOO_LARGE,
            Error::WrongType { .. } => RS_WRONG_TYPE,
            Error::Mismatch { .. } => RS_MISMATCH,
            Error::Unsupported { .. } => RS_UNSUPPORTED,
            Error::Busy { .. } => RS_BUSY,
            Error::NoSpace { .. } => RS_NO_SPACE,
            Error::Corrupt { .. } => RS_CORRUPT,
            Error::Removed { .. } => RS_REMOVED,
            Error::Forked => RS_FORKED,
            Error::Invalid(_) => RS_INVALID,
            Error::Io { .. } => RS_IO,
            _ => RS_OTHER,
        }
    }

    fn describe(&self) -> (rs_error, CString) {
        let (text, error) = match self {
            Self::Told(_, text) => (text.clone(), None),
            Self::Of(error) | Self::Served(error) => (error.to_string(), Some(error)),
        };
        let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
        let peer = error.and_then(Error::peer);
        let described = rs_error {
            message: text.as_ptr(),
            status: self.status(),
            peer_pid: peer.map_or(0, |peer| peer.pid),
            peer_rank: peer.and_then(|peer| peer.rank).map_or(-1, |rank| rank as i32),
            os_error: match error {
                Some(Error::Io { cause, .. }) => cause.raw_os_error().unwrap_or(0),
                _ => 0,
            },
            may_be_served: matches!(self, Self::Served(_)),
        };
        (described, text)
    }
}

/// The text is made only when it is asked for, so that polling an empty ring allocates nothing.
#[derive(Default)]
struct Last {
    failure: Option<Failure>,
    described: Option<(rs_error, CString)>,
}

thread_local! {
    static LAST: RefCell<Last> = RefCell::default();
    /// For `atexit` handlers and destructors, which run after `LAST` has gone. This has no destructor, and so stays.
    static AT_EXIT: RefCell<Option<ManuallyDrop<(rs_error, CString)>>> = const { RefCell::new(None) };
}

#[inline(never)]
fn remember(failure: Failure) -> rs_status {
    let status = failure.status();
    if LAST.try_with(|_| ()).is_err() {
        AT_EXIT.set(Some(ManuallyDrop::new(failure.describe())));
    }
    let _ = LAST.try_with(|last| *last.borrow_mut() = Last { failure: Some(failure), described: None });
    status
}

/// Runs a function's body, and lets no panic out.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result) -> rs_status {
    let told = || body().map_or_else(remember, |()| rs_status::RS_OK);
    catch_unwind(AssertUnwindSafe(told)).unwrap_or_else(|_| panicked())
}

#[cold]
fn panicked() -> rs_status {
    remember(Failure::Told(
        rs_status::RS_OTHER,
        "a bug in ringshard has ended this call\n  close the handle".into(),
    ))
}

/// This thread's last failure. It is never null, and is the library's: valid until this thread next fails, or ends.
#[unsafe(no_mangle)]
pub extern "C" fn rs_last_error() -> *const rs_error {
    const NONE: &rs_error = &rs_error {
        message: c"no error".as_ptr(),
        status: rs_status::RS_OK,
        peer_pid: 0,
        peer_rank: -1,
        os_error: 0,
        may_be_served: false,
    };
    let found = LAST.try_with(|last| {
        let Last { failure, described } = &mut *last.borrow_mut();
        failure.as_ref().map(|failure| &raw const described.get_or_insert_with(|| failure.describe()).0)
    });
    let at_exit = || AT_EXIT.with_borrow(|last| last.as_ref().map(|last| std::ptr::from_ref(&last.0)));
    found.unwrap_or_else(|_| at_exit()).unwrap_or(NONE)
}
