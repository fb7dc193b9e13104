//! Open-file-description locks on single bytes. The kernel drops one when its holder dies, keeps it
//! while the holder is stopped, and shows it across PID namespaces.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::Origin;
use super::fork::ForkDelay;
use super::mapping::Mapping;

#[derive(Clone, Copy)]
#[repr(i16)]
pub(crate) enum Mode {
    Shared = libc::F_RDLCK as i16,
    Exclusive = libc::F_WRLCK as i16,
}

fn request(kind: i16, byte: u64) -> libc::flock {
    libc::flock { l_type: kind, l_whence: libc::SEEK_SET as i16, l_start: byte as i64, l_len: 1, l_pid: 0 }
}

fn explain(errno: Errno) -> io::Error {
    let why = "this kernel lacks open-file-description locks (F_OFD_SETLK), which show who is alive\n  \
               use Linux 3.17 or later, or a gVisor from after March 2023";
    if errno == Errno::EINVAL { io::Error::new(io::ErrorKind::Unsupported, why) } else { errno.into() }
}

/// Says that this process is making something in a folder, by a shared lock on one of the folder's bytes. It is only advice.
pub(crate) struct Intent(File);

impl Intent {
    /// Nothing, if another has said so too.
    pub fn declare(folder: &std::path::Path, byte: u64) -> io::Result<Option<Self>> {
        let intent = Self(File::open(folder)?);
        if is_held(&intent.0, byte)? {
            return Ok(None);
        }
        fcntl(&intent.0, FcntlArg::F_OFD_SETLK(&request(Mode::Shared as i16, byte)))?;
        Ok((!is_held(&intent.0, byte)?).then_some(intent))
    }
}

impl Drop for Intent {
    fn drop(&mut self) {
        unlock_all(&self.0);
    }
}

/// Closing is not enough: a child that another thread has spawned, and that has yet to exec, may share the description.
fn unlock_all(file: &File) {
    let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&libc::flock { l_len: 0, ..request(libc::F_UNLCK as i16, 0) }));
}

/// Whether anyone holds a lock on `byte`. `file` must hold none itself: its own are not shown.
pub(crate) fn is_held(file: &File, byte: u64) -> io::Result<bool> {
    length_at(file, byte).map(|length| length.is_some())
}

/// The length of the lock that covers `byte`, if anyone but `file` holds one.
pub(crate) fn length_at(file: &File, byte: u64) -> io::Result<Option<u64>> {
    let mut answer = request(Mode::Exclusive as i16, byte);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut answer)).map_err(explain)?;
    Ok((answer.l_type != libc::F_UNLCK as i16).then_some(answer.l_len as u64))
}

/// A fresh description of a file, on which to take locks. They are released on drop.
pub(crate) struct Locker {
    file: Option<File>,
    /// A child that inherited the descriptor would keep the locks. This is dropped after it.
    _delay: ForkDelay,
}

impl Locker {
    pub fn new(file: &File) -> io::Result<Self> {
        let _delay = ForkDelay::new();
        Ok(Self { file: Some(super::file::reopen(file)?), _delay })
    }

    /// On a description that nothing else refers to.
    pub fn on(file: File) -> Self {
        Self { file: Some(file), _delay: ForkDelay::new() }
    }

    fn file(&self) -> &File {
        self.file.as_ref().expect("taken only by what consumes self")
    }

    /// Takes the lock on `byte`, or changes its mode, unless someone else is in the way.
    pub fn try_lock(&self, byte: u64, mode: Mode) -> io::Result<bool> {
        self.try_lock_range(byte, 1, mode)
    }

    pub fn try_lock_range(&self, byte: u64, length: u64, mode: Mode) -> io::Result<bool> {
        match fcntl(
            self.file(),
            FcntlArg::F_OFD_SETLK(&libc::flock { l_len: length as i64, ..request(mode as i16, byte) }),
        ) {
            Ok(_) => Ok(true),
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
            Err(errno) => Err(explain(errno)),
        }
    }

    /// Keeps the locks until the last copy of the descriptor is closed, in any process.
    #[cfg(feature = "binding")]
    pub fn into_file(mut self) -> File {
        self.file.take().expect("taken only by what consumes self")
    }

    /// Keeps the locks for as long as the result lives in this process. A descriptor would be
    /// inherited, and a child would keep its dead parent "alive"; so a mapping that `fork` skips
    /// holds the description, and the descriptor is closed.
    pub fn hold(mut self) -> io::Result<LockGuard> {
        let origin = Origin::here()?;
        let anchor = ManuallyDrop::new(Mapping::anchor(self.file())?);
        self.file = None;
        Ok(LockGuard { anchor, origin })
    }
}

impl Drop for Locker {
    fn drop(&mut self) {
        self.file.iter().for_each(unlock_all);
    }
}

/// Locks that last until this is dropped, or the process ends.
pub(crate) struct LockGuard {
    anchor: ManuallyDrop<Mapping>,
    origin: Origin,
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        // A child never had the page, and may have mapped something else at its address.
        if self.origin.is_here() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.anchor) };
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use nix::sys::signal::{Signal, kill};
    use nix::unistd::{ForkResult, fork};

    use super::*;

    #[test]
    fn a_child_that_is_forked_while_a_lock_is_taken_does_not_keep_it() {
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        let locker = Locker::new(&file).unwrap();
        assert!(locker.try_lock(1, Mode::Exclusive).unwrap());
        let forker = std::thread::spawn(|| {
            // SAFETY: the child only waits to be killed.
            match unsafe { fork() }.unwrap() {
                ForkResult::Parent { child } => child,
                ForkResult::Child => loop {
                    nix::unistd::pause();
                },
            }
        });
        std::thread::sleep(std::time::Duration::from_millis(20));
        let (held, child) = (locker.hold().unwrap(), forker.join().unwrap());
        let before = is_held(&file, 1).unwrap();
        drop(held);
        let after = is_held(&file, 1).unwrap();
        kill(child, Signal::SIGKILL).and_then(|()| nix::sys::wait::waitpid(child, None)).unwrap();
        assert!(before && !after);
    }
}
