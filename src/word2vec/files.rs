//! Opening users' files, and saying why that failed.

use std::{
    fs::File,
    io::{self, BufReader, Cursor, ErrorKind, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, Result};

/// What a zstd frame starts with (RFC 8878, section 3.1.1).
const ZSTD_MAGIC: [u8; 4] = 0xfd2f_b528_u32.to_le_bytes();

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
    } else if head.starts_with(&ZSTD_MAGIC) {
        // The decoder reads each header by itself, a few bytes at a time.
        Box::new(zrip::FrameDecoder::new(BufReader::new(Cursor::new(head).chain(raw))))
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

/// Fails if a file starts as one of those that are often given by mistake.
pub(super) fn refuse_foreign(path: &Path, start: &[u8]) -> Result<()> {
    let export = "load it with gensim, and write it with `save_word2vec_format`";
    let (what, remedy) = match start {
        [b'P', b'K', 3 | 5, 4 | 6, ..] => ("a zip archive", "unpack it first"),
        _ if start
            .get(257..263)
            .is_some_and(|magic| [b"ustar\0", b"ustar "].iter().any(|tar| magic == *tar))
            && start.contains(&0) =>
        {
            ("a tar archive", "unpack it first")
        }
        [0x80, 2..=5, ..] if start.get(8) != Some(&b'{') || start[3..8] != [0; 5] => {
            ("a Python pickle, such as a gensim model", export)
        }
        [0xba, 0x16, 0x4f, 0x2f, ..] => ("a fastText model", "give the .vec file that comes with it"),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => ("a NumPy array, which has no words", export),
        [b'P', b'A', b'R', b'1', 0x15, ..] => ("a Parquet file", "export it as text"),
        _ => return Ok(()),
    };
    Err(Error::corrupt(format!("{path:?} is {what}\n  {remedy}")))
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

#[cfg(all(test, not(loom)))]
mod tests {
    use std::io::Write;

    use super::*;

    fn read(bytes: &[u8]) -> io::Result<Vec<u8>> {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        let mut text = Vec::new();
        open(file.path()).unwrap().read_to_end(&mut text).map(|_| text)
    }

    fn zstd(text: &[u8]) -> Vec<u8> {
        let mut packed = Vec::new();
        let writer = niffler::get_writer(Box::new(&mut packed), niffler::Format::Zstd, niffler::Level::Nine);
        writer.unwrap().write_all(text).unwrap();
        packed
    }

    #[test]
    fn zstd_frames_are_joined_and_skippable_ones_skipped() {
        let long = String::from_iter((0..200_000_u64).map(|n| format!("{} ", n * n % 20_011)));
        let skippable = b"\x5a\x2a\x4d\x18\x03\0\0\0abc".to_vec();
        let frames = [zstd(long.as_bytes()), skippable.clone(), zstd(b""), zstd(b"end"), skippable];
        assert!(read(&frames.concat()).unwrap() == (long + "end").as_bytes());
    }

    #[test]
    fn zstd_windows_go_up_to_128_mib_as_in_the_reference_decoder() {
        // A header with the window's size, and one last block of two raw bytes.
        let frame = |window_log: u8| [&ZSTD_MAGIC[..], &[0, (window_log - 10) << 3], b"\x11\0\0hi"].concat();
        assert_eq!(read(&frame(27)).unwrap(), b"hi");
        assert!(read(&frame(28)).is_err());
    }

    #[test]
    fn damaged_zstd_is_refused() {
        let packed = zstd(b"one two one two one two three");
        for length in 5..packed.len() {
            assert!(read(&packed[..length]).is_err(), "cut to {length} bytes");
        }
        assert!(read(&[&packed[..], b"junk"].concat()).is_err());

        // From `printf hi | zstd`, which adds a checksum.
        let mut checked = *b"\x28\xb5\x2f\xfd\x04\x58\x11\x00\x00hi\xfa\x38\x26\xea";
        assert_eq!(read(&checked).unwrap(), b"hi");
        checked[9] = b'H';
        assert!(read(&checked).is_err());
    }
}
