//! Reads a table's first values from a safetensors or `.npy` file.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use npyz::{DType, NpyHeader, Order};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use zerocopy::IntoBytes;

use super::TableSpec;
use super::manifest::{Manifest, PLAIN_VERSION, Part, VERSION, VERSION_KEY};
use crate::files::tensors::{self, MAX_HEADER_BYTES};
use crate::{Error, Result};

/// NumPy writes about 120 for an array of floats.
const MAX_NPY_HEADER_BYTES: u64 = 4096;

/// Where one array's numbers lie in the file, and how they are written.
#[derive(Clone, Copy)]
pub(super) struct Array {
    offset: u64,
    dtype: Dtype,
    is_big_endian: bool,
    pub is_by_columns: bool,
}

/// One table in the file.
pub(super) struct Stored {
    pub spec: TableSpec,
    /// Its rows in the file, which a keyed table's capacity may exceed.
    pub rows: usize,
    /// By [`Part`].
    pub parts: [Option<Array>; 4],
}

pub(super) struct Source {
    path: PathBuf,
    file: File,
    pub tables: Vec<Stored>,
    /// Only a checkpoint has one.
    pub manifest: Option<Manifest>,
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
        let mut source = Self { path: path.into(), file, tables: Vec::new(), manifest: None };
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

    pub fn invalid(&self, why: impl Display) -> Error {
        Error::Invalid(format!("cannot load {:?}: {why}", self.path))
    }

    pub fn corrupt(&self, what: impl Display) -> Error {
        Error::corrupt(format!(
            "{:?} is damaged: {}",
            self.path,
            what.to_string().replace(char::is_control, " ")
        ))
    }

    /// Takes one array as the only table.
    fn take(&mut self, shape: &[usize], values: Array) -> Result<()> {
        let [rows, columns] = match *shape {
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
        let mut parts = [None; 4];
        parts[Part::Weight as usize] = Some(values);
        self.tables = vec![Stored { spec: TableSpec::new(rows, columns), rows, parts }];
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
        let offset = self.file.stream_position().map_err(|cause| self.corrupt(cause))?;
        let (is_big_endian, is_by_columns) = (descriptor.starts_with('>'), header.order() == Order::Fortran);
        let shape = Vec::from_iter(header.shape().iter().map(|len| *len as usize));
        self.take(&shape, Array { offset, dtype, is_big_endian, is_by_columns })?;
        let data =
            header.shape().iter().fold(dtype.bitsize() as u64 / 8, |bytes, len| bytes.saturating_mul(*len));
        Ok(offset.saturating_add(data))
    }

    /// Returns where the data ends.
    fn read_safetensors(&mut self, length: u64, bytes: u64, wanted: Option<&str>) -> Result<u64> {
        if length > MAX_HEADER_BYTES.min(bytes.saturating_sub(8)) {
            return Err(
                self.corrupt(format_args!("its header claims {length} bytes, and the file has {bytes}"))
            );
        }
        let head = self.file.rewind().and_then(|()| tensors::read_header(&self.file));
        let head = head.map_err(|cause| self.corrupt(cause))?;
        let (header, end) = (&head.0, (8 + length).saturating_add(head.0.data_len() as u64));
        let is_plain = tensors::note(header, VERSION_KEY) == Some(PLAIN_VERSION);
        let is_checkpoint = is_plain || tensors::has_version(header, VERSION_KEY, VERSION, &self.path)?;
        let array = |info: &TensorInfo| Array {
            offset: (8 + length).saturating_add(info.data_offsets.0 as u64),
            dtype: info.dtype,
            is_big_endian: false,
            is_by_columns: false,
        };
        let weight = Part::Weight.name("");
        let is_whole =
            is_checkpoint && wanted.is_none_or(|name| name == weight && header.info(name).is_some());
        if is_plain || !is_whole {
            let info = self.choose(header, wanted.or(is_whole.then_some(&weight)))?;
            self.take(&info.shape, array(info))?;
        }
        if let Some(notes) = header.metadata().as_ref().filter(|_| is_whole) {
            let manifest = Manifest::parse(notes, self.tables.first().map(|plain| plain.spec.clone()));
            let manifest = manifest.ok_or_else(|| self.corrupt("its optimizer's settings cannot be read"))?;
            let stored = |(spec, _): &(TableSpec, u64)| {
                let keys = header.info(&Part::Keys.name(&spec.name)).filter(|_| spec.is_keyed);
                let rows = keys.and_then(|keys| keys.shape.first().copied()).unwrap_or(spec.rows);
                let mut parts = self.tables.first().map_or([None; 4], |plain| plain.parts);
                for (part, found) in
                    Part::ALL.into_iter().zip(&mut parts).filter(|(_, found)| found.is_none())
                {
                    let Some((dtype, shape)) = part.form(spec, rows, manifest.optimizer) else { continue };
                    let name = part.name(&spec.name);
                    let info = header.info(&name).filter(|info| info.shape == shape && info.dtype == dtype);
                    let lack =
                        || self.corrupt(format_args!("it lacks the tensor {name:?} of shape {shape:?}"));
                    *found = Some(array(info.ok_or_else(lack)?));
                }
                // Several shards hold a few more keys than the capacity.
                Ok(Stored { spec: TableSpec { rows: spec.rows.max(rows), ..spec.clone() }, rows, parts })
            };
            self.tables = manifest.tables.iter().map(stored).collect::<Result<_>>()?;
            self.manifest = Some(manifest);
        }
        // Last, since it takes the longest and says the least.
        if end == bytes {
            tensors::verify(&head, &self.file).map_err(|cause| self.corrupt(cause))?;
        }
        Ok(end)
    }

    /// The tensor of this name, or else the only one.
    fn choose<'h>(&self, header: &'h Metadata, wanted: Option<&str>) -> Result<&'h TensorInfo> {
        let mut names = header.offset_keys();
        names.retain(|name| name != tensors::CHECKSUM.0);
        names.sort_unstable();
        let name = wanted.or(if let [only] = &names[..] { Some(only.as_str()) } else { None });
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
        Ok(info)
    }

    /// Fills `bytes` with an array's elements from the `start`th on, in little-endian order.
    pub fn read_bytes(&self, array: &Array, start: usize, bytes: &mut [u8]) -> Result<()> {
        let size = array.dtype.bitsize() / 8;
        let read = self.file.read_exact_at(bytes, array.offset + (start * size) as u64);
        if array.is_big_endian {
            bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        read.map_err(|cause| Error::io(format!("read {:?}", self.path), cause))
    }

    /// Fills `into` with an array's numbers from the `start`th on, as the file orders them.
    pub fn read(&self, array: &Array, start: usize, into: &mut [f32]) -> Result<()> {
        let (size, read) =
            (array.dtype.bitsize() / 8, |bytes: &mut [u8]| self.read_bytes(array, start, bytes));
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
}
