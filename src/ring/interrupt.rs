//! Lets an interpreter end a wait, as on Ctrl-C, and leaves the handle usable.

use std::cell::Cell;
use std::rc::Rc;

use crate::{Error, Result};

type Check = Rc<dyn Fn() -> bool>;

thread_local!(static CHECK: Cell<Option<Check>> = const { Cell::new(None) });

/// Runs `call`. Each of its long waits asks `is_interrupted` every 16 ms, and then fails with [`Error::Cancelled`].
#[cfg(feature = "binding")]
pub fn interruptible<T>(is_interrupted: impl Fn() -> bool + 'static, call: impl FnOnce() -> T) -> T {
    struct Restore(Option<Check>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CHECK.set(self.0.take());
        }
    }
    let _outer = Restore(CHECK.replace(Some(Rc::new(is_interrupted))));
    call()
}

pub(crate) fn check() -> Result<()> {
    let check = CHECK.take();
    CHECK.set(check.clone());
    if check.is_some_and(|check| check()) { Err(Error::Cancelled) } else { Ok(()) }
}
