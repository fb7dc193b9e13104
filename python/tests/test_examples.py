import os
import re
import sys

import pytest
from conftest import ROOT, need_torch, run, script

BLOCKS = {
    f"{path.name}:{text.count(chr(10), 0, block.start()) + 1}": block[1]
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for text in [path.read_text()]
    for block in re.finditer(r"```python\n(.*?)```", text, re.DOTALL)
}


def test_the_loader(segments):
    assert run(ROOT / "examples/loader.py").stdout == "60 different batches\n"
    assert os.listdir(segments) == []


@pytest.mark.parametrize(("name", "most"), [("ddp", 0.1), ("sparse_model", 0.02)])
def test_a_model_learns(name, most, segments):
    need_torch()
    assert float(run(ROOT / f"examples/{name}.py").stdout.removeprefix("loss ")) < most
    assert os.listdir(segments) == []


@pytest.mark.parametrize("place", BLOCKS)
def test_the_documents(place, tmp_path):
    code = BLOCKS[place]
    if "torch" in code:
        need_torch()
    ranks = re.match(r"# (ringshard run -n \d --) python", code)
    launcher = ["-m", *ranks[1].split(), sys.executable] if ranks else []
    assert run(*launcher, script(tmp_path, code), cwd=tmp_path).stderr == ""
