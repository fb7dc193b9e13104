//! A group's collectives on flat memory: NumPy's arrays or PyTorch's tensors. Each call names its element, as NumPy
//! or PyTorch does. Whatever is not a number moves as bytes.

use std::path::PathBuf;

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use ringshard::group::{Arrival, Deal, GroupBuilder, Number, Reduction, bf16, f16};
use ringshard::{Canceller, Error, Result, Wait};

use crate::codec;
use crate::error::{Raise, choose, invalid};
use crate::handle::{Handle, Shared};
use crate::memory::{self, Array, Memory};
use crate::wait::{LARGE_BYTES, blocking, seconds};

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

/// Evaluates `$body` with `$T` as the type that `$element` names.
macro_rules! typed {
    ($element:expr, |$T:ident| $body:expr) => {
        typed!(@ $element, $T, $body, "float32" f32, "float64" f64, "float16" f16, "bfloat16" bf16, "int64" i64,
            "int32" i32, "int16" i16, "int8" i8, "uint64" u64, "uint32" u32, "uint16" u16)
    };
    (@ $element:expr, $T:ident, $body:expr, $($name:literal $number:ty),*) => {
        match $element {
            $($name => { type $T = $number; $body })*
            _ => { type $T = u8; $body }
        }
    };
}

fn flat<'py>(object: Any<'_, 'py>) -> PyResult<Memory<'py>> {
    if object.is_instance_of::<PyUntypedArray>() {
        Memory::of_array(object.cast()?)
    } else {
        Memory::of_tensor(object)
    }
}

fn reduction(op: &str) -> PyResult<Reduction> {
    use Reduction::*;
    choose("op", op, &[("sum", Sum), ("mean", Mean), ("min", Min), ("max", Max), ("product", Product)])
}

impl Shared for ringshard::group::Group {}
impl Shared for ringshard::binding::LivenessProbe {}

impl Shared for ringshard::group::Mailbox {
    fn waker(&self) -> Option<Canceller> {
        Some(self.canceller())
    }
}

fn forked<T>() -> Result<T> {
    Err(Error::Invalid("a rank cannot be shared with a forked child".into()))
}

#[pyclass(frozen, module = "ringshard._native")]
pub struct Group(Handle<ringshard::group::Group>);

impl Group {
    fn in_place<T: Number + Send>(
        &self,
        data: Any,
        call: &(dyn Fn(&mut ringshard::group::Group, &mut [T]) -> Result<()> + Sync),
    ) -> PyResult<()> {
        let mut memory = flat(data)?;
        let values = memory.values_mut()?;
        self.0.call(data.py(), |group| call(group, values))
    }

    #[allow(clippy::type_complexity)]
    fn between<T: Number + Send>(
        &self,
        input: Any,
        output: Any,
        call: &(dyn Fn(&mut ringshard::group::Group, &[T], &mut [T]) -> Result<()> + Sync),
    ) -> PyResult<()> {
        let (source, mut target) = (flat(input)?, flat(output)?);
        let copy = source.overlaps(&target).then(|| source.values().map(<[T]>::to_vec)).transpose()?;
        let (source, target) = (copy.as_deref().map_or_else(|| source.values(), Ok)?, target.values_mut()?);
        self.0.call(input.py(), |group| call(group, source, target))
    }

    /// For a collective that returns its values, and how many came from each rank.
    #[allow(clippy::type_complexity)]
    fn uneven<'py, T: Number + Send + 'static>(
        &self,
        input: Any<'_, 'py>,
        call: &(dyn Fn(&mut ringshard::group::Group, &[T], &mut Vec<T>) -> Result<Vec<usize>> + Sync),
    ) -> PyResult<(Array<'py>, Vec<usize>)> {
        let (source, mut output) = (flat(input)?, Vec::new());
        let source = source.values()?;
        let counts = self.0.call(input.py(), |group| call(group, source, &mut output))?;
        Ok((memory::adopt(input.py(), output)?, counts))
    }
}

