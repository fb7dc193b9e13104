import os
import re
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from conftest import PATIENCE, ROOT, need_torch, run, script

DOCUMENTS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    """Each example's place, and its text."""
    return {
        f"{path.name}:{text.count(chr(10), 0, block.start()) + 1}": block[1]
        for path in DOCUMENTS
        for text in [path.read_text()]
        for block in re.finditer(rf"```{language}\n(.*?)```", text, re.DOTALL)
    }


BLOCKS = blocks("python")


def test_the_loader(segments):
    assert run(ROOT / "examples/loader.py").stdout == "60 different batches\n"
    assert os.listdir(segments) == []


def test_the_models_learn(segments):
    need_torch()
    assert float(run(ROOT / "examples/ddp.py").stdout.removeprefix("loss ")) < 0.1
    assert float(run(ROOT / "examples/sparse_model.py", "bfloat16").stdout.removeprefix("AUC ")) > 0.78
    assert os.listdir(segments) == []


@pytest.mark.parametrize("place", BLOCKS)
def test_the_documents(place, tmp_path):
    code = BLOCKS[place]
    if "torch" in code:
        need_torch()
    ranks = re.match(r"# (ringshard run -n \d --) python", code)
    launcher = ["-m", *ranks[1].split(), sys.executable] if ranks else []
    assert run(*launcher, script(tmp_path, code), cwd=tmp_path).stderr == ""


@pytest.mark.parametrize("document", sorted({place.split(":")[0] for place in blocks("sh")} - {"README.md"}))
def test_the_documents_commands(document, tmp_path, monkeypatch):
    """A page's commands run in order, on stand-ins for their files. `install-check.sh` has the README's."""
    stand_ins = {
        "ringshard": f'#!/bin/sh\nexec {sys.executable} -m ringshard "$@"\n',
        "python": "#!/bin/sh\n",
        "tools/corpus.sh": "#!/bin/sh\nyes 'king man woman queen' | head -3000 > $1\n",
        "wordsim353.tsv": "king\tqueen\t9\nman\twoman\t8\nking\twoman\t2\n",
        "questions-words.txt": ": family\nman woman king queen\n",
    }
    (tmp_path / "tools").mkdir()
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    np.save(tmp_path / "embeddings.npy", np.ones((4, 2)))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    text = "".join(code for place, code in blocks("sh").items() if place.startswith(document))
    with ExitStack() as servers:
        for line in text.splitlines():
            if line.startswith("ringshard shard"):
                server = servers.enter_context(
                    subprocess.Popen(f"exec {line}", shell=True, stdout=subprocess.PIPE)
                )
                servers.callback(server.terminate)
                assert server.stdout.readline().startswith(b"ready"), line
            elif "cpus:1" not in line or len(os.sched_getaffinity(0)) > 1:
                subprocess.run(line, shell=True, check=True, timeout=PATIENCE)
