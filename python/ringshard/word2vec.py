"""Word vectors, trained in worker and shard processes.

vectors = train([["the", "cat", "sat"], ["the", "dog", "sat"]], min_count=1)
vectors.words, vectors.array
"""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import chain
from typing import IO, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native, _program
from ._errors import Invalid
from ._progress import Bar, Progress, is_watched

__all__ = ["Progress", "Vectors", "train"]

_Path = str | os.PathLike[str]
_MAX_TOKEN_BYTES = 64 << 10
# A word, a vector, or several of either.
_Terms = str | NDArray[Any] | Iterable[Any]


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

    def __init__(self, words: Iterable[str] = (), array: ArrayLike | None = None) -> None:
        """Copies `array`, which has a row for each word."""
        words, rows = list(words), np.asarray(np.empty((0, 1)) if array is None else array, np.float32)
        if rows.ndim != 2 or len(rows) != len(words):
            raise Invalid(f"{len(words)} words need an array of as many rows, not of the shape {rows.shape}")
        for word in words:
            if not isinstance(word, str):
                raise TypeError(f"a word is a str, not {word!r:.100}")
        encoded = [word.encode(errors="surrogateescape") for word in words]
        self._hold(
            _native.Vectors.from_parts(encoded, rows.shape[1], np.require(rows.ravel(), requirements="A"))
        )

    @classmethod
    def from_gensim(cls, vectors: Any) -> Self:
        """Copies a `KeyedVectors`, such as a model's `wv`."""
        return cls(vectors.index_to_key, vectors.vectors[: len(vectors.index_to_key)])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_native", "_indices")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Vectors.__init__(self, state["words"], state["array"])
        vars(self).update({name: value for name, value in state.items() if name != "array"})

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

    def _resolve(self, terms: _Terms) -> tuple[list[int], NDArray[np.float32]]:
        """The indices of the words among `terms`, and the sum of the vectors."""
        total = np.zeros(self.array.shape[1], np.float32)
        if isinstance(terms, str):
            return [self._indices[terms]], total
        items = list(terms)
        if items and np.isscalar(items[0]) and not isinstance(items[0], str):
            if len(items) != len(total):
                raise Invalid(f"these vectors have {len(total)} numbers, and the query has {len(items)}")
            return [], np.asarray(items, np.float32)
        parts = [self._resolve(item) for item in items]
        return [index for part in parts for index in part[0]], sum((part[1] for part in parts), total)

    def similar(self, *words: _Terms, minus: _Terms = (), k: int = 10) -> list[tuple[str, float]]:
        """The `k` other words nearest to the sum of `words` less those in `minus`, with their cosines.

        Each is a word, a vector, or a list of them. A word counts as its unit vector, and a vector as it is.
        """
        (added, plus), (subtracted, less) = self._resolve(words), self._resolve(minus)
        found = self._native.similar((plus - less).tolist(), added, subtracted, k)
        return [(self.words[index], cosine) for index, cosine in found]

    def __getitem__(self, word: str | list[str]) -> NDArray[np.float32]:
        """A word's vector, or a row for each of a list."""
        rows = [self._indices[one] for one in word] if isinstance(word, list) else self._indices[word]
        found: NDArray[np.float32] = self.array[rows]
        return found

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
    progress: bool | None = None,
    callback: Callable[[Progress], object] | None = None,
) -> Vectors:
    """Trains word vectors. The settings are those of `ringshard train`, but `hs` keeps `negative`, as in
    gensim.

    `corpus` is a file or a folder with a sentence on each line, several `pathlib.Path`s, or an iterable of
    lists of tokens. That is read once into a file in `$TMPDIR`, so a generator serves for every epoch.

    `progress` shows a bar, by default in a terminal or in Jupyter. `callback` is called up to ten times a
    second, and at the end; what it raises ends the run.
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

    def listen(words: int, done: float, epoch: int, words_per_s: float, loss: float) -> None:
        for listener in listeners:
            listener(Progress(words, done, epoch, words_per_s, loss))

    _program.choose()
    listeners = [callback] if callback else []
    with ExitStack() as stack:
        if is_watched() if progress is None else progress:
            listeners.insert(0, stack.enter_context(closing(Bar())).show)
        native, loss, counts, troubles = _native.train(paths, request, listen if listeners else None)
    for trouble in troubles:
        warnings.warn(trouble, RuntimeWarning, stacklevel=2)
    return Vectors()._hold(native, loss, counts)
