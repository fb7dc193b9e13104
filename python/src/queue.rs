//! `ringshard.Queue`: pickles on a spool.
//!
//! A thread that finds no idle sender or receiver attaches another, so no thread waits for one.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use pyo3::prelude::*;
use ringshard::Error;
use ringshard::binding::{Spool, SpoolReceiver, SpoolSender};

use crate::error::{Raise, closed, invalid};
use crate::item::{Picklers, unpickle};
use crate::process::{CLOSE_TIMEOUT, Close, close_at_exit, forks, lock};
use crate::wait::{AT_ONCE, Flags, LARGE_BYTES, blocking, call_or_wait, seconds};

/// What one process has open. Its mutexes are only locked under the GIL.
struct Attached {
    forks: u64,
    #[allow(clippy::vec_box)]
    senders: Mutex<Vec<Box<SpoolSender>>>,
    #[allow(clippy::vec_box)]
    receivers: Mutex<Vec<Box<SpoolReceiver>>>,
    picklers: Picklers,
    /// Of every receiver that this process has attached.
    slots: Mutex<Vec<usize>>,
    /// Ends `put` and `get`.
    flags: Arc<Flags>,
    spool: Spool,
}

impl Attached {
    /// The caller puts it back.
    fn idle_sender(&self) -> ringshard::Result<Box<SpoolSender>> {
        let sender = lock(&self.senders).pop();
        sender.map_or_else(|| self.spool.sender().map(Box::new), Ok)
    }
}

struct Shared {
    dir: PathBuf,
    name: String,
    /// Nothing once the process is exiting.
    pin: Mutex<Option<File>>,
    attached: Mutex<Option<Arc<Attached>>>,
    /// Ends all calls.
    released: Arc<Flags>,
    spares: Arc<Mutex<Vec<File>>>,
    /// The count of forks in the process that has closed the queue and let go of it.
    let_go: Mutex<Option<u64>>,
}

impl Shared {
    fn attach(self: &Arc<Self>, spool: Spool) -> Arc<Attached> {
        let attached = Arc::new(Attached {
            forks: forks(),
            senders: Mutex::default(),
            receivers: Mutex::default(),
            picklers: Picklers::default(),
            slots: Mutex::default(),
            flags: Arc::default(),
            spool,
        });
        let inherited = lock(&self.attached).replace(attached.clone());
        drop(inherited);
        close_at_exit(Arc::downgrade(self) as Weak<_>);
        attached
    }

    fn release(&self) {
        let taken = (lock(&self.pin).take(), lock(&self.attached).take());
        if taken.0.is_some() {
            drop(taken);
            Spool::remove_if_unused(&self.dir, &self.name);
            let mut leftovers = lock(&LEFTOVERS);
            if leftovers.len() == leftovers.capacity() {
                leftovers.retain(|(dir, name)| dir.join(name).exists());
            }
            leftovers.push((self.dir.clone(), self.name.clone()));
        }
    }
}

static ALL: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

/// A child of root may change its user before it first uses a queue, and could then no longer take a lock on the file.
#[pyfunction]
pub fn prepare_queues_after_fork() {
    for shared in lock(&ALL).iter().filter_map(Weak::upgrade) {
        let attached = lock(&shared.attached).clone().filter(|_| nix::unistd::geteuid().is_root());
        *lock(&shared.spares) =
            attached.iter().flat_map(|one| [one.spool.spare(), one.spool.spare()]).flatten().collect();
    }
}

/// The queues that this process has let go of. A child that held one may since have been terminated.
static LEFTOVERS: Mutex<Vec<(PathBuf, String)>> = Mutex::new(Vec::new());

pub fn remove_leftovers() {
    lock(&LEFTOVERS).drain(..).for_each(|(dir, name)| Spool::remove_if_unused(&dir, &name));
}

