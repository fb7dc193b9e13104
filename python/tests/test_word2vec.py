import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import run
from ringshard import word2vec

TOPICS = [["cat", "dog", "fox", "naïve\u00a0owl"], ["red", "green", "blue", "caf\udce9"]]
SETTINGS = {"dim": 16, "sample": 0, "epochs": 3}


def sentences():
    choices = random.Random(1)
    for _ in range(1500):
        yield choices.choices(choices.choice(TOPICS), k=6)


def test_a_generator_a_file_and_the_command_give_the_same_vectors(tmp_path):
    corpus, output = tmp_path / "corpus.txt", tmp_path / "vectors.bin"
    corpus.write_text("".join(" ".join(words) + "\n" for words in sentences()), "utf-8", "surrogateescape")
    run("-m", "ringshard", "train", corpus, "-o", output, "--dim", 16, "--sample", 0, "--epochs", 3)
    vectors = word2vec.train(sentences(), **SETTINGS)
    assert len(vectors.loss) == 3 and vectors.loss[-1] < vectors.loss[0] and sum(vectors.counts) == 9000
    assert {word for word, _ in vectors.similar("cat", k=3)} == set(TOPICS[0][1:])
    others = [word2vec.train(source, **SETTINGS) for source in [str(corpus), [corpus]]]
    for name in ["a.txt", "a.safetensors"]:
        vectors.save(tmp_path / name)
        others.append(word2vec.Vectors.load(tmp_path / name))
    for other in [*others, word2vec.Vectors.load(output)]:
        assert other.words == vectors.words and np.array_equal(other.array, vectors.array)
    assert np.array_equal(vectors["cat"], vectors.array[vectors.words.index("cat")])


@pytest.mark.parametrize(
    "token", ["new york", "", "a\nb", "a\tb", "a\0", "\ud800", "x" * 70_000], ids=range(7)
)
def test_a_token_that_no_file_can_hold_is_refused(token):
    pytest.raises(ValueError, word2vec.train, [["fine"], ["fine", token]]).match("token .* of sentence 2")


@pytest.mark.parametrize("token", ["\ufeffword", "BZh91AY", "\x1f\udc8b"], ids=range(3))
def test_a_first_token_is_never_a_signature(token):
    assert token in word2vec.train([[token, "other"]] * 5, **SETTINGS)


def test_progress_reaches_a_callback_and_a_bar(capsys):
    seen = []
    vectors = word2vec.train(sentences(), **SETTINGS, callback=seen.append)
    assert (seen[0].epoch, seen[-1].epoch, seen[-1].words, seen[-1].loss) == (0, 3, 9000, vectors.loss[-1])
    assert [one.done for one in seen].count(1) == 1 and not capsys.readouterr().err
    word2vec.train(sentences(), **SETTINGS, progress=True)
    assert "\r[####################] 100%  epoch 3" in capsys.readouterr().err


def test_what_a_callback_raises_ends_the_run_and_saves_it(tmp_path):
    def stop(progress):
        if progress.done > 0:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        word2vec.train(sentences(), dim=16, epochs=1_000_000, checkpoint=tmp_path, callback=stop)
    assert (tmp_path / "checkpoint.safetensors").exists()


def test_a_finished_run_that_is_resumed_reports_its_end(tmp_path):
    word2vec.train(sentences(), **SETTINGS, checkpoint=tmp_path)
    seen = []
    word2vec.train(sentences(), **SETTINGS, checkpoint=tmp_path, resume=True, callback=seen.append)
    assert seen[-1].done == 1


def test_vectors_are_made_queried_and_pickled():
    words, array = ["east", "north", "caf\udce9", "west"], np.array([[1, 0, 3, -1], [0, 2, 1, 0.5]]).T
    vectors = word2vec.Vectors(iter(words), array)
    assert vectors[["west", "east"]].tolist() == [[-1, 0.5], [1, 0]]
    assert vectors.similar(["east", "north"]) == vectors.similar("east", "north")
    assert vectors.similar(np.array([0, 5]), k=1) == vectors.similar([0.0, 1.0], k=1) == [("north", 1)]
    assert vectors.similar("north", minus=[np.array([2, 0])], k=1)[0][0] == "west"
    vectors.loss = [0.5]
    copy = pickle.loads(pickle.dumps(vectors))
    keyed = word2vec.Vectors.from_gensim(SimpleNamespace(index_to_key=words, vectors=array))
    for other in [copy, keyed]:
        assert other.words == words and other.similar("east") == vectors.similar("east")
    assert copy.loss == [0.5] and not copy.array.flags.writeable
    pytest.raises(ValueError, vectors.similar, [1, 2, 3]).match("the query has 3")
    pytest.raises(ValueError, vectors.similar, [1, np.nan]).match("finite")
    pytest.raises(ValueError, word2vec.Vectors, words, array.T).match("shape")
    pytest.raises(ValueError, word2vec.Vectors, ["new york"], [[1]]).match("new york")
    pytest.raises(ValueError, word2vec.Vectors, ["a"], [[np.inf]]).match("finite")
    pytest.raises(TypeError, word2vec.Vectors, [1], [[1]])


def test_errors(tmp_path):
    pytest.raises(TypeError, word2vec.train, ["a sentence"]).match("list of tokens")
    pytest.raises(TypeError, word2vec.train, [[1, 2]]).match("a token is a str")
    pytest.raises(ValueError, word2vec.train, []).match("empty")
    pytest.raises(ValueError, word2vec.train, sentences(), dim=0)
    pytest.raises(ValueError, word2vec.train, sentences(), model="glove")
    pytest.raises(FileNotFoundError, word2vec.train, tmp_path / "missing")
    pytest.raises(ZeroDivisionError, word2vec.train, (1 / 0 for _ in "a"))
