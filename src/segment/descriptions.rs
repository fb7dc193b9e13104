//! The texts that describe a segment's types. They are read and written through the file, so that the inspector can do the
//! same, and a full filesystem is no fault. Nothing orders them: a reader checks the text against its key.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::layout::{self, Appendix, Header, TYPE_KEYS, TypeDescription, description_offset};
use crate::message::description::Description;
use crate::message::record::MAX_ALIGN;

fn read_at<T: FromBytes + IntoBytes>(file: &File, offset: usize) -> io::Result<T> {
    let mut value = T::new_zeroed();
    file.read_exact_at(value.as_mut_bytes(), offset as u64).map(|()| value)
}

/// The type whose key has this index.
pub(crate) fn read(file: &File, header: &Header, index: usize) -> io::Result<Description> {
    let short: TypeDescription = read_at(file, description_offset(index))?;
    let (mut key, mut text) = (read_at(file, TYPE_KEYS + 8 * index)?, layout::text(&short.text));
    if let Some(appendix) = header.appendix() {
        key = Appendix::present_key(key, read_at(file, appendix.layouts() + 8 * index)?);
        if !short.text.contains(&0) {
            let whole: [u8; Appendix::TEXT_BYTES] = read_at(file, appendix.text(header.slots(), index))?;
            if whole.starts_with(&short.text) {
                text = layout::text(&whole);
            }
        }
    }
    let align = (short.align as usize).min(MAX_ALIGN).next_power_of_two();
    Ok(Description { key, size: short.size as usize, align, text })
}

/// Makes sure that the type with this index is described. Its first user may have been killed before it did so, and two
/// that write at once, with different names, may garble the text.
pub(super) fn write(file: &File, header: &Header, index: usize, description: &Description) -> io::Result<()> {
    const TRIES: usize = 3;
    let mut short = TypeDescription::new_zeroed();
    (short.size, short.align) = (description.size as u32, description.align as u32);
    short.text.iter_mut().zip(description.text.bytes()).for_each(|(into, byte)| *into = byte);
    for _ in 0..TRIES {
        if read(file, header, index)?.is_whole() {
            break;
        }
        if let Some(appendix) = header.appendix().filter(|_| !short.text.contains(&0)) {
            let whole = Vec::from_iter(description.text.bytes().chain([0]).take(Appendix::TEXT_BYTES));
            file.write_all_at(&whole, appendix.text(header.slots(), index) as u64)?;
        }
        file.write_all_at(short.as_bytes(), description_offset(index) as u64)?;
    }
    Ok(())
}
