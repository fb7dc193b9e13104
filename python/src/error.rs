//! The engine's errors as the exceptions of `ringshard._errors`.

use std::io::ErrorKind;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::call::PyCallArgs;
use pyo3::exceptions::{PyOSError, PySystemExit};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use ringshard::{Error, PeerInfo};

pub static IS_EXITING: AtomicBool = AtomicBool::new(false);

fn make<'py>(py: Python<'py>, class: &str, arguments: impl PyCallArgs<'py>) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let module = MODULE.get_or_try_init(py, || py.import("ringshard._errors").map(Bound::unbind))?;
    module.bind(py).call_method1(class, arguments)
}

pub fn peer<'py>(py: Python<'py>, peer: &PeerInfo) -> PyResult<Bound<'py, PyAny>> {
    make(py, "Peer", (&peer.role, peer.pid, &peer.name, peer.state.to_string(), peer.rank))
}

pub fn peers<'py>(py: Python<'py>, all: &[PeerInfo]) -> PyResult<Vec<Bound<'py, PyAny>>> {
    all.iter().map(|one| peer(py, one)).collect()
}

/// The error of a call on a handle that this process has closed.
pub fn closed() -> PyErr {
    // This ends a daemon thread without a traceback.
    if IS_EXITING.load(Relaxed) && !ringshard::binding::is_main_thread() {
        return PySystemExit::new_err(());
    }
    exception(Error::Invalid("this handle is closed".into()))
}

/// An exception of one of our classes.
pub fn raise(py: Python<'_>, class: &str, message: &str, culprit: Option<&PeerInfo>) -> PyErr {
    let made = make(py, class, (message,)).and_then(|made| {
        culprit.map_or(Ok(()), |culprit| made.setattr("peer", peer(py, culprit)?)).map(|()| made)
    });
    made.map_or_else(|failure| failure, PyErr::from_value)
}

fn exception(error: Error) -> PyErr {
    Python::attach(|py| {
        // The trainer's errors name the command's flags.
        let flags = [
            ("lower --min-count", "lower min_count"),
            ("and --dim is", "and dim is"),
            ("add --resume", "pass resume=True"),
            ("of --init", "of init"),
        ];
        let message =
            flags.iter().fold(error.to_string(), |message, (flag, name)| message.replace(flag, name));
        let class = match &error {
            // A signal handler has raised, or another thread has closed the handle.
            Error::Cancelled => return PyErr::take(py).unwrap_or_else(closed),
            Error::Io { cause, .. } => {
                // Python picks the subclass by the number.
                let by_kind = || match cause.kind() {
                    ErrorKind::NotFound => libc::ENOENT,
                    ErrorKind::PermissionDenied => libc::EACCES,
                    ErrorKind::StorageFull => libc::ENOSPC,
                    ErrorKind::OutOfMemory => libc::ENOMEM,
                    ErrorKind::FileTooLarge => libc::EFBIG,
                    _ => libc::EIO,
                };
                return PyOSError::new_err((cause.raw_os_error().unwrap_or_else(by_kind), message));
            }
            Error::NoSpace { .. } => return PyOSError::new_err((libc::ENOSPC, message)),
            Error::Full { .. } => "Full",
            Error::Empty => "Empty",
            Error::Closed => "Closed",
            Error::TimedOut { .. } => "TimedOut",
            Error::PeerDied(_) => "PeerDied",
            Error::PeerLeft { .. } => "PeerLeft",
            Error::Unsupported { .. } => "Unsupported",
            Error::TooLarge { .. } | Error::Invalid(_) => "Invalid",
            Error::WrongType { .. } => "WrongType",
            Error::Mismatch { .. } => "Mismatch",
            Error::Busy { .. } => "Busy",
            Error::Foreign { .. } | Error::Corrupt { .. } => "Corrupt",
            _ => "Error",
        };
        raise(py, class, &message, error.peer())
    })
}

pub trait Raise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for ringshard::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}

pub fn invalid<T>(message: impl Into<String>) -> PyResult<T> {
    Err(Error::Invalid(message.into())).or_raise()
}

/// The value that `text` names. `what` is the argument's name.
pub fn choose<T: Copy>(what: &str, text: &str, choices: &[(&str, T)]) -> PyResult<T> {
    let names = || choices.iter().map(|choice| format!("{:?}", choice.0)).collect::<Vec<_>>().join(", ");
    let found = choices.iter().find(|choice| choice.0 == text);
    found
        .map_or_else(|| invalid(format!("{what} is one of {}, not {text:?}", names())), |choice| Ok(choice.1))
}
