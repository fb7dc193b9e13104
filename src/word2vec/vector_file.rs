//! Reading word2vec's two file formats, and ringshard's safetensors.
//!
//! word2vec's start with the line `COUNT DIM`, which GloVe's text leaves out. A text row is a line with a word
//! and `DIM` numbers. A binary row is a word, a space, `DIM` little-endian `f32` and perhaps a newline.
//! Memory grows with the rows that are read, never with what the header claims.

use std::{
    io::{BufRead, BufReader, Cursor, Read},
    path::Path,
};

use bstr::{BStr, ByteSlice};
use safetensors::Dtype;

use super::{
    Vectors,
    files::{self, read_error},
    split::{WORD_BYTES_MAX, is_space},
    tensors,
    vocabulary::Words,
};
use crate::{Error, Result};

pub(super) const VERSION_KEY: &str = "ringshard.vectors";
pub(super) const VERSION: &str = "1";

const LINE_BYTES_MAX: usize = 32 << 20;

/// How much of a file decides its format.
const SAMPLE_BYTES: usize = 4 * WORD_BYTES_MAX;

impl Vectors {
    /// Reads word2vec text or binary, GloVe text, or ringshard's safetensors, compressed or not. The content tells them apart.
    /// The path `-` is standard input.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        read(path.as_ref())
    }
}

fn read(path: &Path) -> Result<Vectors> {
    let mut input = files::open(path)?;
    let mut sample = Vec::new();
    input.by_ref().take(SAMPLE_BYTES as u64).read_to_end(&mut sample).map_err(|e| read_error(path, e))?;
    if is_safetensors(&sample) {
        return read_tensors(path, Cursor::new(sample).chain(input));
    }
    files::refuse_foreign(path, &sample)?;
    let line_end = if sample.contains(&b'\r') && !sample.contains(&b'\n') { b'\r' } else { b'\n' };
    let header = Header::parse(&sample, line_end);
    let (body, dim) = header.map_or((0, 0), |header| (header.bytes, header.dim));
    let binary = header.is_some() && line_end == b'\n' && !is_text(&sample[body..], dim);
    let first_line = sample[..body].find_iter(&[line_end]).count() + 1;

    let input = BufReader::with_capacity(64 << 10, Cursor::new(&sample[body..]).chain(input));
    let mut reader = Reader { path, input, words: Words::default(), dim, values: Vec::new(), blanks: 0 };
    match header {
        Some(Header { dim: 0, .. }) => return Err(corrupt(path, "its header gives vectors of 0 numbers")),
        Some(header) if binary => reader.read_binary(header.count)?,
        _ => reader.read_text(first_line, line_end)?,
    }
    match (header, reader.words.len() + reader.blanks) {
        (Some(Header { count, .. }), found) if count != found => {
            Err(corrupt(path, &format!("its header promises {count} words, and it holds {found}")))
        }
        _ if reader.values.is_empty() => Err(corrupt(path, "it holds no vectors")),
        _ => Ok(Vectors::new(reader.words, reader.dim, reader.values)),
    }
}

/// Whether a file starts as safetensors do: with a length, and a JSON object.
fn is_safetensors(start: &[u8]) -> bool {
    start.split_first_chunk().is_some_and(|(length, rest)| {
        u64::from_le_bytes(*length) <= tensors::MAX_HEADER_BYTES && rest.starts_with(b"{")
    })
}

