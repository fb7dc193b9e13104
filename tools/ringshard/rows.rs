//! Recorded messages of one type as rows of a table, for `.npy` files and NumPy.

use ringshard::inspect::Fields;
use ringshard::recording::{Recorded, RecordedType};
use zerocopy::IntoBytes;

/// What comes before a message's own fields: each column's name, offset and NumPy code.
const PREFIX: [(&str, usize, &str); 4] =
    [("_time", 0, "<M8[ns]"), ("_sequence", 8, "<u8"), ("_sender", 16, "<u4"), ("_stamped", 20, "|b1")];
const PREFIX_BYTES: usize = 24;

/// A type whose values have one size.
pub struct Rows {
    pub of: RecordedType,
    item_bytes: usize,
    columns: Vec<(String, usize, String)>,
}

impl Rows {
    /// Nothing for frames, and types with a tail.
    pub fn new(of: &RecordedType) -> Option<Self> {
        let (item_bytes, own) =
            Fields::of_layout(of.layout(), of.align())?.columns().filter(|found| found.0 > 0)?;
        let prefix = PREFIX.into_iter().map(|(name, offset, code)| (name.into(), offset, code.into()));
        let own = own.into_iter().map(|(name, offset, code)| (name, PREFIX_BYTES + offset, code));
        Some(Self { of: of.clone(), item_bytes, columns: prefix.chain(own).collect() })
    }

    pub fn row_bytes(&self) -> usize {
        PREFIX_BYTES + self.item_bytes
    }

    /// Each column's name, offset and NumPy code.
    pub fn columns(&self) -> &[(String, usize, String)] {
        &self.columns
    }

    /// Appends a row for each value in the message: a slice has several.
    #[inline]
    pub fn append(&self, message: &Recorded<'_>, rows: &mut Vec<u8>) {
        let prefix = [
            message.time_ns,
            message.sequence,
            message.sender as u64 | u64::from(message.stamp_ns.is_some()) << 32,
        ];
        let mut rest = message.payload;
        while let Some(item) = rest.split_off(..self.item_bytes) {
            rows.extend_from_slice(prefix.as_bytes());
            rows.extend_from_slice(item);
        }
    }
}

/// A type's name, or if it has none, such as for a number, its layout or its id.
pub fn name(of: &RecordedType) -> String {
    match of.layout().split_once(['{', '<']) {
        None => of.layout().into(),
        Some(("", _)) => of.id().to_string(),
        Some((name, rest)) if rest.starts_with("frame of ") => format!("Frame<{name}>"),
        Some((name, _)) => name.into(),
    }
}
