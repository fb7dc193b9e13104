//! Robust futexes: words in a shared file that the kernel marks when the thread that owns them ends.
//!
//! Each thread may register one list. When it ends, by `kill -9` or another thread's `exec` too, the kernel walks that list.
//! In each word that holds the thread's id it sets `FUTEX_OWNER_DIED`, and it wakes one waiter.
//!
//! The kernel finds a word at one fixed distance from its link. Links must be private, or a peer could send the walk
//! anywhere, so each word gets a mapping of two pages: a private one for the link, and then the file's.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use nix::errno::Errno;

use super::mapping::{Mapping, page_bytes};

/// The kernel's `ROBUST_LIST_LIMIT`. It stops walking after this many.
pub(crate) const MAX_WORDS: usize = 2048;

/// What a robust futex says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    None,
    /// The word's value, which holds a thread's id in that thread's own PID namespace.
    Alive(u32),
    Died,
}

impl Owner {
    pub fn of(word: u32) -> Self {
        match word {
            0 => Self::None,
            _ if word & libc::FUTEX_OWNER_DIED != 0 => Self::Died,
            _ => Self::Alive(word),
        }
    }
}

/// The kernel's `struct robust_list_head`. The list is a circle through `first`.
#[repr(C)]
struct Head {
    first: AtomicUsize,
    futex_offset: usize,
    pending: usize,
}

/// One word, with its link.
struct Entry {
    key: u64,
    pages: Mapping,
    /// Of the link in the first page, and of the word in the second.
    offset: usize,
}

impl Entry {
    fn link(&self) -> &AtomicUsize {
        // SAFETY: `offset` is a multiple of 8 within a page, and both pages are mapped while `self` lives.
        unsafe { self.pages.start().add(self.offset).cast().as_ref() }
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: as in `link`.
        unsafe { self.pages.start().add(page_bytes() + self.offset).cast().as_ref() }
    }
}

/// A thread's list. Any thread may change it.
pub(crate) struct RobustList {
    /// It is never freed, since the kernel reads it for as long as the thread lives.
    head: &'static Head,
    /// The thread's id, and the bit that makes the kernel wake a waiter.
    value: u32,
    /// In the order of the list.
    entries: Vec<Entry>,
}

impl RobustList {
    /// Gives the calling thread a new list in place of the C library's, so it must use no robust mutex.
    pub fn for_this_thread() -> io::Result<Self> {
        let head: &Head =
            Box::leak(Box::new(Head { first: 0.into(), futex_offset: page_bytes(), pending: 0 }));
        head.first.store(address_of(&head.first), Relaxed);
        // SAFETY: `head` has the kernel's layout, is an empty circle, and lives for ever.
        Errno::result(unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of::<Head>()) })?;
        let value = nix::unistd::gettid().as_raw() as u32 | libc::FUTEX_WAITERS;
        Ok(Self { head, value, entries: Vec::new() })
    }

    /// What its words say while the thread lives.
    pub fn value(&self) -> u32 {
        self.value
    }

    /// Makes the thread the owner of the word at `offset` of `file`, a multiple of 8.
    pub fn own(&mut self, key: u64, file: &File, offset: usize) -> io::Result<()> {
        assert!(offset.is_multiple_of(8) && self.entries.len() < MAX_WORDS);
        let pages = Mapping::private_page_before(file, offset - offset % page_bytes())?;
        let entry = Entry { key, pages, offset: offset % page_bytes() };
        entry.link().store(address_of(&self.head.first), Relaxed);
        // Release, here and below: pairs with the kernel's walk, which a kill may start between any two stores. So the word
        // names the thread only while it is in the list.
        self.link_before(self.entries.len()).store(address_of(entry.link()), Release);
        entry.word().store(self.value, Release);
        self.entries.push(entry);
        Ok(())
    }

    /// Leaves the word that was given this key without an owner.
    pub fn disown(&mut self, key: u64) {
        let Some(index) = self.entries.iter().rposition(|entry| entry.key == key) else { return };
        let entry = self.entries.remove(index);
        entry.word().store(0, Relaxed);
        self.link_before(index).store(entry.link().load(Relaxed), Release);
    }

    fn link_before(&self, index: usize) -> &AtomicUsize {
        index.checked_sub(1).map_or(&self.head.first, |before| self.entries[before].link())
    }
}

impl Drop for RobustList {
    fn drop(&mut self) {
        while let Some(last) = self.entries.last() {
            self.disown(last.key);
        }
    }
}

fn address_of(link: &AtomicUsize) -> usize {
    link.as_ptr().expose_provenance()
}