fn read_tensors(path: &Path, mut input: impl Read) -> Result<Vectors> {
    let damaged = |what: &dyn std::fmt::Display| {
        Error::corrupt(format!(
            "cannot load vectors from {path:?}: {}",
            what.to_string().replace(char::is_control, " ")
        ))
    };
    let head = tensors::read_header(&mut input).map_err(|cause| damaged(&cause))?;
    let header = &head.0;
    tensors::has_version(header, VERSION_KEY, VERSION, path)?;
    let vectors = header
        .info("vectors")
        .filter(|info| info.dtype == Dtype::F32 && info.shape.len() == 2 && !info.shape.contains(&0));
    let (Some(vectors), Some(words)) = (vectors, header.info("words").filter(|info| info.dtype == Dtype::U8))
    else {
        return Err(damaged(
            &"it is a safetensors file without a matrix \"vectors\" of f32 and the bytes \"words\"",
        ));
    };
    let data = tensors::read_bytes(input, header.data_len() as u64).map_err(|cause| damaged(&cause))?;
    tensors::verify(&head, &data[..]).map_err(|cause| damaged(&cause))?;
    let [values, words] = [vectors, words].map(|info| &data[info.data_offsets.0..info.data_offsets.1]);
    let (words, values): (Words, Vec<_>) = (
        fields(words).collect(),
        values.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
    );
    if words.len() != vectors.shape[0] {
        return Err(damaged(&format_args!("it has {} vectors and {} words", vectors.shape[0], words.len())));
    } else if let Some(place) = values.iter().position(|value| !value.is_finite()) {
        return Err(damaged(&format_args!(
            "row {} has {} where a finite number belongs",
            1 + place / vectors.shape[1],
            values[place]
        )));
    }
    Ok(Vectors::new(words, vectors.shape[1], values))
}

#[derive(Clone, Copy)]
struct Header {
    count: usize,
    dim: usize,
    /// Where the rows start.
    bytes: usize,
}

impl Header {
    fn parse(sample: &[u8], line_end: u8) -> Option<Self> {
        let blank = sample.iter().position(|&byte| !is_space(byte))?;
        let line = sample[blank..].split_inclusive(|byte| *byte == line_end).next()?;
        let [count, dim] = fields(line).collect::<Vec<_>>()[..] else { return None };
        Some(Self { count: parse(count)?, dim: parse(dim)?, bytes: blank + line.len() })
    }
}

/// Whether the rows begin with numbers in writing, or are legible all the same. The second test lets a
/// damaged text file be reported as one, where it might otherwise pass for binary.
fn is_text(rows: &[u8], dim: usize) -> bool {
    let has_word = rows.first().is_some_and(|byte| !is_space(*byte));
    let first = fields(ByteSlice::lines(rows).next().unwrap_or_default()).skip(has_word.into());
    let numbers = first.map(parse::<f32>).try_fold(0, |count, number| number.map(|_| count + 1));
    let legible = || {
        str::from_utf8(rows).err().is_none_or(|error| error.error_len().is_none())
            && rows.iter().all(|&byte| is_space(byte) || !byte.is_ascii_control())
    };
    numbers.is_some_and(|count| count >= dim.min(2)) || legible()
}

struct Reader<'a, R> {
    path: &'a Path,
    input: R,
    words: Words,
    /// Without a header, 0 until the first row is read.
    dim: usize,
    values: Vec<f32>,
    /// The rows that were left out, since their word is empty or white space. gensim writes such rows.
    blanks: usize,
}