impl Close for Shared {
    fn close(&self, py: Python<'_>) {
        self.released.is_closed.store(true, Relaxed);
        lock(&self.attached).iter().for_each(|attached| attached.flags.is_closed.store(true, Relaxed));
        let attached = lock(&self.attached).as_ref().map_or_else(Weak::new, Arc::downgrade);
        let is_idle = || attached.strong_count() <= 1;
        if !is_idle() {
            attached.upgrade().iter().for_each(|attached| attached.spool.nudge());
            py.detach(|| ringshard::binding::retry(CLOSE_TIMEOUT, is_idle));
        }
        self.release();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.release();
    }
}

#[pyclass(frozen, subclass, module = "ringshard._native")]
pub struct Queue(OnceLock<Arc<Shared>>);

impl Queue {
    fn shared(&self) -> PyResult<&Arc<Shared>> {
        let why =
            "this queue was never initialised, or every process let go of it before it was unpickled here";
        self.0.get().map_or_else(|| invalid(why), Ok)
    }

    fn attached(&self) -> PyResult<Arc<Attached>> {
        let shared = self.shared()?;
        let attached = lock(&shared.attached).clone();
        match attached {
            _ if shared.released.is_closed.load(Relaxed) || self.has_let_go() => Err(closed()),
            Some(attached) if attached.forks == forks() => Ok(attached),
            Some(parents) => Ok(shared.attach(parents.spool.inherit(shared.spares.clone()).or_raise()?)),
            None => Ok(shared.attach(Spool::open(&shared.dir, &shared.name).or_raise()?)),
        }
    }

    fn has_let_go(&self) -> bool {
        self.0.get().is_some_and(|shared| *lock(&shared.let_go) == Some(forks()))
    }

    /// For a question that a closed queue answers too. Nothing, if no process has it any more.
    fn spool(&self) -> PyResult<Option<Spool>> {
        if self.has_let_go() {
            return self.shared().map(|shared| Spool::open(&shared.dir, &shared.name).ok());
        }
        Ok(Some(self.attached()?.spool.clone()))
    }

    fn unclosed(&self) -> PyResult<Arc<Attached>> {
        Some(self.attached()?).filter(|attached| !attached.flags.is_closed.load(Relaxed)).ok_or_else(closed)
    }
}

fn truth(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    value.is_truthy()
}

