//! Lets an interpreter end a wait, as on Ctrl-C, and leaves the handle usable.

use std::cell::Cell;
use std::rc::Rc;

use crate::{Error, Result};

type Check = Rc<dyn Fn(bool) -> bool>;

thread_local!(static CHECK: Cell<Option<Check>> = const { Cell::new(None) });

/// Runs `call`. Its waits ask `is_interrupted` before each sleep, and fail with [`Error::Cancelled`] if so. After a
/// signal, after a sleep that timed out, and every 16 ms while awake, the argument is true, for checks that cost more.
#[cfg(feature = "binding")]
pub fn interruptible<T>(is_interrupted: impl Fn(bool) -> bool + 'static, call: impl FnOnce() -> T) -> T {
    struct Restore(Option<Check>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CHECK.set(self.0.take());
        }
    }
    let _outer = Restore(CHECK.replace(Some(Rc::new(is_interrupted))));
    call()
}

pub(crate) fn check(is_probe: bool) -> Result<()> {
    let check = CHECK.take();
    CHECK.set(check.clone());
    if check.is_some_and(|check| check(is_probe)) { Err(Error::Cancelled) } else { Ok(()) }
}

/// Whether this thread is inside [`interruptible`].
pub(super) fn is_possible() -> bool {
    let check = CHECK.take();
    let is_set = check.is_some();
    CHECK.set(check);
    is_set
}
