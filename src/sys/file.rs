//! Files that appear whole or not at all, and the space under them.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, FallocateFlags, fallocate};
use parking_lot::Mutex;

use super::PerProcess;

pub(super) fn read_write(flags: i32) -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).custom_flags(flags);
    options
}

/// A path that opens `file` again, in this process or in one that inherits the descriptor.
pub(crate) fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Opens an existing file for reading and writing. A symbolic link is an error, and a FIFO does
/// not block.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    read_write(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

/// Closes `file` if this process shares a descriptor of the same file already, so that any number of users take one.
pub(crate) fn share(file: File) -> io::Result<Arc<File>> {
    type ByInode = HashMap<(u64, u64), Weak<File>>;
    static SHARED: PerProcess<Mutex<ByInode>> = PerProcess::new();
    let metadata = file.metadata()?;
    let mut shared = SHARED.get()?.lock();
    if shared.len() == shared.capacity() {
        shared.retain(|_, file| file.strong_count() > 0);
    }
    let known = shared.entry((metadata.dev(), metadata.ino())).or_default();
    let file = known.upgrade().unwrap_or_else(|| Arc::new(file));
    *known = Arc::downgrade(&file);
    Ok(file)
}

/// Another open file description of the same file.
pub(crate) fn reopen(file: &File) -> io::Result<File> {
    read_write(0).open(proc_path(file))
}

/// Makes a file this long.
pub(crate) fn set_len(file: &File, bytes: u64) -> io::Result<()> {
    super::limits::check_file_size(bytes).and_then(|()| file.set_len(bytes))
}

/// An empty file that lives in memory, in no folder.
pub(crate) fn in_memory(name: &str) -> io::Result<File> {
    Ok(nix::sys::memfd::memfd_create(name, nix::sys::memfd::MFdFlags::MFD_CLOEXEC)?.into())
}

pub(crate) fn make_fifo(path: &Path) -> io::Result<()> {
    Ok(nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRUSR | nix::sys::stat::Mode::S_IWUSR)?)
}

/// Names a file that was made with `O_TMPFILE`, or one that has a name already. Fails if `path` is taken.
pub(crate) fn link(file: &File, path: &Path) -> io::Result<()> {
    Ok(nix::unistd::linkat(AT_FDCWD, &proc_path(file), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)?)
}

/// Backs a range with real pages, so that touching it cannot raise SIGBUS.
pub(crate) fn allocate(file: &File, offset: usize, bytes: usize) -> io::Result<()> {
    // tmpfs undoes an interrupted call, so under a fast timer signal only short ones ever finish.
    const STEP: usize = 1 << 20;
    let end = (offset + bytes) as u64;
    // The limit is only on making a file longer.
    super::limits::check_file_size(end)
        .or_else(|error| if file.metadata()?.len() < end { Err(error) } else { Ok(()) })?;
    for start in (offset..offset + bytes).step_by(STEP) {
        let len = STEP.min(offset + bytes - start);
        loop {
            match fallocate(file, FallocateFlags::empty(), start as i64, len as i64) {
                Err(Errno::EINTR) => {}
                done => break done?,
            }
        }
    }
    Ok(())
}

/// Frees a range's pages, where the filesystem can.
#[cfg(feature = "shard")]
pub(crate) fn punch_hole(file: &File, offset: u64, bytes: u64) {
    let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    let _ = fallocate(file, flags, offset as i64, bytes as i64);
}

/// Opens an existing file for reading alone. A FIFO does not block.
#[cfg(feature = "inspect")]
pub(crate) fn open_to_read(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Whether this user may read and write a file or a folder.
#[cfg(feature = "inspect")]
pub(crate) fn can_use(path: &Path) -> bool {
    nix::unistd::access(path, nix::unistd::AccessFlags::R_OK | nix::unistd::AccessFlags::W_OK).is_ok()
}

#[cfg(feature = "inspect")]
pub(crate) fn can_read(path: &Path) -> bool {
    nix::unistd::access(path, nix::unistd::AccessFlags::R_OK).is_ok()
}

/// Fails unless this user may write to an existing file.
#[cfg(feature = "files")]
pub(crate) fn check_writable(path: &Path) -> io::Result<()> {
    Ok(nix::unistd::access(path, nix::unistd::AccessFlags::W_OK)?)
}

/// The system's error for a folder where a file is needed.
#[cfg(feature = "files")]
pub(crate) fn is_a_folder_error() -> io::Error {
    Errno::EISDIR.into()
}

/// A filesystem.
pub(crate) struct Space {
    /// Whether its pages count as memory that cannot be given back.
    pub is_memory: bool,
    /// Its size, and what an ordinary user can still allocate, if it has a limit.
    pub total_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
}

/// The filesystem of an open file or folder.
pub(crate) fn space(file: &File) -> io::Result<Space> {
    use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, fstatfs};
    let stats = fstatfs(file)?;
    let bytes = |blocks: u64| (stats.blocks() > 0).then(|| blocks.saturating_mul(stats.block_size() as u64));
    Ok(Space {
        is_memory: [TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&stats.filesystem_type()),
        total_bytes: bytes(stats.blocks()),
        free_bytes: bytes(stats.blocks_available()),
    })
}

/// Whether no byte of this range has been written or mapped in.
pub(crate) fn is_untouched(file: &File, offset: usize, bytes: usize) -> bool {
    // Whole pages only: a neighbour may share the first and the last.
    const PAGE_BYTES: usize = 64 << 10;
    match nix::unistd::lseek(file, offset.next_multiple_of(PAGE_BYTES) as i64, nix::unistd::Whence::SeekData)
    {
        Ok(data) => data as usize + PAGE_BYTES >= offset + bytes,
        Err(errno) => errno == nix::errno::Errno::ENXIO,
    }
}