#[pymethods]
impl Queue {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyAny>, _keywords: Option<&Bound<'_, PyAny>>) -> Self {
        Self(OnceLock::new())
    }

    /// Creates the queue if `maxsize` is given, where 0 means no bound, and otherwise opens it.
    fn _open(&self, dir: PathBuf, name: String, maxsize: Option<u64>) -> PyResult<()> {
        let spool = match maxsize {
            Some(most) => Spool::create(&dir, &name, Some(most).filter(|most| *most > 0)),
            None => Spool::open(&dir, &name),
        };
        let spool = spool.or_raise()?;
        let (pin, attached) = (Mutex::new(Some(spool.pin().or_raise()?)), Mutex::default());
        let shared = Arc::new(Shared {
            dir,
            name,
            pin,
            attached,
            released: Arc::default(),
            spares: Arc::default(),
            let_go: Mutex::default(),
        });
        let mut all = lock(&ALL);
        if all.len() == all.capacity() {
            all.retain(|other| other.strong_count() > 0);
        }
        all.push(Arc::downgrade(&shared));
        drop(all);
        shared.attach(spool);
        self.0.set(shared).or_else(|_| invalid("this queue is initialised already"))
    }

    /// Puts a copy of `obj` on the queue. It waits only while the queue holds `maxsize` items, and raises `queue.Full`
    /// after `timeout` seconds, or at once unless `block`.
    #[pyo3(signature = (obj, block = true, timeout = None))]
    fn put(
        &self,
        obj: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = truth)] block: bool,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let (py, timeout) = (obj.py(), if block { seconds(timeout)? } else { AT_ONCE });
        let attached = self.unclosed()?;
        attached.picklers.pickle(obj, |parts| {
            let mut sender = attached.idle_sender().or_raise()?;
            let is_quick = parts.iter().map(|part| part.len()).sum::<usize>() < LARGE_BYTES;
            let sent = call_or_wait(py, &attached.flags, false, is_quick, timeout, |timeout| {
                sender.send(parts, timeout)
            });
            lock(&attached.senders).push(sender);
            sent.or_raise()
        })
    }

    /// Takes the oldest item. Raises `queue.Empty` after `timeout` seconds, or at once unless `block`.
    #[pyo3(signature = (block = true, timeout = None))]
    fn get<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = truth)] block: bool,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let timeout = if block { seconds(timeout)? } else { AT_ONCE };
        let attached = self.unclosed()?;
        let attach =
            || attached.spool.receiver().inspect(|receiver| lock(&attached.slots).push(receiver.slot()));
        let receiver = lock(&attached.receivers).pop();
        let mut receiver = receiver.map_or_else(|| attach().map(Box::new), Ok).or_raise()?;
        let taken = call_or_wait(py, &attached.flags, false, true, timeout, |timeout| receiver.take(timeout));
        let object =
            taken.or_raise().and_then(|()| unpickle(py, receiver.item().ok_or(Error::Empty).or_raise()?));
        lock(&attached.receivers).push(receiver);
        object
    }

    /// How many items are waiting.
    fn qsize(&self) -> PyResult<u64> {
        Ok(self.spool()?.map_or(0, |spool| spool.waiting()))
    }

    /// Whether the queue holds `maxsize` items.
    fn full(&self) -> PyResult<bool> {
        Ok(self.spool()?.is_some_and(|spool| spool.bound().is_some_and(|most| spool.waiting() >= most)))
    }

    /// A queue that this process has not used, or that has work left, may be meant for a process that has yet to open it.
    fn _close(&self, counts_tasks: bool) {
        let (Ok(shared), Ok(attached)) = (self.shared(), self.attached()) else { return };
        attached.flags.is_closed.store(true, Relaxed);
        let ends =
            (std::mem::take(&mut *lock(&attached.senders)), std::mem::take(&mut *lock(&attached.receivers)));
        let is_used = !ends.0.is_empty() || !ends.1.is_empty();
        if is_used && attached.spool.waiting() == 0 && (!counts_tasks || attached.spool.is_finished()) {
            drop((ends, attached));
            *lock(&shared.let_go) = Some(forks());
            lock(&shared.spares).clear();
            shared.release();
        }
    }

    fn _finish(&self) -> PyResult<bool> {
        let slots = self.attached().map(|attached| lock(&attached.slots).clone()).unwrap_or_default();
        Ok(self.spool()?.is_some_and(|spool| spool.finish(&slots)))
    }

    fn _join(&self, py: Python<'_>) -> PyResult<u64> {
        let Some(spool) = self.spool()? else { return Ok(0) };
        // Closing at exit waits for those who hold this.
        let attached = self.attached();
        // The wait shows under a sender, if one can be had.
        let open = attached.iter().find(|one| !one.flags.is_closed.load(Relaxed) && !spool.is_finished());
        let mut sender = open.and_then(|one| one.idle_sender().ok());
        let joined = blocking(py, &self.shared()?.released, false, || {
            sender.as_mut().map_or_else(|| spool.join(), |sender| sender.join())
        });
        open.iter().for_each(|one| lock(&one.senders).extend(sender.take()));
        joined.or_raise()
    }

    /// The folder, the name, and a descriptor that keeps the queue in being.
    fn _identity(&self) -> PyResult<(PathBuf, String, i32)> {
        let shared = self.shared()?;
        let pin = lock(&shared.pin).as_ref().map(File::as_raw_fd);
        Ok((shared.dir.clone(), shared.name.clone(), pin.ok_or_else(closed)?))
    }

    /// Lets go of the queue in this process, as at exit.
    fn _release(&self, py: Python<'_>) {
        self.0.get().into_iter().for_each(|shared| shared.close(py));
    }
}
