//! Reads a table's first values from a safetensors or `.npy` file.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use npyz::{DType, NpyHeader, Order};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use zerocopy::IntoBytes;

use super::Table;
use super::checkpoint::{self, STATE, VALUES, VERSION, VERSION_KEY};
use crate::files::batches;
use crate::files::tensors::{self, MAX_HEADER_BYTES};
use crate::kernel::Optimizer;
use crate::{Error, Result};

/// NumPy writes about 120 for an array of floats.
const MAX_NPY_HEADER_BYTES: u64 = 4096;

/// Where one array's numbers lie in the file, and how they are written.
#[derive(Clone, Copy)]
struct Array {
    offset: u64,
    dtype: Dtype,
    is_big_endian: bool,
    is_by_columns: bool,
}

pub(super) struct Source {
    path: PathBuf,
    file: File,
    pub dimensions: [usize; 2],
    values: Array,
    /// A checkpoint's optimizer and step, and its state if it has any.
    pub optimizer: Option<(Optimizer, u64)>,
    state: Option<Array>,
}

impl Source {
    pub fn open(path: &Path, tensor: Option<&str>) -> Result<Self> {
        let failed = |cause| Error::io(format!("read {path:?}"), cause);
        // Before it is opened, since a named pipe would wait there for a writer.
        if !fs::metadata(path).map_err(failed)?.is_file() {
            return Err(Error::Invalid(format!(
                "cannot load {path:?}: it is a folder, a pipe or a device\n  name a regular file"
            )));
        }
        let (file, mut start) = (File::open(path).map_err(failed)?, Vec::new());
        let bytes = file.metadata().map_err(failed)?.len();
        (&file).take(9).read_to_end(&mut start).map_err(failed)?;
        let values = Array { offset: 0, dtype: Dtype::F32, is_big_endian: false, is_by_columns: false };
        let mut source =
            Self { path: path.into(), file, dimensions: [0; 2], values, optimizer: None, state: None };
        let end = match start.split_first_chunk() {
            _ if start.starts_with(b"\x93NUMPY") => source.read_npy(bytes, tensor)?,
            _ if start.is_empty() => return Err(source.invalid("it is empty")),
            Some((length, b"{")) => source.read_safetensors(u64::from_le_bytes(*length), bytes, tensor)?,
            _ if start.starts_with(b"PK") => {
                return Err(source.invalid(
                    "it is a zip archive, such as .npz or .pt; save the one array as .npy or safetensors",
                ));
            }
            _ => return Err(source.invalid("it is neither a safetensors nor a .npy file")),
        };
        // A longer file may hold more arrays or rows, or have been copied as text.
        if end != bytes {
            return Err(source.corrupt(format_args!("it should be {end} bytes long, and has {bytes}")));
        }
        Ok(source)
    }

    fn invalid(&self, why: impl Display) -> Error {
        Error::Invalid(format!("cannot load {:?}: {why}", self.path))
    }

    fn corrupt(&self, what: impl Display) -> Error {
        Error::corrupt(format!(
            "{:?} is damaged: {}",
            self.path,
            what.to_string().replace(char::is_control, " ")
        ))
    }

    fn set_dimensions(&mut self, shape: &[usize]) -> Result<()> {
        self.dimensions = match *shape {
            _ if shape.contains(&0) => {
                return Err(self.invalid(format_args!("its array has the shape {shape:?}, and so no values")));
            }
            [rows] => [rows, 1],
            [rows, columns] => [rows, columns],
            _ => {
                return Err(self.invalid(format_args!(
                    "its array has the shape {shape:?}, and a table has one or two dimensions"
                )));
            }
        };
        Ok(())
    }

    fn not_floats(&self, dtype: impl std::fmt::Debug) -> Error {
        self.invalid(format_args!("its array holds {dtype:?}, and not floats of 16, 32 or 64 bits"))
    }