#[pymethods]
impl Group {
    /// Without `place`, which is the name and the size, it reads the environment.
    #[new]
    fn new(
        py: Python<'_>,
        place: Option<(String, usize)>,
        rank: Option<usize>,
        id: Option<String>,
        dir: Option<PathBuf>,
        timeout: Option<f64>,
        #[pyo3(from_py_with = crate::wait::mode)] wait: Wait,
    ) -> PyResult<Self> {
        let named = place.map(|(name, size)| Ok((ringshard::group::Group::named(name), size)));
        let (builder, size) = named.unwrap_or_else(GroupBuilder::from_env).or_raise()?;
        let builder = rank.into_iter().fold(builder, GroupBuilder::rank);
        let builder = id.into_iter().fold(builder, GroupBuilder::id);
        let builder = dir.into_iter().fold(builder, GroupBuilder::dir);
        let builder = seconds(timeout)?.into_iter().fold(builder, GroupBuilder::timeout);
        let builder = builder.wait(wait);
        let group = blocking(py, &Default::default(), false, || builder.join(size)).or_raise()?;
        Ok(Self(Handle::with(group, forked)))
    }

    /// This member's rank, and every rank's id.
    fn membership(&self, py: Python<'_>) -> PyResult<(usize, Vec<String>)> {
        let group = self.0.take(py)?;
        Ok((group.rank(), group.ids().to_vec()))
    }

    fn liveness_probe(&self, py: Python<'_>) -> PyResult<LivenessProbe> {
        Ok(LivenessProbe(Handle::with(self.0.take(py)?.liveness_probe(), forked)))
    }

    fn mailbox(&self, py: Python<'_>) -> PyResult<Mailbox> {
        Ok(Mailbox(Handle::with(self.0.take(py)?.mailbox().or_raise()?, forked)))
    }

    /// The next collective raises `Empty` if the others have not begun it after `grace` seconds. Call it again later.
    fn set_grace(&self, py: Python<'_>, grace: Option<f64>) -> PyResult<()> {
        self.0.take(py)?.set_grace(seconds(grace)?);
        Ok(())
    }

    fn one_step_bytes(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.0.take(py)?.one_step_bytes())
    }

    fn set_timeout(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        self.0.take(py)?.set_timeout(seconds(timeout)?);
        Ok(())
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call(py, |group| group.barrier())
    }

    fn broadcast(&self, root: usize, data: Any, element: &str) -> PyResult<()> {
        typed!(element, |T| self.in_place::<T>(data, &|group, data| group.broadcast(root, data)))
    }

    /// Without a root, every rank gets the result.
    fn reduce(&self, root: Option<usize>, data: Any, element: &str, op: &str) -> PyResult<()> {
        let op = reduction(op)?;
        typed!(element, |T| self.in_place::<T>(data, &|group, data| match root {
            Some(root) => group.reduce(root, data, op),
            None => group.all_reduce(data, op),
        }))
    }

    fn reduce_scatter(&self, input: Any, output: Any, element: &str, op: &str) -> PyResult<()> {
        let op = reduction(op)?;
        typed!(element, |T| self
            .between::<T>(input, output, &|group, input, output| group.reduce_scatter(input, output, op)))
    }

    fn gather(&self, root: Option<usize>, input: Any, output: Any, element: &str) -> PyResult<()> {
        typed!(element, |T| self.between::<T>(input, output, &|group, input, output| match root {
            Some(root) => group.gather(root, input, output),
            None => group.all_gather(input, output),
        }))
    }

    fn all_to_all(&self, input: Any, output: Any, element: &str) -> PyResult<()> {
        typed!(element, |T| self
            .between::<T>(input, output, &|group, input, output| group.all_to_all(input, output)))
    }

    fn gather_uneven<'py>(
        &self,
        root: Option<usize>,
        input: Any<'_, 'py>,
        element: &str,
    ) -> PyResult<(Array<'py>, Vec<usize>)> {
        typed!(element, |T| self.uneven::<T>(input, &|group, input, output| match root {
            Some(root) => group.gather_uneven(root, input, output),
            None => group.all_gather_uneven(input, output),
        }))
    }

    fn all_to_all_uneven<'py>(
        &self,
        input: Any<'_, 'py>,
        counts: Vec<usize>,
        element: &str,
    ) -> PyResult<(Array<'py>, Vec<usize>)> {
        typed!(element, |T| self
            .uneven::<T>(input, &|group, input, output| group.all_to_all_uneven(input, &counts, output)))
    }

    /// Deals out bytes: by rank, or else to the ids in `order`, or else by id.
    fn scatter<'py>(
        &self,
        root: usize,
        input: Any<'_, 'py>,
        counts: Vec<usize>,
        order: Option<Vec<String>>,
        by_rank: bool,
    ) -> PyResult<Array<'py>> {
        let deal = if by_rank { Deal::by_rank() } else { order.map_or_else(Deal::by_id, Deal::in_order) }
            .counts(counts);
        let dealt = self.uneven::<u8>(input, &|group, input, output| {
            group.scatter(root, input, &deal).map(|share| output.extend(share)).map(|()| Vec::new())
        });
        Ok(dealt?.0)
    }

    /// Sends `input` to one rank and fills `output` from another. Either may be left out.
    fn send_recv(
        &self,
        to: Option<usize>,
        input: Any,
        source: Option<usize>,
        output: Any,
        element: &str,
    ) -> PyResult<()> {
        typed!(element, |T| self.between::<T>(input, output, &|group, input, output| match (to, source) {
            (Some(to), Some(source)) => group.send_recv(to, input, source, output),
            (Some(to), None) => group.send(to, input),
            (None, source) => source.map_or(Ok(()), |source| group.recv(source, output)),
        }))
    }

    fn alloc<'py>(&self, shape: Any<'_, 'py>, dtype: Any<'_, 'py>) -> PyResult<Array<'py>> {
        let (py, (dtype, shape, bytes)) = (shape.py(), codec::requested(shape, dtype)?);
        if bytes == 0 {
            return invalid("a buffer cannot be empty");
        }
        codec::shaped(&memory::adopt(py, self.0.call(py, |group| group.alloc::<u8>(bytes))?)?, &dtype, &shape)
    }

    fn regroup(&self, py: Python<'_>) -> PyResult<(Vec<String>, Vec<usize>, u64)> {
        self.0.call(py, |group| group.regroup()).map(|done| (done.lost, done.previous_ranks, done.completed))
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}

