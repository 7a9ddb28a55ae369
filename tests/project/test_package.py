"""The package as a whole: which folder may import which, and what a wheel holds."""

import ast
import shutil
import tomllib
import zipfile

import pytest

import eggfuse
from support.processes import ROOT, python

FOLDERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
MAY_IMPORT = {
    "runtime": set(),
    "egraph": {"runtime"},
    "frontends": {"runtime", "egraph"},
    "rules": {"runtime", "egraph"},
    "extract": {"runtime", "egraph"},
    "lower": {"runtime", "egraph", "rules", "extract"},
    "targets": {"runtime", "egraph", "rules", "extract", "lower"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def files_that_import(wanted, *folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return [str(path.relative_to(ROOT)) for path in paths if any(map(wanted, imports(path)))]


@pytest.mark.parametrize("folder", sorted(set(FOLDERS.values()) - {"api"}))
def test_a_folder_imports_only_those_before_it(folder):
    def forbidden(name):
        return name[0] == "eggfuse" and not {folder, *MAY_IMPORT[folder]} & set(name[1:2])

    assert files_that_import(forbidden, folder) == []


def test_one_module_speaks_egglog():
    assert files_that_import(lambda name: name[0] == "egglog", *FOLDERS.values()) == [
        "egraph/engine.py"
    ]


def test_the_package_and_its_runtime_load_without_torch_or_egglog():
    loaded = python("""
        import importlib, pkgutil, sys
        import eggfuse.runtime

        for module in pkgutil.walk_packages(eggfuse.runtime.__path__, "eggfuse.runtime."):
            importlib.import_module(module.name)
        print(*sys.modules)
    """).split()
    assert "eggfuse.runtime.executable" in loaded and not {"torch", "egglog"} & set(loaded)


def test_every_public_name_resolves_and_every_public_error_is_an_eggfuse_error():
    values = {name: getattr(eggfuse, name) for name in eggfuse.__all__}
    assert all(issubclass(values[name], eggfuse.Error) for name in values if "Error" in name)


def test_a_wheel_holds_every_file_and_runs_a_model_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in FOLDERS.values():
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"{package.replace('.', '/')}/{path.relative_to(source / folder)}"
        for package, folder in FOLDERS.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    python("from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)

    program = """
        import sys, torch, eggfuse

        model, x = torch.nn.Linear(8, 4), torch.randn(2, 8)
        torch.testing.assert_close(eggfuse.optimize(model, x, strict=True)(x), model(x))
        for name, module in sys.modules.items():
            if name.partition(".")[0] == "eggfuse":
                print(module.__file__)
    """
    used = python(program, cwd=tmp_path, PYTHONPATH=str(site)).splitlines()
    assert used and all(path.startswith(str(site)) for path in used)
