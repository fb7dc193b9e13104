//! Turning text into a vocabulary and a file of tokens, in one pass over the text.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use bstr::ByteSlice;
use foldhash::HashMap;
use walkdir::WalkDir;
use zerocopy::IntoBytes;

use super::{
    counter::{Counter, PADDING_BYTES},
    files::{self, read_error},
    settings::{MAX_WORDS, check_range},
    spill::Spill,
    split::{WORD_BYTES_MAX, find_edges, is_space},
    tokens::{DROPPED, SENTENCE_START, TokenFile, temporary_error},
    vocabulary::Vocabulary,
};
use crate::{Error, Result};

/// Small enough that a chunk, its edges and its tokens stay in the second-level cache.
const CHUNK_BYTES: usize = 64 << 10;

/// The distinct words that are counted in memory, which takes under 400 MB.
pub(super) const WORDS_IN_MEMORY: usize = 4_000_000;

/// Which words are kept.
#[derive(Clone, Copy)]
pub(super) struct Selection<'a> {
    pub min_count: u64,
    pub max_vocab: Option<usize>,
    /// Those that are kept however rare they are.
    pub is_known: &'a dyn Fn(&[u8]) -> bool,
    pub words_in_memory: usize,
}

#[derive(Debug)]
pub(super) struct Corpus {
    pub vocabulary: Vocabulary,
    /// Exactly `token_count` tokens, as [`super::tokens`] describes them. The file's cursor is at 0.
    pub tokens: File,
    pub token_count: u64,
    /// All the words of the text, the rare ones included.
    pub corpus_words: u64,
    /// Of the vocabulary and the tokens.
    pub crc: u32,
}

/// Reads files, folders and, for `-`, standard input. A line is a sentence.
///
/// `on_words_read` is given the number of words so far after each chunk, and its error ends the reading.
pub(super) fn read(
    paths: &[PathBuf],
    selection: Selection<'_>,
    on_words_read: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<Corpus> {
    let files = list_files(paths)?;
    let (mut counter, mut spill) = (Counter::new(selection.words_in_memory), Spill::default());
    let mut tokens = TokenFile::create()?;
    for path in &files {
        read_file(path, &mut counter, &mut spill, &mut tokens, on_words_read)?;
    }
    let corpus_words = tokens.count;
    let (words, counts) = counter.finish();

    let Selection { min_count, max_vocab, is_known, .. } = selection;
    let (mut vocabulary, mut highest, most) = (Vocabulary::default(), 0, max_vocab.unwrap_or(usize::MAX));
    let mut select = |counted: &mut dyn Iterator<Item = (&[u8], u64)>| {
        for (word, count) in counted {
            highest = highest.max(count);
            if count >= min_count || is_known(word) {
                vocabulary.push(word, count);
            }
        }
        if vocabulary.len() / 2 > most {
            vocabulary.rank(most);
        }
        on_words_read(corpus_words)
    };
    select(&mut counts.iter().enumerate().map(|(id, count)| (words.get(id), *count)))?;
    spill.count(select)?;
    vocabulary.rank(most);

    if corpus_words == 0 {
        let place = match paths {
            [path] if path == "-" => "standard input".to_owned(),
            [path] => format!("{path:?}"),
            _ => format!("its {} files", files.len()),
        };
        return Err(Error::Invalid(format!(
            "the corpus is empty: there is no word in {place}\n  give it text, with a sentence on each line"
        )));
    } else if vocabulary.len() == 0 {
        return Err(Error::Invalid(format!(
            "no word occurs {min_count} times: the highest count among the corpus's {corpus_words} words is \
             {highest}\n  lower --min-count to {highest} or less, or train on more text"
        )));
    }

    check_range("the vocabulary", vocabulary.len(), 1..=MAX_WORDS)?;

    let ids: HashMap<_, _> = (0..vocabulary.len()).map(|id| (vocabulary.words.get(id), id as u32)).collect();
    let new_id = |word: &[u8]| ids.get(word).copied().unwrap_or(DROPPED);
    let (new_ids, mut spilled, mut crc) = (
        Vec::from_iter((0..words.len()).map(|id| new_id(words.get(id)))),
        spill.replay()?,
        flate2::Crc::new(),
    );
    (0..vocabulary.len()).flat_map(|id| [vocabulary.words.get(id), b" "]).for_each(|bytes| crc.update(bytes));
    let next_spilled =
        || Ok(spilled.next().transpose().map_err(temporary_error)?.map_or(DROPPED, |word| new_id(&word)));
    tokens.renumber(&new_ids, next_spilled, |tokens| {
        crc.update(tokens.as_bytes());
        on_words_read(corpus_words)
    })?;
    Ok(Corpus { vocabulary, tokens: tokens.file, token_count: tokens.count, corpus_words, crc: crc.sum() })
}

/// Listing comes first, so that a mistyped path is reported before any long read.
fn list_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if path == "-" || !path.metadata().map_err(|cause| read_error(path, cause))?.is_dir() {
            files.push(path.clone());
            continue;
        }
        for entry in WalkDir::new(path).follow_links(true).sort_by_file_name() {
            let entry = entry.map_err(|cause| {
                let remedy = "check the folder's permissions and links, or name its files";
                files::io_error(format!("list {path:?}"), cause.into(), remedy)
            })?;
            if entry.file_type().is_file() {
                files.push(entry.into_path());
            }
        }
    }
    Ok(files)
}

