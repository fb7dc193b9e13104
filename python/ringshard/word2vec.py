"""Word vectors, trained in worker and shard processes.

vectors = train([["the", "cat", "sat"], ["the", "dog", "sat"]], min_count=1)
vectors.words, vectors.array
"""

import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from typing import IO, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import Invalid

__all__ = ["Vectors", "train"]

_Path = str | os.PathLike[str]
_MAX_TOKEN_BYTES = 64 << 10


class Vectors:
    """Words, each with a vector. Bytes of a word that are not UTF-8 are lone surrogates, as in file names."""

    words: list[str]
    """After training, the most frequent come first."""
    array: NDArray[np.float32]
    """A row for each word. It is read-only."""
    loss: list[float]
    """After training, each epoch's mean loss."""
    counts: list[int]
    """After training, how often each trained word occurs in the corpus."""

    def _hold(self, native: _native.Vectors, loss: Sequence[float] = (), counts: Sequence[int] = ()) -> Self:
        self._native, self.array, self.loss, self.counts = native, native.array(), list(loss), list(counts)
        self.words = [word.decode(errors="surrogateescape") for word in native.words()]
        return self

    @classmethod
    def load(cls, path: _Path) -> Self:
        """Reads word2vec text or binary, GloVe text, or ringshard's safetensors, compressed or not."""
        return cls()._hold(_native.Vectors(path))

    def save(self, path: _Path, format: Literal["text", "binary", "safetensors"] | None = None) -> None:
        """Replaces the file in one step. Without `format`, `.bin` and `.safetensors` choose theirs."""
        self._native.save(path, format)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {word: index for index, word in reversed(list(enumerate(self.words)))}

    def similar(self, *words: str, minus: Iterable[str] = (), k: int = 10) -> list[tuple[str, float]]:
        """The `k` other words nearest to the sum of `words` less those in `minus`, with their cosines."""
        minus = [minus] if isinstance(minus, str) else minus
        added, subtracted = ([self._indices[word] for word in some] for some in (words, minus))
        return [(self.words[index], cosine) for index, cosine in self._native.similar(added, subtracted, k)]

    def __getitem__(self, word: str) -> NDArray[np.float32]:
        row: NDArray[np.float32] = self.array[self._indices[word]]
        return row

    def __contains__(self, word: object) -> bool:
        return word in self._indices

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __len__(self) -> int:
        return len(self.words)

    def __repr__(self) -> str:
        return f"<Vectors of {len(self)} words by {self.array.shape[1]}>"


def _refusal(number: int, tokens: list[str]) -> Exception | None:
    """Why this sentence cannot be a line of a corpus, and its words those of a vector file."""
    for token in tokens:
        if not isinstance(token, str):
            return TypeError(f"a token is a str, and sentence {number} has {token!r:.100}")
        try:
            data = token.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            data = b""
        if data.split() != [data] or b"\0" in data or len(data) > _MAX_TOKEN_BYTES:
            return Invalid(
                f"a vector file cannot hold the token {token!r:.100} of sentence {number}\n"
                "  a token is 1 to 65,536 bytes, with no ASCII white space or NUL; join phrases with _"
            )
    return None


def _write(sentences: Iterable[Iterable[str]], file: IO[bytes]) -> None:
    # An empty first line keeps the first token from being taken for a signature or a byte-order mark.
    file.write(b"\n")
    for number, sentence in enumerate(sentences, 1):
        if isinstance(sentence, str | bytes):
            raise TypeError(f"a sentence is a list of tokens, and sentence {number} is {sentence!r:.100}")
        tokens = list(sentence)
        try:
            line = " ".join(tokens).encode(errors="surrogateescape")
        except (TypeError, UnicodeEncodeError) as cause:
            raise _refusal(number, tokens) or cause from None
        # One look at the line nearly always clears all its tokens.
        is_clear = len(line) <= _MAX_TOKEN_BYTES and all(tokens) and line.count(b" ") == len(tokens) - 1
        is_clear = is_clear and len(line.translate(None, b"\0\t\n\v\f\r")) == len(line)
        if not is_clear and (refusal := _refusal(number, tokens)):
            raise refusal
        file.write(line + b"\n")
    file.flush()


def train(
    corpus: _Path | Iterable[os.PathLike[str]] | Iterable[Iterable[str]],
    *,
    dim: int = 100,
    window: int = 5,
    negative: int = 5,
    min_count: int = 5,
    sample: float = 1e-3,
    epochs: int = 5,
    lr: float = 0.025,
    min_lr: float | None = None,
    seed: int = 1,
    model: Literal["skipgram", "cbow"] = "skipgram",
    hs: bool = False,
    ns_exponent: float = 0.75,
    max_vocab: int | None = None,
    mode: Literal["sharded", "hogwild"] = "sharded",
    workers: int | None = None,
    shards: int | None = None,
    init: Vectors | None = None,
    checkpoint: _Path | None = None,
    resume: bool = False,
) -> Vectors:
    """Trains word vectors. The settings are those of `ringshard train`.

    `corpus` is a file or a folder with a sentence on each line, several `pathlib.Path`s, or an iterable of
    lists of tokens. That is read once into a file in `$TMPDIR`, so a generator serves for every epoch.
    """
    request = locals() | {"init": init._native if init is not None else None}

    def paths() -> list[Any]:
        if isinstance(corpus, str | os.PathLike):
            return [corpus]
        items: Iterator[Any] = iter(corpus)
        first = next(items, ())
        if isinstance(first, os.PathLike):
            return [first, *items]
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        _write(chain([first], items), file)
        return [f"/proc/self/fd/{file.fileno()}"]

    with ExitStack() as stack:
        native, loss, counts, troubles = _native.train(paths, request)
    for trouble in troubles:
        warnings.warn(trouble, RuntimeWarning, stacklevel=2)
    return Vectors()._hold(native, loss, counts)
