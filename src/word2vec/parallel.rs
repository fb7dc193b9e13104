//! Spreading the trainer's own work over the cores. No result depends on their number.

use std::sync::{LazyLock, Mutex};
use std::thread;

/// Beyond this, starting a thread costs more than its share of a batch.
const MAX_THREADS: usize = 16;
const ITEMS_PER_THREAD: usize = 8;

pub(super) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn threads() -> usize {
    static THREADS: LazyLock<usize> = LazyLock::new(|| cores().min(MAX_THREADS));
    *THREADS
}

/// How many items of some hundred microseconds each make a good batch.
pub(super) fn batch_len() -> usize {
    threads() * ITEMS_PER_THREAD
}

/// Calls `work` on each item, with its index. This thread first does `meanwhile`, and then helps.
pub(super) fn each<T: Send, R>(
    items: &mut [T],
    work: impl Fn(usize, &mut T) + Sync,
    meanwhile: impl FnOnce() -> R,
) -> R {
    let helpers = threads().min(items.len()).saturating_sub(1);
    let items = Mutex::new(items.iter_mut().enumerate());
    let next = || items.lock().expect("taking an item does not panic").next();
    let drain = || std::iter::from_fn(next).for_each(|(index, item)| work(index, item));
    thread::scope(|scope| {
        // If a thread cannot be had, the others do its share.
        (0..helpers).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, drain)));
        let result = meanwhile();
        drain();
        result
    })
}

/// Fills `count` buffers with `make`, and hands them to `take` in order, on this thread.
pub(super) fn in_order<T: Send, E>(
    count: usize,
    make: impl Fn(usize, &mut Vec<T>) + Sync,
    mut take: impl FnMut(usize, &[T]) -> Result<(), E>,
) -> Result<(), E> {
    let (mut making, mut made) = (Vec::<Vec<T>>::new(), Vec::<Vec<T>>::new());
    for first in (0..count + batch_len()).step_by(batch_len()) {
        making.resize_with(count.saturating_sub(first).min(batch_len()), Vec::new);
        making.iter_mut().for_each(Vec::clear);
        let take_made = || {
            made.iter().enumerate().try_for_each(|(index, buffer)| take(first - batch_len() + index, buffer))
        };
        each(&mut making, |index, buffer| make(first + index, buffer), take_made)?;
        std::mem::swap(&mut making, &mut made);
    }
    Ok(())
}

#[cfg(test)]
#[test]
fn buffers_are_taken_in_order_until_an_error() {
    for count in [0, 1, batch_len(), 3 * batch_len() + 1] {
        let mut taken = Vec::new();
        let take = |index, buffer: &[usize]| {
            taken.extend_from_slice(buffer);
            if index + 1 == count { Err(index) } else { Ok(()) }
        };
        assert_eq!(in_order(count, |index, buffer| buffer.push(index), take).err(), count.checked_sub(1));
        assert!(taken.into_iter().eq(0..count));
    }
}