fn read_file(
    path: &Path,
    counter: &mut Counter,
    spill: &mut Spill,
    tokens: &mut TokenFile,
    on_words_read: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<()> {
    let mut input = files::open(path)?;
    let (mut edges, mut ids) = (Vec::new(), Vec::new());
    // `text[..carried]` is the start of a word that the last chunk cut, at `offset` in the input.
    let mut text = vec![0; WORD_BYTES_MAX + CHUNK_BYTES + PADDING_BYTES];
    let (mut carried, mut offset) = (0, 0);
    let mut starts_sentence = true;
    loop {
        on_words_read(tokens.count)?;
        let fresh = match input.read(&mut text[carried..][..CHUNK_BYTES]) {
            Err(cause) if cause.kind() == std::io::ErrorKind::Interrupted => continue,
            result => result.map_err(|cause| read_error(path, cause))?,
        };
        let filled = carried + fresh;
        if let Some(at) = text[carried..filled].find_byte(0) {
            return Err(not_text(path, offset + carried + at));
        }
        // Only the first word can be longer than a chunk.
        const { assert!(CHUNK_BYTES <= WORD_BYTES_MAX) };
        if text[..filled].iter().take_while(|&&byte| !is_space(byte)).count() > WORD_BYTES_MAX {
            return Err(word_too_long(path, offset));
        }
        let whole = match fresh {
            0 => filled,
            _ => text[..filled].iter().rposition(|&byte| is_space(byte)).map_or(0, |at| at + 1),
        };

        find_edges(&text[..whole], &mut edges);
        let spans = edges.as_chunks().0;
        ids.clear();
        counter.count(&text, spans, &mut ids);
        spill.append(&counter.spilled)?;
        counter.spilled.clear();
        let mut gap = 0;
        for (id, &[start, end]) in ids.iter_mut().zip(spans) {
            if std::mem::take(&mut starts_sentence) | ends_line(&text[gap..start as usize]) {
                *id |= SENTENCE_START;
            }
            gap = end as usize;
        }
        starts_sentence |= ends_line(&text[gap..whole]);
        tokens.append(&ids)?;

        if fresh == 0 {
            return Ok(());
        }
        text.copy_within(whole..filled, 0);
        (carried, offset) = (filled - whole, offset + whole);
    }
}

fn ends_line(spaces: &[u8]) -> bool {
    spaces.iter().any(|byte| matches!(byte, b'\n' | b'\r'))
}

fn not_text(path: &Path, offset: usize) -> Error {
    Error::Invalid(format!(
        "{path:?} is an archive or another binary file, not text: it has a NUL byte at offset {offset}\n  \
         unpack a zip or tar archive first; save text as UTF-8, or as UTF-16 with a byte-order mark"
    ))
}

fn word_too_long(path: &Path, offset: usize) -> Error {
    Error::Invalid(format!(
        "{path:?} has a word of more than {WORD_BYTES_MAX} bytes at offset {offset}\n  \
         separate the words with spaces"
    ))
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::{collections::HashMap, fs, io::Write};

    use niffler::{Format, Level};

    use super::{super::tokens::ID_MASK, *};

    const ALL: Selection<'_> =
        Selection { min_count: 1, max_vocab: None, is_known: &|_| false, words_in_memory: WORDS_IN_MEMORY };

    fn read_bytes(bytes: &[u8], min_count: u64) -> Result<Corpus> {
        select(bytes, Selection { min_count, ..ALL })
    }

    fn select(bytes: &[u8], selection: Selection<'_>) -> Result<Corpus> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        read(&[file.path().into()], selection, &mut |_| Ok(()))
    }

    /// The tokens as text, with a newline before each sentence and a space before each other word.
    fn spell(mut corpus: Corpus) -> bstr::BString {
        let (mut bytes, mut text) = (Vec::new(), Vec::new());
        corpus.tokens.read_to_end(&mut bytes).unwrap();
        assert_eq!(bytes.len() as u64, corpus.token_count * 4);
        for token in bytes.as_chunks().0.iter().map(|&token| u32::from_le_bytes(token)) {
            text.push(if token & SENTENCE_START == 0 { b' ' } else { b'\n' });
            text.extend(corpus.vocabulary.words.get((token & ID_MASK) as usize));
        }
        text.into()
    }

    #[test]
    fn orders_words_and_drops_rare_ones() {
        let corpus = read_bytes(b"x b c\ny\nc a z a\nb c", 2).unwrap();
        assert_eq!([0, 1, 2].map(|id| corpus.vocabulary.words.get(id)), [b"c", b"a", b"b"]);
        assert_eq!((&corpus.vocabulary.counts[..], corpus.corpus_words), (&[3, 2, 2][..], 10));
        assert_eq!(spell(corpus), "\nb c\nc a a\nb c");
    }

    #[test]
    fn agrees_with_a_plain_split_across_chunks() {
        let word = |n: usize| format!("{}{}", "w".repeat(n % 17), n * n % 20_011);
        let lines: Vec<Vec<_>> = (0..30_000).map(|n| (n..n + n % 13).map(word).collect()).collect();
        let mut counts = HashMap::new();
        lines.iter().flatten().for_each(|word| *counts.entry(word).or_insert(0) += 1);
        let (mut text, mut expected) = (String::new(), String::new());
        for line in &lines {
            text += &(line.join(" ") + "\n");
            for (i, word) in line.iter().filter(|word| counts[word] >= 6).enumerate() {
                expected.extend([if i == 0 { "\n" } else { " " }, word]);
            }
        }
        let read = |max_vocab, words_in_memory| {
            select(text.as_bytes(), Selection { min_count: 6, max_vocab, words_in_memory, ..ALL }).unwrap()
        };
        for words_in_memory in [0, 1000, WORDS_IN_MEMORY] {
            assert!(spell(read(None, words_in_memory)) == expected);
            let [capped, in_memory] = [words_in_memory, WORDS_IN_MEMORY].map(|words| read(Some(100), words));
            assert_eq!((capped.vocabulary.len(), capped.crc), (100, in_memory.crc));
        }
    }

    #[test]
    fn every_form_of_a_text_gives_the_same_tokens() {
        let clean = "é b\nc\u{a0}d b\n";
        let mut forms: Vec<Vec<u8>> = vec![
            "\n é\t\x0bb \r\n\r\nc\u{a0}d  b".into(),
            clean.replace('\n', "\r").into(),
            format!("\u{feff}{clean}").into(),
            format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ];
        for format in [Format::Gzip, Format::Bzip, Format::Zstd] {
            let mut packed = Vec::new();
            let writer = niffler::get_writer(Box::new(&mut packed), format, Level::One);
            writer.unwrap().write_all(clean.as_bytes()).unwrap();
            assert!(read_bytes(&packed[..packed.len() - 6], 1).is_err(), "{format:?} cut short");
            forms.push(packed);
        }
        for form in forms {
            assert_eq!(spell(read_bytes(&form, 1).unwrap()), "\né b\nc\u{a0}d b", "{:?}", form.as_bstr());
        }
        assert_eq!(spell(read_bytes(b"a\xff", 1).unwrap()), b"\na\xff".as_bstr());
    }

    #[test]
    fn a_folder_is_its_files_in_order() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("b")).unwrap();
        for (name, text) in [("c", "three"), ("a", "one"), ("b/a", "two"), ("b/b", "")] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let paths = [folder.path().into()];
        assert_eq!(spell(read(&paths, ALL, &mut |_| Ok(())).unwrap()), "\none\ntwo\nthree");
        assert!(matches!(read(&paths, ALL, &mut |_| Err(Error::Cancelled)), Err(Error::Cancelled)));
    }

    #[test]
    fn names_what_is_wrong() {
        let long = |bytes| [b"a ", &vec![b'x'; bytes][..], b" b"].concat();
        assert_eq!(read_bytes(&long(WORD_BYTES_MAX), 1).unwrap().corpus_words, 3);
        for (bytes, cause) in [
            (&b""[..], "is empty"),
            (b" \n\n", "is empty"),
            (b"a b a", "--min-count to 2"),
            (b"PK\x03\x04\x14\0\0\0", "NUL byte at offset 5"),
            (b"\xfd7zXZ\0", "unpack it"),
            (&long(WORD_BYTES_MAX + 1), "more than 65536 bytes at offset 2"),
        ] {
            let message = read_bytes(bytes, 5).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