impl<R: BufRead> Reader<'_, R> {
    fn read_text(&mut self, first_line: usize, line_end: u8) -> Result<()> {
        let (path, mut line) = (self.path, Vec::new());
        for number in first_line.. {
            let wrong = |what: String| Err(corrupt(path, &format!("line {number} {what}")));
            match self.read_until(line_end, LINE_BYTES_MAX, &mut line)? {
                0 => break,
                LINE_BYTES_MAX => return wrong(format!("does not end within {LINE_BYTES_MAX} bytes")),
                _ => {}
            }
            let fields = Vec::from_iter(fields(&line));
            let is_number = |field: &&[u8]| parse::<f32>(field).is_some();
            if fields.is_empty() {
                continue;
            } else if is_space(line[0]) && fields.len() == self.dim && fields.iter().all(is_number) {
                self.blanks += 1;
                continue;
            } else if !line.last().is_some_and(|last| is_space(*last)) && may_be_cut(&fields[1..]) {
                return wrong(
                    "has no line end, so its last number may be cut short; if it is whole, add one".into(),
                );
            }
            // A word may have spaces, as some of GloVe's do. They become no-break ones, so that it can be written again.
            let has_spaces = self.dim > 0
                && fields.len() > self.dim + 1
                && !fields[1..fields.len() - self.dim].iter().all(is_number);
            let (word, fields) = fields.split_at(if has_spaces { fields.len() - self.dim } else { 1 });
            let (word, row) = (&word.join("\u{a0}".as_bytes())[..], self.values.len());
            for field in fields {
                match parse::<f32>(field) {
                    Some(value) if value.is_finite() => self.values.push(value),
                    _ => return wrong(format!("has {:?} where a finite number belongs", excerpt(field))),
                }
            }
            let (found, word_start) = (self.values.len() - row, excerpt(word));
            if found == 0 && word.find_byteset(";,").is_some() {
                return wrong(format!("is {word_start:?}, with commas or semicolons where spaces belong"));
            } else if found == 0 {
                return wrong(format!("has no numbers after {word_start:?}"));
            } else if self.dim == 0 {
                self.dim = found;
            } else if found != self.dim {
                return wrong(format!("has {found} numbers after {word_start:?}, not {}", self.dim));
            }
            self.words.push(word);
        }
        Ok(())
    }

    fn read_binary(&mut self, count: usize) -> Result<()> {
        let (path, dim) = (self.path, self.dim);
        let row_bytes = (dim as u64).saturating_mul(4);
        let (mut label, mut row) = (Vec::new(), Vec::new());
        loop {
            let number = self.words.len() + self.blanks + 1;
            let wrong = |what: String| Err(corrupt(path, &format!("binary row {number} of {count} {what}")));
            // The word comes between the last row's newline and a space.
            self.read_until(b' ', WORD_BYTES_MAX + 2, &mut label)?;
            let word = match label.trim_ascii_start() {
                [] if !label.ends_with(b" ") => return Ok(()),
                [] => &[],
                [word @ .., b' '] if word.find_byteset(b"\0\n").is_none() => word,
                other => {
                    let other = excerpt(other);
                    return wrong(format!("starts with {other:?}, not with a word and a space"));
                }
            };
            row.clear();
            let found = self.input.by_ref().take(row_bytes).read_to_end(&mut row);
            let found = found.map_err(|cause| read_error(path, cause))?;
            if (found as u64) < row_bytes {
                return wrong(format!(
                    "is cut short: it has {found} bytes, and {dim} numbers take {row_bytes}"
                ));
            }
            let values = row.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
            if let Some(value) = values.clone().find(|value| !value.is_finite()) {
                return wrong(format!("has {value} where a finite number belongs"));
            }
            if word.is_empty() {
                self.blanks += 1;
                continue;
            }
            self.values.extend(values);
            self.words.push(word);
        }
    }

    /// Replaces `buffer` with the input up to and including `end`, but with no more than `bytes_max`.
    fn read_until(&mut self, end: u8, bytes_max: usize, buffer: &mut Vec<u8>) -> Result<usize> {
        buffer.clear();
        let mut input = self.input.by_ref().take(bytes_max as u64);
        input.read_until(end, buffer).map_err(|cause| read_error(self.path, cause))
    }
}

/// Whether the last number of a row could have had more digits. It is taken as whole if all are short, as typed ones are, or
/// if several have just as many decimals, as in a fixed format.
fn may_be_cut(numbers: &[&[u8]]) -> bool {
    let decimals = Vec::from_iter(
        numbers.iter().map(|number| number.rfind_byte(b'.').map_or(0, |at| number.len() - at - 1)),
    );
    let is_fixed = decimals.len() > 1 && decimals.iter().all(|count| *count == decimals[0] && *count <= 6);
    !is_fixed && decimals.iter().any(|count| *count > 3)
}

fn fields(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|&byte| is_space(byte)).filter(|field| !field.is_empty())
}

fn parse<T: std::str::FromStr>(field: &[u8]) -> Option<T> {
    str::from_utf8(field).ok()?.parse().ok()
}

fn excerpt(bytes: &[u8]) -> &BStr {
    bytes[..bytes.len().min(40)].as_bstr()
}

