//! Arrays that outlive their claim.
//!
//! A claimed array lies in a second mapping of the ring. Before the ring reuses its record, its pages in that
//! mapping are replaced by a private copy, if it is still alive. So it never changes, and cannot change a message.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Weak};

use pyo3::prelude::*;

use crate::memory::{self, Array, Dtype};

/// A record takes less than this beyond its payload.
const RECORD_BYTES: usize = 128;

/// A second mapping of a ring.
struct Alias {
    start: usize,
    len: usize,
}

fn mapped(address: *mut libc::c_void) -> io::Result<*mut libc::c_void> {
    if address == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(address) }
}

fn page_bytes() -> usize {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().expect("Linux has pages") as usize
}

impl Alias {
    /// It starts on the page on which `ring` does.
    fn of(ring: *const [u8]) -> io::Result<Self> {
        let before = ring.addr() % page_bytes();
        let (start, len) =
            (ring.cast::<libc::c_void>().wrapping_byte_sub(before).cast_mut(), before + ring.len());
        // SAFETY: with an old size of zero this maps shared pages again at a free address, and changes no mapping.
        let start = mapped(unsafe { libc::mremap(start, 0, len, libc::MREMAP_MAYMOVE) })?;
        Ok(Self { start: start.expose_provenance(), len })
    }

    /// Replaces these pages with a copy. It aborts if there is no memory for one.
    fn make_private(&self, bytes: &Range<usize>) {
        let first = bytes.start - bytes.start % page_bytes();
        let (len, target) =
            (bytes.end.max(first + 1) - first, ptr::with_exposed_provenance_mut::<u8>(self.start + first));
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let len = len.next_multiple_of(page_bytes());
        // SAFETY: the range is within this mapping, which only arrays use, and they read the same afterwards.
        let moved = unsafe {
            mapped(libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0)).and_then(|copy| {
                ptr::copy_nonoverlapping(target, copy.cast(), len);
                mapped(libc::mremap(copy, len, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, target))
            })
        };
        if moved.is_err() {
            std::alloc::handle_alloc_error(std::alloc::Layout::array::<u8>(len).expect("it was mapped"));
        }
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: this value owns the range, and every array in it holds the value.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.start), self.len) };
    }
}

/// What a claimed array holds: its mapping, and its place there.
struct Tenant(Arc<Alias>, Range<usize>);

/// The arrays that one sender has handed out.
#[derive(Default)]
pub struct Claimed {
    alias: Option<Arc<Alias>>,
    /// Oldest first, each with the value of `spent` before its record.
    tenants: std::collections::VecDeque<(Weak<Tenant>, usize)>,
    /// At least as many bytes as the ring's tail has moved.
    spent: usize,
}

impl Claimed {
    /// To be called before each message of `bytes` is written to a ring of `capacity`.
    #[inline]
    pub fn make_way(&mut self, bytes: usize, capacity: usize) {
        if self.tenants.is_empty() {
            return;
        }
        while self.tenants.pop_front_if(|(tenant, _)| tenant.strong_count() == 0).is_some() {}
        // The padding at a lap's end is shorter than the message that did not fit there.
        self.spent += 2 * (bytes.min(capacity) + RECORD_BYTES);
        if self.tenants.front().is_some_and(|(_, since)| self.spent - since >= capacity) {
            self.evict();
        }
    }

    /// Cuts every array that is still alive loose from the ring.
    pub fn evict(&mut self) {
        for tenant in self.tenants.drain(..).filter_map(|(tenant, _)| tenant.upgrade()) {
            tenant.0.make_private(&tenant.1);
            self.alias = None;
        }
    }

    /// A writable array of bytes over `claim`, which lies in `ring`.
    pub fn array<'py>(
        &mut self,
        dtype: &Dtype<'py>,
        ring: *const [u8],
        claim: *const [u8],
    ) -> PyResult<Array<'py>> {
        let alias = match &mut self.alias {
            Some(alias) => alias,
            none => none.insert(Arc::new(Alias::of(ring)?)),
        };
        let offset = claim.addr() - (ring.addr() + ring.len() - alias.len);
        assert!(offset + claim.len() <= alias.len);
        let bytes =
            ptr::slice_from_raw_parts(ptr::with_exposed_provenance(alias.start + offset), claim.len());
        let tenant = Arc::new(Tenant(alias.clone(), offset..offset + claim.len()));
        self.tenants.push_back((Arc::downgrade(&tenant), self.spent));
        self.spent += claim.len() + 2 * RECORD_BYTES;
        // SAFETY: the tenant keeps the alias mapped, and Rust has no reference to the claim until it is committed.
        unsafe { memory::view(dtype, &[claim.len()], bytes, true, tenant) }
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.evict();
    }
}
