//! A run's checkpoint: its whole table between two chunks, and what is needed to go on from there.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use zerocopy::IntoBytes;

use super::blocks::{Grid, MAX_BLOCKS};
use super::monitor::Tally;
use super::{Settings, tensors};
use crate::files::Destination;
use crate::shard::Table;
use crate::{Error, Result};

const FILE: &str = "checkpoint.safetensors";
const VERSION_KEY: &str = "ringshard.training";
const VERSION: &str = "2";
/// It has no grid.
const FIRST_VERSION: &str = "1";
/// The table is copied to and from the file about 256 KiB at a time.
const BATCH_FLOATS: usize = 1 << 16;

/// What decides a run's result, besides the instruction set.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Identity {
    /// With no number of shards, which decides nothing.
    pub settings: Settings,
    pub corpus_words: u64,
    pub vocabulary: usize,
    /// CRC-32 of the vocabulary and the tokens.
    pub corpus_crc: u32,
    /// That of the vectors that it started from.
    pub init_crc: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct State {
    pub identity: Identity,
    pub simd: String,
    pub chunk_tokens: u64,
    pub grid: Option<Grid>,
    pub chunks: u64,
    pub tally: Tally,
}

/// The settings that differ, as the command spells them.
fn differences(then: &Settings, now: &Settings) -> Vec<String> {
    let [then, now] = [then, now].map(|settings| serde_json::to_value(settings).unwrap_or_default());
    let show = |value: &Value| match value.as_f64() {
        Some(number) if value.is_f64() && f64::from(number as f32) == number => (number as f32).to_string(),
        _ if value.is_null() => "not set".into(),
        _ => value.to_string(),
    };
    let differing = then.as_object().into_iter().flatten().filter(|(key, value)| now[key] != **value);
    differing
        .map(|(key, value)| {
            format!("--{} was {}, and is {}", key.replace('_', "-"), show(value), show(&now[key]))
        })
        .collect()
}

/// The folder of one run, which no other can use meanwhile.
pub(super) struct Checkpoints {
    path: PathBuf,
    _lock: File,
    /// The thread that is writing the last checkpoint.
    writing: Option<JoinHandle<Result<()>>>,
}

