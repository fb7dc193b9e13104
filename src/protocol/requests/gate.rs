//! The gate: an id, which is a multiple of 8, and one bit.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::protocol::spsc::{FlowControl, Reader, Record, Writer};
use crate::sys::Word;

const ERASED: u64 = 1;

pub(crate) struct Gate(pub Word);

impl Gate {
    /// For a new server: a request up to this id has been taken by a predecessor, whose slot's lock orders this load.
    pub fn last_taken(&self) -> u64 {
        self.0.load(Relaxed) & !ERASED
    }

    /// Takes the reader's next record, unless it has been withdrawn.
    #[inline]
    pub fn take(&self, reader: &Reader, request: Record) -> bool {
        loop {
            // Acquire: pairs with `withdraw`.
            let last = self.0.fetch_and(!ERASED, Acquire) & !ERASED;
            if reader.is_erased(request) {
                return false;
            }
            if self.0.compare_exchange(last, last.max(request.end()), Relaxed, Relaxed).is_ok() {
                return true;
            }
        }
    }

    /// No server takes the request from now on. Returns whether none has.
    pub fn withdraw<F: FlowControl>(&self, writer: &mut Writer<F>, request: Record) -> bool {
        writer.erase(request);
        // Release: pairs with `take`.
        self.0.fetch_or(ERASED, Release) & !ERASED < request.end()
    }
}
