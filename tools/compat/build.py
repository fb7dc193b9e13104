"""Runs `cargo build`, and writes two argument files for rustc and rustdoc.

`externs` names the built library and its direct dependencies, and `features` turns on its features.

usage: build.py FOLDER CARGO_OPTION...
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def cargo(*arguments: str) -> list[Any]:
    done = subprocess.run(["cargo", *arguments, "--quiet"], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return [json.loads(line) for line in done.stdout.splitlines()]


def main(folder: Path, options: list[str]) -> None:
    messages = cargo("build", "--message-format=json-render-diagnostics", *options)
    artifacts = [message for message in messages if message["reason"] == "compiler-artifact"]
    # A crate that a build script uses too is there twice. The optimised one comes last, and so wins.
    artifacts.sort(key=lambda artifact: artifact["profile"]["opt_level"])
    libraries = {each["package_id"]: each for each in artifacts if each["filenames"][0].endswith(".rlib")}

    [metadata] = cargo("metadata", "--format-version=1", "--all-features", "--filter-platform=host-tuple")
    root = metadata["resolve"]["root"]
    [node] = [node for node in metadata["resolve"]["nodes"] if node["id"] == root]
    packages = {"ringshard": root} | {dependency["name"]: dependency["pkg"] for dependency in node["deps"]}
    files = {name: libraries[package]["filenames"][0] for name, package in packages.items()}

    externs = [f"--extern={name}={file}\n" for name, file in files.items()]
    externs.append(f"-Ldependency={Path(files['ringshard']).with_name('deps')}\n")
    features = [f'--cfg=feature="{name}"\n' for name in libraries[root]["features"]]
    (folder / "externs").write_text("".join(externs))
    (folder / "features").write_text("".join(sorted(features)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
