//! The gate: an id, which is a multiple of 8, and two bits.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::protocol::spsc::{FlowControl, Reader, Record, Writer};
use crate::sys::Word;

const ERASED: u64 = 1;
/// Set for good before the first request with a footer. To look for one may cost the server a cache miss.
const HAS_FOOTERS: u64 = 2;
const ID: u64 = !7;

pub(crate) struct Gate(pub Word);

impl Gate {
    /// For a new server: a request up to this id has been taken by a predecessor, whose slot's lock orders this load.
    pub fn last_taken(&self) -> u64 {
        self.0.load(Relaxed) & ID
    }

    /// Before a request with a footer, whose commit releases this to the server.
    pub fn announce_footers(&self) {
        self.0.fetch_or(HAS_FOOTERS, Relaxed);
    }

    /// The footer of the reader's next record.
    #[inline]
    pub fn footer(&self, reader: &Reader, request: Record) -> Option<u64> {
        (self.0.load(Relaxed) & HAS_FOOTERS != 0).then(|| reader.footer(request))?
    }

    /// Takes the reader's next record, unless it has been withdrawn.
    #[inline]
    pub fn take(&self, reader: &Reader, request: Record) -> bool {
        loop {
            let mut last = self.0.load(Relaxed);
            if last & ERASED != 0 {
                // Acquire: pairs with `withdraw`.
                last = self.0.fetch_and(!ERASED, Acquire) & !ERASED;
            }
            if reader.is_erased(request) {
                return false;
            }
            if self.0.compare_exchange(last, last.max(request.end() | last & !ID), Relaxed, Relaxed).is_ok() {
                return true;
            }
        }
    }

    /// No server takes the request from now on. Returns whether none has.
    pub fn withdraw<F: FlowControl>(&self, writer: &mut Writer<F>, request: Record) -> bool {
        writer.erase(request);
        // Release: pairs with `take`.
        self.0.fetch_or(ERASED, Release) & ID < request.end()
    }
}
