//! Opening users' files, and saying why that failed.

use std::{
    fs::File,
    io::{self, Cursor, ErrorKind, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, Result};

/// The content of `path`, or of standard input for `-`: decompressed, and without a byte-order mark.
/// UTF-16 becomes UTF-8, and all other bytes pass untouched.
pub(super) fn open(path: &Path) -> Result<impl Read + use<>> {
    let failed = |cause| read_error(path, cause);
    let mut raw: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path).map_err(failed)?) };

    // niffler refuses a stream that is shorter than its signatures, and loses what it has read.
    const SIGNATURE_BYTES: usize = 5;
    let mut head = Vec::new();
    raw.by_ref().take(SIGNATURE_BYTES as u64).read_to_end(&mut head).map_err(failed)?;
    // It also takes any text that starts with "BZ" for bzip2.
    let is_text = head.starts_with(b"BZ") && !matches!(head[2..], [b'h', b'1'..=b'9', ..]);
    let plain: Box<dyn Read> = if head.len() < SIGNATURE_BYTES || is_text {
        Box::new(Cursor::new(head).chain(raw))
    } else {
        let unsupported = |_| {
            Error::Invalid(format!(
                "{path:?} is compressed with something other than gzip, bzip2 or zstd\n  unpack it first"
            ))
        };
        niffler::get_reader(Box::new(Cursor::new(head).chain(raw))).map_err(unsupported)?.0
    };
    Ok(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain))
}

pub(super) fn read_error(path: &Path, cause: io::Error) -> Error {
    let remedy = match cause.kind() {
        ErrorKind::NotFound | ErrorKind::PermissionDenied => "check the path and its permissions",
        ErrorKind::IsADirectory => "name a file",
        _ => "check that the file is whole; a compressed one may be damaged or cut short",
    };
    io_error(format!("read {path:?}"), cause, remedy)
}

/// An [`Error::Io`] that keeps the cause's kind and ends with what to do.
pub(super) fn io_error(action: String, cause: io::Error, remedy: &str) -> Error {
    Error::io(action, io::Error::new(cause.kind(), format!("{cause}\n  {remedy}")))
}