    /// Refuses what npyz cannot take: it allocates the length that a header claims, needs exponential time for nested
    /// brackets, and multiplies the dimensions unchecked.
    fn screen_npy(&self, bytes: u64) -> Result<()> {
        let cut_short = |_| self.corrupt(format_args!("it ends inside its header, after {bytes} bytes"));
        let mut start = [0; 12];
        self.file.read_exact_at(&mut start, 0).map_err(cut_short)?;
        let (offset, length) = match start {
            [.., 1, _, a, b, _, _] => (10, u32::from_le_bytes([a, b, 0, 0])),
            [.., a, b, c, d] => (12, u32::from_le_bytes([a, b, c, d])),
        };
        if u64::from(length) > MAX_NPY_HEADER_BYTES {
            return Err(self
                .corrupt(format_args!("its header claims {length} bytes, too many for an array of floats")));
        }
        let mut text = vec![0; length as usize];
        self.file.read_exact_at(&mut text, offset).map_err(cut_short)?;
        let text = String::from_utf8_lossy(&text);
        if text.matches(['{', '(', '[']).count() > 3 {
            return Err(self.not_floats("records"));
        }
        text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
            .filter(|word| word.starts_with(|letter: char| letter.is_ascii_digit()))
            .try_fold(1_u64, |product, word| product.checked_mul(word.parse::<u64>().ok()?.max(2)))
            .map(drop)
            .ok_or_else(|| {
                self.corrupt(format_args!("its header has an impossible shape: {:.200}", text.trim()))
            })
    }

    /// Returns where the data ends.
    fn read_npy(&mut self, bytes: u64, wanted: Option<&str>) -> Result<u64> {
        if let Some(name) = wanted {
            return Err(
                self.invalid(format_args!("it has no tensor {name:?}; a .npy file has one array, unnamed"))
            );
        }
        self.screen_npy(bytes)?;
        let header = self
            .file
            .rewind()
            .and_then(|()| NpyHeader::from_reader(&self.file))
            .map_err(|cause| self.corrupt(cause))?;
        let descriptor =
            if let DType::Plain(plain) = header.dtype() { plain.to_string() } else { "records".into() };
        let dtype = match &descriptor[1..] {
            "f2" => Dtype::F16,
            "f4" => Dtype::F32,
            "f8" => Dtype::F64,
            _ => return Err(self.not_floats(descriptor)),
        };
        self.set_dimensions(&Vec::from_iter(header.shape().iter().map(|len| *len as usize)))?;
        let offset = self.file.stream_position().map_err(|cause| self.corrupt(cause))?;
        self.values = Array {
            offset,
            dtype,
            is_big_endian: descriptor.starts_with('>'),
            is_by_columns: header.order() == Order::Fortran,
        };
        Ok(offset.saturating_add(
            self.dimensions
                .iter()
                .fold(dtype.bitsize() as u64 / 8, |bytes, len| bytes.saturating_mul(*len as u64)),
        ))
    }

