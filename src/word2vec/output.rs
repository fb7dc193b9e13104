//! Writing vectors, so that a file is either the earlier one or the whole new one.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use safetensors::Dtype;
use zerocopy::IntoBytes;

use super::vector_file::{VERSION, VERSION_KEY};
use super::{Vectors, parallel, tensors};
use crate::files::Destination;
use crate::{Error, Result};

/// About this many values are encoded at a time.
const PIECE_FLOATS: usize = 1 << 14;

/// How vectors are written.
///
/// ```
/// use ringshard::word2vec::Format;
///
/// assert_eq!(Format::for_path("vectors.bin"), Format::Binary);
/// assert_eq!(Format::for_path("vectors.vec"), Format::Text);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// word2vec's text format, with the fewest digits that read back exactly.
    Text,
    /// word2vec's binary format.
    Binary,
    /// safetensors: `vectors` of `f32`, and `words`, whose bytes are each word and a line feed.
    Safetensors,
}

impl Format {
    /// The format that a file's name suggests: `.bin` is binary, `.safetensors` is that, and all else is text. An ending
    /// `.gz` or `.bz2` is looked past.
    pub fn for_path(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        let plain = if matches!(compression(path), Ok(niffler::Format::No)) {
            path.into()
        } else {
            path.with_extension("")
        };
        match plain.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("bin") => Self::Binary,
            Some(extension) if extension.eq_ignore_ascii_case("safetensors") => Self::Safetensors,
            _ => Self::Text,
        }
    }

    fn encode(self, word: &[u8], vector: &[f32], out: &mut Vec<u8>) {
        match self {
            Self::Text => {
                let mut digits = zmij::Buffer::new();
                out.extend_from_slice(word);
                for &value in vector {
                    out.push(b' ');
                    out.extend_from_slice(digits.format(value).as_bytes());
                }
                out.push(b'\n');
            }
            Self::Binary => {
                [word, b" ", vector.as_bytes(), b"\n"].iter().for_each(|part| out.extend_from_slice(part))
            }
            Self::Safetensors => out.extend_from_slice(vector.as_bytes()),
        }
    }
}

/// The compression that a file's name promises.
fn compression(path: &Path) -> Result<niffler::Format> {
    match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("gz") => Ok(niffler::Format::Gzip),
        Some("bz2") => Ok(niffler::Format::Bzip),
        Some(other @ ("zst" | "zstd" | "xz" | "lz4" | "lzma" | "zip" | "7z")) => {
            Err(Error::Invalid(format!(
                "cannot write {path:?}: vectors are not written as .{other}\n  use .gz or .bz2, or neither"
            )))
        }
        _ => Ok(niffler::Format::No),
    }
}

/// A place for vectors, checked before the work of making them.
///
/// ```
/// use ringshard::word2vec::{Format, Output, Vectors};
///
/// # let folder = tempfile::tempdir()?;
/// # let (text, binary) = (folder.path().join("vectors.txt"), folder.path().join("vectors.bin"));
/// # std::fs::write(&text, "1 2\nking 1 0.1\n")?;
/// let output = Output::new(&binary, Format::Binary)?;
/// let vectors = Vectors::load(&text)?;
/// output.write(&vectors)?;
/// assert_eq!(Vectors::load(&binary)?, vectors);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Output {
    destination: Destination,
    format: Format,
    compression: niffler::Format,
}

impl Output {
    /// Checks that `path` can be written. Nothing is created or changed until [`write`](Self::write). A name that ends in `.gz`
    /// or `.bz2` is compressed.
    pub fn new(path: impl AsRef<Path>, format: Format) -> Result<Self> {
        Ok(Self { compression: compression(path.as_ref())?, destination: Destination::new(path)?, format })
    }

    /// Replaces the file, or the file that it links to, in one step: a failure leaves an earlier one whole.
    /// A device or a pipe is written directly.
    pub fn write(&self, vectors: &Vectors) -> Result<()> {
        self.write_unless(vectors, &AtomicBool::new(false))
    }

