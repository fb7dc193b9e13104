"""The loader itself."""

from typing import Any, TypeVar

from torch.utils import data

from ..._errors import Invalid
from .iterators import InProcess, WithWorkers, capture
from .progress import Progress

_T_co = TypeVar("_T_co", covariant=True)
_stock_get_iterator, _stock_iter = data.DataLoader._get_iterator, data.DataLoader.__iter__


def _iterate(loader: Any) -> Any:
    # Persistent workers may have been ended by an error.
    if isinstance(loader._iterator, WithWorkers) and loader._iterator.is_closed:
        loader._iterator = None
    return _stock_iter(loader)


def _get_iterator(loader: Any, saved: Progress | None = None) -> Any:
    if loader.num_workers == 0:
        return _stock_get_iterator(loader)
    loader.check_worker_number_rationality()
    return WithWorkers(loader, saved)


class DataLoader(data.DataLoader[_T_co]):
    """PyTorch's `DataLoader`, with the same arguments and the same batches, for much less CPU.

    Batches come through reused shared memory, whatever the size of `/dev/shm`, and may be kept and written
    to. A worker that is killed is replaced, and `state_dict` can be taken in mid-epoch.
    """

    _progress: Progress | None = None
    _loaded: Progress | None = None

    def __iter__(self) -> Any:
        iterator = _iterate(self)
        self._progress = iterator.progress
        return iterator

    def _get_iterator(self) -> Any:
        saved = self._loaded
        iterator = _get_iterator(self, saved) if self.num_workers else InProcess(self, saved)
        self._loaded = None
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iteration is, after the last batch that it gave. It has only numbers, strings and
        lists."""
        return (self._loaded or self._progress or Progress(self.num_workers)).saved(capture(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next iteration go on from there, with the same augmentations.

        This loader must have the arguments of that one. Later epochs also depend on PyTorch's global
        generator, unless there is a `generator`, so restore that as for any checkpoint.
        """
        loaded = Progress.loaded(state_dict)
        if loaded.num_workers != self.num_workers:
            raise Invalid(
                f"this state is of {loaded.num_workers} workers, and this loader has {self.num_workers}"
            )
        self._loaded, self._iterator = loaded, None


def install() -> None:
    """Makes every `torch.utils.data.DataLoader` of this process load as ours does, but without `state_dict`.

    That is for libraries that make their own, as accelerate and `transformers.Trainer` do.
    """
    data.DataLoader._get_iterator, data.DataLoader.__iter__ = _get_iterator, _iterate


DataLoader.__module__ = "ringshard.torch"
