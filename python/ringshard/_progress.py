"""How far a training run has come, and a bar that shows it."""

import shutil
import sys
from dataclasses import dataclass

_BAR_CELLS = 20


@dataclass(frozen=True)
class Progress:
    """What `train` passes to its callback."""

    words: int
    """The words of the corpus that have been read."""
    done: float
    """The share of the training that is done, from 0 to 1."""
    epoch: int
    """The present epoch, from 1. It is 0 while the corpus is read."""
    words_per_s: float
    """Corpus words trained in a second, so far."""
    loss: float
    """The present epoch's mean loss, so far."""


def is_watched() -> bool:
    """Whether standard error goes to a terminal or a Jupyter notebook."""
    return sys.stderr is not None and (
        sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    )


class Bar:
    """One line on standard error, which each update overwrites."""

    def __init__(self) -> None:
        self._width = 0

    def show(self, progress: Progress) -> None:
        line = f"reading: {progress.words:,} words"
        if progress.epoch:
            cells = "#" * int(progress.done * _BAR_CELLS)
            line = f"[{cells:{_BAR_CELLS}}] {progress.done:4.0%}  epoch {progress.epoch}"
            line += f"  {progress.words_per_s / 1e6:.1f} M words/s  loss {progress.loss:.3f}"
        line = line[: shutil.get_terminal_size().columns - 1].ljust(self._width)
        self._width = len(line)
        print("\r" + line, end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._width:
            print(file=sys.stderr)
