//! A group's collectives.

use std::ffi::{c_char, c_void};

use ringshard::Message;
use ringshard::group::{Deal, Group, GroupBuilder, Reduction, bf16, f16};

use crate::arguments::{Out, close, handle, input, open, output};
use crate::cancel::{canceller_of, rs_canceller};
use crate::error::{Result, guard, invalid, rs_status};
use crate::options::{Options, RS_GROUP_ACCESS, rs_options, with};
use crate::types::{required, rs_type};

pub const RS_SUM: u32 = 1;
pub const RS_PRODUCT: u32 = 2;
pub const RS_MIN: u32 = 3;
pub const RS_MAX: u32 = 4;
pub const RS_MEAN: u32 = 5;
/// The lowest rank that is free.
pub const RS_ANY_RANK: i32 = -1;

/// A rank of a group. All ranks call the same collectives in the same order. `type` is that of a number, counts are in numbers, and
/// an input must not overlap an output. After RS_PEER_DIED, the rest call rs_regroup and go on.
pub struct rs_group(Group);

fn reduction(code: u32) -> Result<Reduction> {
    Ok(match code {
        RS_SUM => Reduction::Sum,
        RS_PRODUCT => Reduction::Product,
        RS_MIN => Reduction::Min,
        RS_MAX => Reduction::Max,
        RS_MEAN => Reduction::Mean,
        _ => return Err(invalid(format!("{code} is no reduction"))),
    })
}

/// Runs a collective with `$group` as the `Group` and `T` as the number that `$of` describes.
macro_rules! collective {
    ($group:ident, $of:ident, $body:expr) => {
        collective!($group, $of, $body; u8 i8 u16 i16 u32 i32 u64 i64 f32 f64 f16 bf16)
    };
    ($group:ident, $of:ident, $body:expr; $($number:ty)*) => {
        guard(|| {
            // SAFETY: the contract.
            let ($group, of) = unsafe { (&mut handle($group, "group")?.0, required($of)?.of) };
            $(if of.id() == <$number>::TYPE.id() {
                type T = $number;
                // SAFETY: the contract, by which each array has as many numbers of this type as its count says.
                return unsafe { $body }.map_err(Into::into);
            })*
            Err(invalid(format!("a collective takes numbers, and {of} is none\n  send its bytes, as uint8_t")))
        })
    };
}

unsafe fn both<'a, T>(
    from: *const c_void,
    from_count: usize,
    to: *mut c_void,
    to_count: usize,
) -> Result<(&'a [T], &'a mut [T])> {
    let end = |start: usize, count: usize| start.saturating_add(count.saturating_mul(size_of::<T>()));
    if from.addr().max(to.addr()) < end(from.addr(), from_count).min(end(to.addr(), to_count)) {
        return Err(invalid("`input` and `output` overlap"));
    }
    // SAFETY: the contract, and they are apart.
    unsafe { Ok((input(from.cast(), from_count, "input")?, output(to.cast(), to_count, "output")?)) }
}

