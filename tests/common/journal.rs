//! Words that a child writes and its parent reads. They survive a kill, and cost no system call, so
//! a kill still lands in the code under test.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Deref;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// Only the pages that are touched take memory.
const BYTES: usize = 1 << 28;

pub struct Journal(NonNull<libc::c_void>);

impl Journal {
    pub fn open(path: &Path) -> Self {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap();
        file.set_len(BYTES as u64).unwrap();
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        Self(unsafe { mmap(None, BYTES.try_into().unwrap(), access, MapFlags::MAP_SHARED, file, 0) }.unwrap())
    }
}

impl Deref for Journal {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: it is mapped and aligned until the drop, and every process reaches it through atomics.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), BYTES / 8) }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        unsafe { munmap(self.0, BYTES) }.unwrap();
    }
}
