//! Turning text into a vocabulary and a file of tokens, in one pass over the text.

use std::{fs::File, path::PathBuf};

use foldhash::HashMap;
use zerocopy::IntoBytes;

use super::{
    counter::Counter,
    parallel,
    pieces::{self, Piece, Pieces},
    settings::{MAX_WORDS, check_range},
    spill::Spill,
    tokens::{DROPPED, ID_MASK, TokenFile, temporary_error},
    vocabulary::Vocabulary,
};
use crate::{Error, Result};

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
    let files = pieces::list_files(paths)?;
    let (mut counter, mut spill) = (Counter::new(selection.words_in_memory), Spill::default());
    let mut tokens = TokenFile::create()?;
    let counts = count(Pieces::new(&files), &mut counter, &mut spill, &mut tokens, on_words_read)?;
    let corpus_words = tokens.count;
    let words = counter.finish();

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

/// The pieces of a batch look their words up side by side, while this thread reads the next batch and stores the last. Only
/// the words that are new take their turns.
fn count(
    mut text: Pieces<'_>,
    counter: &mut Counter,
    spill: &mut Spill,
    tokens: &mut TokenFile,
    on_words_read: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<Vec<u64>> {
    let (mut present, mut other, mut counts) = (Vec::<Piece>::new(), Vec::<Piece>::new(), Vec::new());
    // At first most words are new, so the batches start small.
    for batch in 2.. {
        counts.resize(counter.len(), 0);
        let store_and_read = || {
            for Piece { ids, .. } in &other {
                ids.iter().for_each(|id| {
                    counts.get_mut((id & ID_MASK) as usize).into_iter().for_each(|count| *count += 1)
                });
                tokens.append(ids)?;
            }
            text.fill(&mut other, parallel::batch_len().min(batch), &mut || on_words_read(tokens.count))
        };
        parallel::each(&mut present, |_, piece| piece.look_up(counter), store_and_read)?;
        for piece in &mut present {
            piece.add_new_words(counter);
            spill.append(&counter.spilled)?;
            counter.spilled.clear();
        }
        if present.is_empty() && other.is_empty() {
            break;
        }
        std::mem::swap(&mut present, &mut other);
    }
    Ok(counts)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::{
        collections::HashMap,
        fs,
        io::{Read, Write},
    };

    use bstr::ByteSlice;
    use niffler::{Format, Level};

    use super::*;
    use crate::word2vec::{split::WORD_BYTES_MAX, tokens::SENTENCE_START};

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
        assert_eq!(read_bytes(&[&b"a b ".repeat(2000)[..], b"c\0d"].concat(), 1).unwrap().corpus_words, 4002);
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
