//! Loads tables from files as NumPy and safetensors write them, and from files that must be refused.

#![cfg(feature = "shard")]

mod common;

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use ringshard::shard::{Optimizer, Table};
use ringshard::{Error, Result};
use zerocopy::IntoBytes;

/// Each is exact in every type of float.
const VALUES: [f32; 6] = [-1.5, 0.0, 0.25, 1.0, 3.0, 96.0];

fn npy_of_version(version: u8, descriptor: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descriptor}, 'fortran_order': {fortran}, 'shape': {shape}, }}  \n");
    let length = &header.len().to_le_bytes()[..if version == 1 { 2 } else { 4 }];
    [b"\x93NUMPY", &[version, 0][..], length, header.as_bytes(), data].concat()
}

fn npy(dtype: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    npy_of_version(1, &format!("'{dtype}'"), "False", shape, data)
}

/// Each tensor is a name, a type, a shape and its data.
fn safetensors(tensors: &[(&str, &str, &str, &[u8])]) -> Vec<u8> {
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        entries.push(format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets:?}}}"#));
        data.extend_from_slice(bytes);
    }
    let header = format!("{{{}}}", entries.join(","));
    [&header.len().to_le_bytes(), header.as_bytes(), &data].concat()
}

/// The table's columns, and all its values.
fn load_path(path: &Path, tensor: Option<&str>) -> Result<(usize, Vec<f32>)> {
    let folder = common::folder();
    let builder = Table::named("loaded").dir(folder.path()).shards(2).max_workers(1);
    let loaded = tensor.into_iter().fold(builder, |builder, name| builder.tensor(name)).load(path);
    assert_eq!(common::files_in(folder.path()), usize::from(loaded.is_ok()));
    let table = loaded?;
    Ok((table.columns(), (0..table.rows() as u32).flat_map(|row| table.racy_view(row).unwrap()).collect()))
}

fn load(file: &[u8], tensor: Option<&str>) -> Result<(usize, Vec<f32>)> {
    let folder = common::folder();
    let path = folder.path().join("file");
    fs::write(&path, file).unwrap();
    load_path(&path, tensor)
}

#[track_caller]
fn assert_refused(file: &[u8], tensor: Option<&str>, reason: &str) {
    let message = load(file, tensor).unwrap_err().to_string();
    assert!(message.contains(reason) && message.contains("/file\""), "{message}");
}

fn checkpoint() -> Vec<u8> {
    let folder = common::folder();
    let table =
        Table::named("saved").dir(folder.path()).optimizer(Optimizer::adam(0.1)).create(2, 3).unwrap();
    table.write_rows(0, &VALUES).unwrap();
    table.save(folder.path().join("file")).unwrap();
    fs::read(folder.path().join("file")).unwrap()
}

fn replaced(file: &[u8], old: &str, new: &str) -> Vec<u8> {
    let at = file.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    [&file[..at], new.as_bytes(), &file[at + old.len()..]].concat()
}

#[test]
fn floats_of_every_width_and_byte_order_load() {
    let halves = VALUES.map(|value| f16::from_f32(value).to_bits());
    let brains = VALUES.map(|value| bf16::from_f32(value).to_bits());
    let doubles = VALUES.map(f64::from);
    let mut files = vec![safetensors(&[("w", "BF16", "[2,3]", brains.as_bytes())])];
    for (size, data) in [(2, halves.as_bytes()), (4, VALUES.as_bytes()), (8, doubles.as_bytes())] {
        let swapped = Vec::from_iter(data.chunks(size).flat_map(|value| value.iter().rev().copied()));
        files.push(npy(&format!("<f{size}"), "(2, 3)", data));
        files.push(npy(&format!(">f{size}"), "(2, 3)", &swapped));
        files.push(safetensors(&[("w", &format!("F{}", 8 * size), "[2,3]", data)]));
    }
    files
        .extend([2, 3].map(|version| npy_of_version(version, "'<f4'", "False", "(2, 3)", VALUES.as_bytes())));
    for file in files {
        assert_eq!(load(&file, None).unwrap(), (3, VALUES.into()), "{}", file.escape_ascii());
    }
}

#[test]
fn arrays_of_several_batches_load_in_c_and_in_fortran_order() {
    let by_rows = Vec::from_iter((0..700 * 301).map(|at| at as f32));
    let by_columns = Vec::from_iter((0..700 * 301).map(|at| by_rows[at % 700 * 301 + at / 700]));
    for (fortran, data) in [("False", &by_rows), ("True", &by_columns)] {
        let file = npy_of_version(1, "'<f4'", fortran, "(700, 301)", data.as_bytes());
        assert!(load(&file, None).unwrap() == (301, by_rows.clone()), "fortran_order: {fortran}");
    }
}

