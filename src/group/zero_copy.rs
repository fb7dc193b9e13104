//! The zero-copy buffers that a group's ranks have mapped, by the number under which each is lent.

use std::ops::{Index, IndexMut};

use crate::protocol::barrier::ZeroCopyBuffer;

/// Up to this, a copy costs less than the extra step after which a lender has its buffer back.
const COPIED_BYTES: usize = 1 << 10;

/// The zero-copy buffers of which some rank may still lend its part, each with its number.
#[derive(Default)]
pub(super) struct ZeroCopyBuffers {
    all: Vec<(u16, ZeroCopyBuffer)>,
    last_number: u16,
    pub group_access: bool,
}

impl ZeroCopyBuffers {
    /// The number under which to lend `source`, or zero.
    #[inline]
    pub fn number_of(&self, source: &[u8]) -> u16 {
        let lent = self
            .all
            .iter()
            .take_while(|_| source.len() > COPIED_BYTES)
            .find(|(_, shared)| shared.is_own(source));
        lent.map_or(0, |(number, _)| *number)
    }

    pub fn find(&self, number: u16) -> Option<usize> {
        self.all.iter().position(|(found, _)| *found == number)
    }

    pub fn recall(&self, source: &[u8]) {
        self.all.iter().for_each(|(_, shared)| shared.recall(source));
    }

    pub fn clear(&mut self) {
        (self.all, self.last_number) = (Vec::new(), 0);
    }

    pub fn add(&mut self, shared: ZeroCopyBuffer) {
        self.last_number = self.last_number.wrapping_add(1).max(1);
        self.all.retain(|(number, shared)| *number != self.last_number && !shared.is_spent());
        self.all.push((self.last_number, shared));
    }
}

impl Index<usize> for ZeroCopyBuffers {
    type Output = ZeroCopyBuffer;

    fn index(&self, index: usize) -> &ZeroCopyBuffer {
        &self.all[index].1
    }
}

impl IndexMut<usize> for ZeroCopyBuffers {
    fn index_mut(&mut self, index: usize) -> &mut ZeroCopyBuffer {
        &mut self.all[index].1
    }
}