impl Checkpoints {
    pub fn open(folder: &Path) -> Result<Self> {
        let failed = |cause| Error::io(format!("keep checkpoints in {folder:?}"), cause);
        let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder)).map_err(failed)?;
        // Some network filesystems have no locks.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::busy(format!(
                "another run keeps its checkpoints in {folder:?}\n  end it, or use another folder"
            )));
        }
        // A new file has such a name just before it replaces the old one, and a kill may leave it there.
        for entry in folder.read_dir().map_err(failed)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(&format!(".{FILE}.")) {
                let _ = fs::remove_file(entry.path());
            }
        }
        let path = folder.join(FILE);
        Destination::new(&path).map(|_| Self { path, _lock: lock, writing: None })
    }

    /// Waits until the last checkpoint is on disk.
    pub fn finish_writing(&mut self) -> Result<()> {
        self.writing.take().map_or(Ok(()), |thread| thread.join().expect("writing does not panic"))
    }

    /// Returns the table once these of its rows are copied. The file is synced and named in the background.
    pub fn save(&mut self, table: Table, rows: Arc<[u32]>, state: &State) -> Result<Table> {
        self.finish_writing()?;
        let destination = Destination::new(&self.path)?;
        let (sender, receiver) = crossbeam_channel::bounded(1);
        let notes = [
            (VERSION_KEY, VERSION.into()),
            ("state", serde_json::to_string(state).expect("it is plain data")),
        ];
        let writing = std::thread::Builder::new().spawn(move || {
            destination.write(|file| {
                let mut file = tensors::Checksummed::new(file);
                tensors::write_header(
                    &mut file,
                    &notes,
                    &[("weight", Dtype::F32, &[table.rows(), table.columns()]), tensors::CHECKSUM],
                )?;
                in_batches(&table, &rows, |ids, values| {
                    table
                        .pull(ids, values)
                        .map_err(io::Error::other)
                        .and_then(|()| file.write_all(values.as_bytes()))
                })?;
                file.finish()?;
                sender.send(table).map_err(|_| ErrorKind::Interrupted.into())
            })
        });
        self.writing = Some(writing.map_err(|cause| Error::io("start a thread", cause))?);
        receiver.recv().map_err(|_| self.finish_writing().err().unwrap_or(Error::Cancelled))
    }

    fn damaged(&self, what: impl std::fmt::Display) -> Error {
        let what = what.to_string().replace(char::is_control, " ");
        Error::corrupt(format!(
            "cannot read the checkpoint {:?}: {what}\n  remove it to start from the beginning",
            self.path
        ))
    }

    /// The saved state, and the file at the start of the table.
    fn read(&mut self) -> Result<Option<(State, impl Read + use<>)>> {
        self.finish_writing()?;
        let mut file = match File::open(&self.path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            file => BufReader::new(file.map_err(|cause| Error::io(format!("read {:?}", self.path), cause))?),
        };
        let head = tensors::read_header(&mut file).map_err(|cause| self.damaged(cause))?;
        let (header, start) = (&head.0, SeekFrom::Start(head.1.len() as u64));
        let is_first_version = tensors::note(header, VERSION_KEY) == Some(FIRST_VERSION);
        if !is_first_version && !tensors::has_version(header, VERSION_KEY, VERSION, &self.path)? {
            return Err(self.damaged("it is not from `ringshard train`"));
        }
        tensors::verify(&head, &mut file)
            .and_then(|()| file.seek(start))
            .map_err(|cause| self.damaged(cause))?;
        let mut state: State = serde_json::from_str(tensors::note(header, "state").unwrap_or_default())
            .map_err(|cause| self.damaged(cause))?;
        if state.tally.chunks > state.chunks || !(1..=1 << 16).contains(&state.chunk_tokens) {
            return Err(self.damaged("its chunks do not add up"));
        }
        let fits = |grid: Grid| {
            grid.blocks.is_power_of_two()
                && grid.blocks <= MAX_BLOCKS.min(state.identity.vocabulary)
                && grid.rounds > 0
        };
        if !state.grid.map_or(is_first_version, fits) {
            return Err(self.damaged("its blocks do not add up"));
        }
        state.identity.settings.shards = None;
        Ok(Some((state, file)))
    }

    pub fn state(&mut self) -> Result<Option<State>> {
        Ok(self.read()?.map(|saved| saved.0))
    }

    /// Puts the saved values in these rows of the table.
    pub fn restore(&mut self, table: &Table, rows: &[u32]) -> Result<Tally> {
        let (state, mut file) = self.read()?.ok_or_else(|| self.damaged("it has been removed"))?;
        let fill = |ids: &[u32], values: &mut [f32]| {
            file.read_exact(values.as_mut_bytes())?;
            let write = |(id, row): (&u32, &[f32])| table.write_rows(*id, row).map_err(io::Error::other);
            ids.iter().zip(values.chunks(table.columns())).try_for_each(write)
        };
        in_batches(table, rows, fill)
            .map_err(|cause| self.damaged(format_args!("its table is cut short ({cause})")))?;
        Ok(state.tally)
    }

    pub fn would_lose(&self, state: &State) -> Error {
        let (path, done) =
            (&self.path, 100 * u128::from(state.tally.chunks) / u128::from(state.chunks.max(1)));
        Error::Invalid(format!(
            "{path:?} holds a run that is {done}% done\n  add --resume to go on with it, or remove it to start again"
        ))
    }

    /// Fails unless the saved run had these settings.
    pub fn check_settings(&self, then: &Settings, now: &Settings) -> Result<()> {
        self.refuse(differences(then, now))
    }

    /// Fails unless the saved run had this corpus, and started from the same vectors.
    pub fn check_inputs(&self, then: &Identity, now: &Identity) -> Result<()> {
        let size =
            |one: &Identity| format!("{} words and a vocabulary of {}", one.corpus_words, one.vocabulary);
        self.refuse(Vec::from_iter(match (then.init_crc, now.init_crc) {
            (Some(_), None) => Some("--init was given, and is not".into()),
            (None, Some(_)) => Some("--init was not given, and is".into()),
            (then, now) if then != now => Some("the vectors of --init are others".into()),
            _ if size(then) != size(now) => {
                Some(format!("the corpus had {}, and has {}", size(then), size(now)))
            }
            _ => (then != now).then(|| "the corpus has other words, or has them in another order".into()),
        }))
    }

    fn refuse(&self, differences: Vec<String>) -> Result<()> {
        if differences.is_empty() {
            return Ok(());
        }
        let (path, differences) = (&self.path, differences.join("; "));
        Err(Error::mismatch(format!(
            "{path:?} is from another run: {differences}\n  repeat that run's command, or use another folder"
        )))
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        let _ = self.finish_writing();
    }
}

/// Visits `rows` in order: some at a time, with room for their values.
fn in_batches(
    table: &Table,
    rows: &[u32],
    mut visit: impl FnMut(&[u32], &mut [f32]) -> io::Result<()>,
) -> io::Result<()> {
    let mut values = Vec::new();
    for rows in rows.chunks(BATCH_FLOATS.div_ceil(table.columns())) {
        values.resize(rows.len() * table.columns(), 0.0);
        visit(rows, &mut values)?;
    }
    Ok(())
}