fn corrupt(path: &Path, what: &str) -> Error {
    Error::corrupt(format!(
        "cannot load vectors from {path:?}: {what}\n  \
         give a whole file in word2vec's text or binary format, or in GloVe's: a word and its numbers per row"
    ))
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::io::Write;

    use zerocopy::IntoBytes;

    use super::*;

    fn load(bytes: &[u8]) -> Result<Vectors> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Vectors::load(&file)
    }

    /// Its bytes start with a newline and a space.
    const AWKWARD: f32 = f32::from_bits(0x3f00_200a);

    fn binary(header: &str, last: f32, row_end: &[u8]) -> Vec<u8> {
        let (first, second) = ([AWKWARD, -2.0], [0.0, last]);
        [header.as_bytes(), b"a ", first.as_bytes(), row_end, b"\xff ", second.as_bytes(), row_end].concat()
    }

    #[test]
    fn loads_every_form_without_a_flag() {
        let words = [&b"a"[..], b"\xff"].iter().collect();
        let expected = Vectors::new(words, 2, vec![AWKWARD, -2.0, 0.0, 0.25]);
        let text = |start: &str, end: &str| {
            [format!("{start}a {AWKWARD} -2{end}").as_bytes(), b"\xff\t0 2.5e-1", end.as_bytes()].concat()
        };
        let mut gzipped = Vec::new();
        let writer = niffler::get_writer(Box::new(&mut gzipped), niffler::Format::Gzip, niffler::Level::One);
        writer.unwrap().write_all(&binary("2 2\n", 0.25, b"\n")).unwrap();
        for form in [
            text("2 2\n", " \n"),
            text("\u{feff}2 2\r\n", "\r\n\r\n"),
            text("", "\n"),
            text("2 2\r", "\r"),
            text("4 2\n 1 2\n\r 3 4\n", "\n"),
            [&b"3 2\n\t \0\0\0\0\0\0\0\0"[..], &binary("", 0.25, b"")].concat(),
            binary("2 2\n", 0.25, b"\n"),
            binary("2 2\n", 0.25, b""),
            gzipped,
        ] {
            assert_eq!(load(&form).unwrap(), expected, "{:?}", form.as_bstr());
        }
    }

    #[test]
    fn a_whole_last_number_needs_no_line_end_and_a_word_may_have_spaces() {
        assert_eq!(load(b"a 1 0.5").unwrap().vector(0), [1.0, 0.5]);
        assert_eq!(load(b"a 0.125000 0.500000").unwrap().vector(0), [0.125, 0.5]);
        assert_eq!(load(b"a 1 2\n. . 3 4\n").unwrap().word(1), ".\u{a0}.".as_bytes());
    }

    #[test]
    fn says_what_was_expected_and_found() {
        for (bytes, cause) in [
            (&b""[..], "no vectors"),
            (b"the quick fox\n", "line 1 has \"quick\""),
            (b"1 0\na\n", "0 numbers"),
            (b"3 1\na 1\n", "promises 3 words, and it holds 1"),
            (b"1 3\na 1 2\n", "line 2 has 2 numbers after \"a\", not 3"),
            (b"1 2\na 0,5 0,25\n", "line 2 has \"0,5\""),
            (b"1 2\na 0.15913874 0.41", "may be cut short"),
            (b"a;1;2\n", "semicolons"),
            (b"PK\x03\x04\x14\0", "is a zip archive"),
            (b"\x80\x04\x95\x10\0", "is a Python pickle"),
            (b"\xba\x16\x4f\x2f\x0c\0", "is a fastText model"),
            (b"a 1 nan\n", "line 1 has \"nan\""),
            (&binary("1 2\n", 1.0, b""), "promises 1 words, and it holds 2"),
            (&binary("999999999999999 2\n", 1.0, b""), "and it holds 2"),
            (&binary("2 9999999999999999999\n", 1.0, b""), "row 1 of 2 is cut short"),
            (&binary("2 2\n", 1.0, b"")[..21], "it has 5 bytes, and 2 numbers take 8"),
            (&binary("2 2\n", f32::INFINITY, b""), "row 2 of 2 has inf"),
        ] {
            let message = load(bytes).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