    /// As [`write`](Self::write), but fails with [`Error::Cancelled`] soon after `stop` is set.
    pub fn write_unless(&self, vectors: &Vectors, stop: &AtomicBool) -> Result<()> {
        // niffler's writers would hide an error in their last block.
        let written = self.destination.write(|mut file| match self.compression {
            niffler::Format::Gzip => {
                let mut packed = flate2::write::GzEncoder::new(file, flate2::Compression::fast());
                self.encode(&mut packed, vectors, stop).and_then(|()| packed.try_finish())
            }
            niffler::Format::Bzip => {
                let mut packed = bzip2::write::BzEncoder::new(file, bzip2::Compression::default());
                self.encode(&mut packed, vectors, stop).and_then(|()| packed.try_finish())
            }
            _ => self.encode(&mut file, vectors, stop),
        });
        written.map_err(|error| if stop.load(Relaxed) { Error::Cancelled } else { error })
    }

    fn encode(&self, file: &mut dyn Write, vectors: &Vectors, stop: &AtomicBool) -> io::Result<()> {
        let mut out = tensors::Checksummed::new(BufWriter::with_capacity(256 << 10, file));

        let mut words = Vec::new();
        if self.format == Format::Safetensors {
            words = (0..vectors.len())
                .flat_map(|index| [vectors.word(index), b"\n"])
                .flatten()
                .copied()
                .collect();
            let tensors = [
                ("vectors", Dtype::F32, &[vectors.len(), vectors.dim()][..]),
                ("words", Dtype::U8, &[words.len()]),
                tensors::CHECKSUM,
            ];
            tensors::write_header(&mut out, &[(VERSION_KEY, VERSION.into())], &tensors)?;
        } else {
            writeln!(out, "{} {}", vectors.len(), vectors.dim())?;
        }
        let format = self.format;
        let piece_words = PIECE_FLOATS.div_ceil(vectors.dim());
        let encode = |piece: usize, bytes: &mut Vec<u8>| {
            for index in (piece * piece_words..vectors.len()).take(piece_words) {
                format.encode(vectors.word(index), vectors.vector(index), bytes);
            }
        };
        let write = |_, bytes: &[u8]| {
            if stop.load(Relaxed) { Err(ErrorKind::Interrupted.into()) } else { out.write_all(bytes) }
        };
        parallel::in_order(vectors.len().div_ceil(piece_words), encode, write)?;
        out.write_all(&words)?;
        if format == Format::Safetensors { out.finish() } else { out.flush() }
    }
}

impl Vectors {
    /// Writes them in the [format](Format::for_path) that the file's name suggests. [`Output`] has more choices.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        Output::new(&path, Format::for_path(&path))?.write(self)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::fs;
    use std::os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, symlink},
    };

    use super::*;

    fn vectors() -> Vectors {
        let values = vec![0.1, -1.0 / 3.0, f32::MAX, 1e-45];
        Vectors::new([&b"a\xc2\xa0b"[..], b"\xff"].iter().collect(), 2, values)
    }

    #[test]
    fn all_formats_read_back_exactly_and_leave_nothing_else() {
        for format in [Format::Text, Format::Binary, Format::Safetensors] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("out");
            fs::write(&path, "earlier").unwrap();
            let mode = path.metadata().unwrap().mode();
            let output = Output::new(&path, format).unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"earlier");
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
            output.write(&vectors()).unwrap();
            assert_eq!(Vectors::load(&path).unwrap(), vectors());
            assert_eq!(path.metadata().unwrap().mode(), mode);
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        }
    }

    #[test]
    fn refuses_a_bad_path_at_once() {
        let folder = tempfile::tempdir().unwrap();
        for (name, remedy) in
            [("missing/out", "create its folder"), (".", "name a file"), ("new/", "name a file")]
        {
            let message = Output::new(folder.path().join(name), Format::Text).unwrap_err().to_string();
            assert!(message.contains(remedy), "{message}");
        }
    }

    #[test]
    fn writes_through_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("link");
        symlink("real", &link).unwrap();
        vectors().save(&link).unwrap();
        assert!(link.is_symlink());
        assert_eq!(Vectors::load(folder.path().join("real")).unwrap(), vectors());
    }

    #[test]
    fn writes_directly_to_a_pipe_or_an_open_file() {
        let write_to = |fd: i32| Output::new(format!("/dev/fd/{fd}"), Format::Text)?.write(&vectors());
        let (mut reader, writer) = io::pipe().unwrap();
        write_to(writer.as_raw_fd()).unwrap();
        let mut header = [0; 4];
        io::Read::read_exact(&mut reader, &mut header).unwrap();
        assert_eq!(&header, b"2 2\n");

        let file = tempfile::NamedTempFile::new().unwrap();
        write_to(file.as_raw_fd()).unwrap();
        assert_ne!(file.as_file().metadata().unwrap().len(), 0);
    }
}