/// Joins a group of 1 to 256 ranks, and returns when all have. With a null `name`, the name, size and rank are those that
/// `ringshard run` or torchrun has put into the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_group_open(
    name: *const c_char,
    size: usize,
    rank: i32,
    options: *const rs_options,
    out: *mut *mut rs_group,
) -> rs_status {
    let make = || {
        // SAFETY: the contract.
        let options = unsafe { Options::new(if name.is_null() { c"".as_ptr() } else { name }, options) }?;
        let (builder, size) = match name.is_null() {
            true => GroupBuilder::from_env()?,
            false => (
                with(
                    Group::named(options.name),
                    (rank > RS_ANY_RANK).then_some(rank as usize),
                    GroupBuilder::rank,
                ),
                size,
            ),
        };
        let builder =
            with(with(builder, options.dir, GroupBuilder::dir), options.capacity, GroupBuilder::capacity);
        let builder = with(builder, options.timeout, GroupBuilder::timeout);
        Ok(rs_group(builder.wait(options.wait()).group_access(options.has(RS_GROUP_ACCESS)).join(size)?))
    };
    // SAFETY: the contract.
    unsafe { open(out, make) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_group_close(group: *mut rs_group) {
    // SAFETY: the contract.
    unsafe { close(group) }
}

/// This member's rank and the number of ranks, which rs_regroup changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_group_place(
    group: *mut rs_group,
    rank: *mut usize,
    size: *mut usize,
) -> rs_status {
    guard(|| {
        // SAFETY: the contract.
        let (group, rank, size) =
            unsafe { (&handle(group, "group")?.0, Out::new(rank, "rank")?, Out::new(size, "size")?) };
        rank.set(group.rank()).and(size.set(group.size()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_barrier(group: *mut rs_group) -> rs_status {
    // SAFETY: the contract.
    guard(|| Ok(unsafe { handle(group, "group") }?.0.barrier()?))
}

/// Copies the root's `data` over every other rank's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_broadcast(
    group: *mut rs_group,
    root: usize,
    r#type: *mut rs_type,
    data: *mut c_void,
    count: usize,
) -> rs_status {
    collective!(group, r#type, group.broadcast(root, output(data.cast::<T>(), count, "data")?))
}

/// Replaces every rank's `data` with the combination of all. `how` is RS_SUM or the like.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_all_reduce(
    group: *mut rs_group,
    how: u32,
    r#type: *mut rs_type,
    data: *mut c_void,
    count: usize,
) -> rs_status {
    collective!(group, r#type, group.all_reduce(output(data.cast::<T>(), count, "data")?, reduction(how)?))
}

/// As rs_all_reduce, for the root's `data` alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_reduce(
    group: *mut rs_group,
    root: usize,
    how: u32,
    r#type: *mut rs_type,
    data: *mut c_void,
    count: usize,
) -> rs_status {
    collective!(group, r#type, group.reduce(root, output(data.cast::<T>(), count, "data")?, reduction(how)?))
}

/// Combines every rank's `input`, and gives each its part. The first `input_count % size` ranks get one number more than the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_reduce_scatter(
    group: *mut rs_group,
    how: u32,
    r#type: *mut rs_type,
    input: *const c_void,
    input_count: usize,
    output: *mut c_void,
    output_count: usize,
) -> rs_status {
    collective!(group, r#type, {
        let (input, output) = both::<T>(input, input_count, output, output_count)?;
        group.reduce_scatter(input, output, reduction(how)?)
    })
}

/// Puts every rank's `input` into the root's `output`, by rank. The others' may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_gather(
    group: *mut rs_group,
    root: usize,
    r#type: *mut rs_type,
    input: *const c_void,
    input_count: usize,
    output: *mut c_void,
    output_count: usize,
) -> rs_status {
    collective!(group, r#type, {
        let (input, output) =
            both::<T>(input, input_count, output, if group.rank() == root { output_count } else { 0 })?;
        group.gather(root, input, output)
    })
}

/// Puts every rank's `input` into every rank's `output`, by rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_all_gather(
    group: *mut rs_group,
    r#type: *mut rs_type,
    input: *const c_void,
    input_count: usize,
    output: *mut c_void,
    output_count: usize,
) -> rs_status {
    collective!(group, r#type, {
        let (input, output) = both::<T>(input, input_count, output, output_count)?;
        group.all_gather(input, output)
    })
}

/// Cuts `input` into equal parts, one for each rank, and puts the parts for this rank into `output`, by rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_all_to_all(
    group: *mut rs_group,
    r#type: *mut rs_type,
    input: *const c_void,
    input_count: usize,
    output: *mut c_void,
    output_count: usize,
) -> rs_status {
    collective!(group, r#type, {
        let (input, output) = both::<T>(input, input_count, output, output_count)?;
        group.all_to_all(input, output)
    })
}

/// Splits the root's `data` evenly among all ranks; the others' may be null. This rank's part is valid until the group's next call,
/// and on the root may lie in `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_scatter(
    group: *mut rs_group,
    root: usize,
    r#type: *mut rs_type,
    data: *const c_void,
    count: usize,
    part: *mut *const c_void,
    part_count: *mut usize,
) -> rs_status {
    collective!(group, r#type, {
        let (part, part_count) = (Out::new(part, "part")?, Out::new(part_count, "part_count")?);
        let count = if group.rank() == root { count } else { 0 };
        let own = group.scatter(root, input(data.cast::<T>(), count, "data")?, &Deal::by_rank())?;
        part.set(own.as_ptr().cast()).and(part_count.set(own.len()))
    })
}

/// Sends to one rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_group_send(
    group: *mut rs_group,
    to: usize,
    r#type: *mut rs_type,
    data: *const c_void,
    count: usize,
) -> rs_status {
    collective!(group, r#type, group.send(to, input(data.cast::<T>(), count, "data")?))
}

/// Receives exactly `count` numbers from one rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_group_recv(
    group: *mut rs_group,
    from: usize,
    r#type: *mut rs_type,
    data: *mut c_void,
    count: usize,
) -> rs_status {
    collective!(group, r#type, group.recv(from, output(data.cast::<T>(), count, "data")?))
}

/// Goes on without the ranks that have died or left. Every other rank calls it, and then repeats the collective that failed, with its
/// data written anew.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_regroup(group: *mut rs_group) -> rs_status {
    // SAFETY: the contract.
    guard(|| Ok(unsafe { handle(group, "group") }?.0.regroup().map(drop)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rs_group_canceller(group: *mut rs_group, out: *mut *mut rs_canceller) -> rs_status {
    // SAFETY: the contract.
    unsafe { canceller_of(group, out, |group| Ok(group.0.canceller())) }
}
