"""eggfuse-runtime, in a new environment that has NumPy and nothing else."""

import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import eggfuse
from support import kept
from support.processes import ROOT, python

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
RUNS = f"""
import numpy as np, eggfuse
print(eggfuse.load({str(kept.FOLDER / "version2.egf")!r})(np.int64([0, 4]), scale=2)["calls"][0])
"""
IS_WHOLE = "import eggfuse; print('optimize' in eggfuse.__all__)"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    unwanted = shutil.ignore_patterns("build", "*.egg-info")
    for folder in (*SETTINGS["tool"]["setuptools"]["package-dir"].values(), "tools"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=unwanted)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(source)!r})"
    for folder in (source, source / "tools" / "runtime"):
        python(build, cwd=folder)
    version = SETTINGS["project"]["version"]
    return [
        source / f"{name}-{version}-py3-none-any.whl" for name in ("eggfuse", "eggfuse_runtime")
    ]


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin" / "python"
        venv.create(folder, symlinks=True)
        (self.site,) = folder.glob("lib/python*/site-packages")
        for each in Path(np.__file__).parents[1].glob("numpy*"):
            (self.site / each.name).symlink_to(each)

    def run(self, source):
        """What it prints, or its traceback."""
        command = [self.python, "-c", source]
        variables = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True)
        return (done.stderr if done.returncode else done.stdout).decode().strip()

    def pip(self, *arguments):
        command = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
        subprocess.run([*command, "--python", self.python, *arguments], check=True)

    def install(self, *arguments):
        self.pip("install", "--no-index", "--no-compile", *arguments)


def test_it_stands_alone_and_beside_the_whole(wheels, tmp_path):
    (whole, runtime), new = wheels, Environment(tmp_path / "environment")
    new.install(runtime)
    new.pip("check")
    assert new.run(RUNS) == "4.0"
    assert "install eggfuse for the rest" in new.run("import eggfuse; eggfuse.optimize")
    names = {name for name in eggfuse.__all__ if "Error" in name or "load" in name.lower()}
    assert (
        set(new.run("import eggfuse; from eggfuse import *; print(*dir(eggfuse))").split()) == names
    )

    eggfuse.optimize(lambda x: x.bfloat16(), torch.ones(2)).save(new.folder / "half.egf")
    call = "import numpy as np, eggfuse; eggfuse.load('half.egf')(np.ones(2, np.float32))"
    assert "pip install ml-dtypes" in new.run(call).splitlines()[-1]

    new.install("--no-deps", whole)
    assert new.run(IS_WHOLE) == "True" and new.run(RUNS) == "4.0"
    shutil.copytree(new.site / "eggfuse", tmp_path / "elsewhere" / "eggfuse")
    new.pip("uninstall", "--yes", "eggfuse")
    assert new.run(IS_WHOLE) == "False" and new.run(RUNS) == "4.0"

    later = f"import sys; sys.path.append({str(tmp_path / 'elsewhere')!r})\n"
    assert new.run(later + IS_WHOLE) == "True" and new.run(later + RUNS) == "4.0"


def test_removing_it_leaves_every_file_of_the_whole(wheels):
    whole, runtime = (
        {Path(x).parts[0] for x in zipfile.ZipFile(each).namelist()} for each in wheels
    )
    assert "eggfuse" in whole and not whole & runtime