#[test]
fn one_dimension_is_one_column() {
    for file in
        [npy("<f4", "(6,)", VALUES.as_bytes()), safetensors(&[("w", "F32", "[6]", VALUES.as_bytes())])]
    {
        assert_eq!(load(&file, None).unwrap(), (1, VALUES.into()));
    }
}

#[test]
fn one_of_several_tensors_must_be_named() {
    let file =
        safetensors(&[("steps", "I64", "[1]", &[1; 8]), ("embedding", "F32", "[3,2]", VALUES.as_bytes())]);
    assert_eq!(load(&file, Some("embedding")).unwrap(), (2, VALUES.into()));
    assert_refused(&file, None, r#"one of its 2 tensors, such as ["embedding", "steps"]"#);
    assert_refused(&file, Some("weight"), r#"no tensor "weight""#);
    assert_refused(&file, Some("steps"), "I64");
    assert_refused(&npy("<f4", "(6,)", VALUES.as_bytes()), Some("weight"), r#"no tensor "weight""#);
}

#[test]
fn what_is_no_table_is_refused_with_the_reason() {
    let data = VALUES.as_bytes();
    for (file, reason) in [
        (Vec::new(), "it is empty"),
        (b"1.0,2.0\n3.0,4.0\n".into(), "neither"),
        (b"PK\x03\x04\x2d\0\0\0\0\0".into(), ".npz"),
        (npy("<i4", "(2, 3)", data), "<i4"),
        (npy("<c8", "(3,)", data), "<c8"),
        (npy_of_version(1, "[('a', '<f4')]", "False", "(6,)", data), "records"),
        (npy("<f4", "()", &data[..4]), "shape []"),
        (npy("<f4", "(1, 2, 3)", data), "shape [1, 2, 3]"),
        (npy("<f4", "(0, 3)", &[]), "no values"),
        (npy("<f4", "(2, 1)", [0.0, f32::NAN].as_bytes()), "row 1"),
        (npy("<f8", "(2, 1)", [0.0, 1e300_f64].as_bytes()), "row 1"),
        (safetensors(&[]), "no tensors"),
    ] {
        assert_refused(&file, None, reason);
    }
}

#[test]
fn a_header_that_lies_is_refused_before_it_is_acted_on() {
    let data = VALUES.as_bytes();
    for (file, reason) in [
        (b"\x93NUMPY\x02\0\xff\xff\xff\xff{}".into(), "claims 4294967295 bytes"),
        (b"\xff\xff\xff\xff\xff\xff\xff\xff{}".into(), "claims 18446744073709551615 bytes"),
        (npy("<f4", "(4000000000, 65536)", data), "should be"),
        (npy("<f4", "(4294967296, 4294967296)", data), "impossible shape"),
        (npy("<f4", "(0x100000000, 0x100000000)", data), "impossible shape"),
        (npy("<f4", &("[".repeat(20) + &"]".repeat(20)), data), "not floats"),
        (safetensors(&[("w", "F32", "[4000000000,65536]", data)]), "damaged"),
        (safetensors(&[("w", "F32", "[4294967296,4294967296]", data)]), "damaged"),
    ] {
        assert_refused(&file, None, reason);
    }
}

#[test]
fn a_file_of_the_wrong_length_is_refused() {
    for file in [npy("<f4", "(2, 3)", VALUES.as_bytes()), checkpoint()] {
        assert_eq!(load(&file, None).unwrap(), (3, VALUES.into()));
        for length in 9..file.len() {
            assert_refused(&file[..length], None, "damaged");
        }
        assert_refused(&file.repeat(2), None, &format!("should be {} bytes", file.len()));
    }
}

#[test]
fn a_pipe_is_refused_without_waiting_for_a_writer() {
    let folder = common::folder();
    let path = folder.path().join("pipe");
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let loading = std::thread::spawn(move || load_path(&path, None).unwrap_err().to_string());
    common::wait_until("the pipe is refused", || loading.is_finished());
    assert!(loading.join().unwrap().contains("name a regular file"));
}

#[test]
fn a_checkpoint_of_a_newer_version_is_refused() {
    let file = replaced(&checkpoint(), r#""ringshard.checkpoint":"1""#, r#""ringshard.checkpoint":"9""#);
    assert!(matches!(load(&file, None), Err(Error::Unsupported { .. })));
    assert_refused(&file, None, r#"version "9", and this program reads version 2"#);
}

#[test]
fn a_checkpoint_must_have_its_optimizer_and_state() {
    assert_refused(&replaced(&checkpoint(), "adam", "lion"), None, "optimizer's settings");
    assert_refused(&replaced(&checkpoint(), "optimizer.state", "optimizer.other"), None, "lacks the tensor");
}