    /// Returns where the data ends.
    fn read_safetensors(&mut self, length: u64, bytes: u64, wanted: Option<&str>) -> Result<u64> {
        if length > MAX_HEADER_BYTES.min(bytes.saturating_sub(8)) {
            return Err(
                self.corrupt(format_args!("its header claims {length} bytes, and the file has {bytes}"))
            );
        }
        let header = self.file.rewind().and_then(|()| tensors::read_header(&self.file));
        let header = header.map_err(|cause| self.corrupt(cause))?;
        let is_checkpoint = tensors::has_version(&header, VERSION_KEY, VERSION, &self.path)?;
        let metadata = header.metadata().as_ref().filter(|_| is_checkpoint);

        let mut names = header.offset_keys();
        names.sort_unstable();
        let name = wanted.or(metadata.map(|_| VALUES)).or(if let [only] = &names[..] {
            Some(only.as_str())
        } else {
            None
        });
        let Some(info) = name.and_then(|name| header.info(name)) else {
            let (count, shown) = (names.len(), &names[..names.len().min(20)]);
            return Err(self.invalid(match name {
                _ if count == 0 => "it has no tensors".into(),
                Some(name) => format!("it has no tensor {name:?}; its {count} include {shown:?}"),
                None => format!("name one of its {count} tensors, such as {shown:?}"),
            }));
        };
        if ![Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64].contains(&info.dtype) {
            return Err(self.not_floats(info.dtype));
        }
        self.set_dimensions(&info.shape)?;
        let array = |info: &TensorInfo| Array {
            offset: (8 + length).saturating_add(info.data_offsets.0 as u64),
            dtype: info.dtype,
            ..self.values
        };
        let values = array(info);
        if let Some(metadata) = metadata.filter(|_| name == Some(VALUES)) {
            let saved = checkpoint::parse(metadata)
                .ok_or_else(|| self.corrupt("its optimizer's settings cannot be read"))?;
            let shape = [self.dimensions[0], saved.0.state_columns(self.dimensions[1].min(1 << 32))];
            let state = header.info(STATE).filter(|info| info.shape == shape && info.dtype == Dtype::F32);
            if state.is_none() && shape[1] > 0 {
                return Err(self.corrupt(format_args!("it lacks the tensor {STATE:?} of shape {shape:?}")));
            }
            (self.state, self.optimizer) = (state.map(array), Some(saved));
        }
        self.values = values;
        Ok((8 + length).saturating_add(header.data_len() as u64))
    }

    /// Fills `into` with an array's numbers from the `start`th on, as the file orders them.
    fn read(&self, array: &Array, start: usize, into: &mut [f32]) -> Result<()> {
        let size = array.dtype.bitsize() / 8;
        let read = |bytes: &mut [u8]| {
            let read = self.file.read_exact_at(bytes, array.offset + (start * size) as u64);
            if array.is_big_endian {
                bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
            }
            read.map_err(|cause| Error::io(format!("read {:?}", self.path), cause))
        };
        if array.dtype == Dtype::F32 {
            return read(into.as_mut_bytes());
        }
        let mut bytes = vec![0; into.len() * size];
        read(&mut bytes)?;
        for (value, bytes) in into.iter_mut().zip(bytes.chunks_exact(size)) {
            *value = match (array.dtype, bytes.first_chunk()) {
                (_, Some(bytes)) => f64::from_le_bytes(*bytes) as f32,
                (Dtype::F16, _) => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
                _ => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            };
        }
        Ok(())
    }

    pub fn fill(&self, table: &mut Table, with_state: bool) -> Result<()> {
        let [rows, columns] = self.dimensions;
        let (mut batch, mut column) = (Vec::new(), Vec::new());
        // A file in column order takes a read for each column of a batch, so those are 256 rows at least.
        for run in batches(rows, if self.values.is_by_columns { columns.min(256) } else { columns }) {
            let (first, count) = (run.start, run.len());
            batch.resize(count * columns, 0.0);
            if self.values.is_by_columns {
                column.resize(count, 0.0);
                for index in 0..columns {
                    self.read(&self.values, index * rows + first, &mut column)?;
                    batch[index..]
                        .iter_mut()
                        .step_by(columns)
                        .zip(&column)
                        .for_each(|(into, value)| *into = *value);
                }
            } else {
                self.read(&self.values, first * columns, &mut batch)?;
            }
            // A checkpoint loads as it was saved, even if its model had diverged.
            if self.optimizer.is_none() && !table.kernels.max_abs(&batch).is_finite() {
                let row = first + batch.iter().position(|value| !value.is_finite()).unwrap_or(0) / columns;
                return Err(self.invalid(format_args!(
                    "row {row} has a value that is NaN, infinite or too large for f32"
                )));
            }
            table.write_rows(first as u32, &batch)?;
        }
        if let (Some(state), Some(shared)) = (self.state.filter(|_| with_state), &mut table.shared) {
            for floats in batches(rows * shared.layout.store.state_columns, 1) {
                batch.resize(floats.len(), 0.0);
                self.read(&state, floats.start, &mut batch)?;
                shared.store.states().store_atomically(floats.start, &batch);
            }
        }
        Ok(())
    }
}