#[pyclass(frozen, module = "ringshard._native")]
pub struct Mailbox(Handle<ringshard::group::Mailbox>);

/// `probe` and `recv` return the sender and the size in bytes. While they wait, other threads may send.
#[pymethods]
impl Mailbox {
    fn send(&self, to: usize, tag: u64, data: Any, element: &str) -> PyResult<()> {
        let memory = flat(data)?;
        typed!(element, |T| {
            let values = memory.values::<T>()?;
            self.0.call(data.py(), |mailbox| mailbox.send(to, tag, values))
        })
    }

    fn probe(
        &self,
        py: Python<'_>,
        source: Option<usize>,
        tag: u64,
        timeout: Option<f64>,
    ) -> PyResult<(usize, usize)> {
        self.wait(py, true, timeout, |mailbox| mailbox.probe(source, tag))
    }

    fn recv(
        &self,
        source: Option<usize>,
        tag: u64,
        data: Any,
        element: &str,
        timeout: Option<f64>,
    ) -> PyResult<(usize, usize)> {
        let mut memory = flat(data)?;
        let is_quick = memory.bytes().len() < LARGE_BYTES;
        typed!(element, |T| {
            let values = memory.values_mut::<T>()?;
            self.wait(data.py(), is_quick, timeout, |mailbox| mailbox.recv(source, tag, values))
        })
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}

impl Mailbox {
    fn wait(
        &self,
        py: Python<'_>,
        is_quick: bool,
        timeout: Option<f64>,
        mut call: impl FnMut(&mut ringshard::group::Mailbox) -> Result<Arrival> + Send,
    ) -> PyResult<(usize, usize)> {
        let mut timeout = seconds(timeout)?;
        let arrival = self.0.lend(py, &mut timeout, || Error::Empty)?.call_or_wait(
            py,
            is_quick,
            timeout,
            |mailbox, timeout| {
                mailbox.set_timeout(timeout);
                call(mailbox)
            },
        )?;
        Ok((arrival.from, arrival.bytes))
    }
}

#[pyclass(frozen, module = "ringshard._native")]
pub struct LivenessProbe(Handle<ringshard::binding::LivenessProbe>);

#[pymethods]
impl LivenessProbe {
    /// Raises `PeerDied` or `PeerLeft` if `rank` has gone.
    fn check(&self, py: Python<'_>, rank: usize) -> PyResult<()> {
        self.0.take(py)?.check(rank).or_raise()
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}
