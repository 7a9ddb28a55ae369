"""Lays the folders out as the one `eggfuse` package, in symlinks, for mypy to read.

mypy does not follow setuptools' `package-dir`, which is what maps them when installed.
"""

import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    folders = dict(settings["setuptools"]["package-dir"])
    top = ROOT / folders.pop("eggfuse")
    wanted = {entry.name: entry for entry in top.iterdir() if entry.name != "__pycache__"}
    wanted |= {name.removeprefix("eggfuse."): ROOT / folder for name, folder in folders.items()}

    package = ROOT / settings["mypy"]["mypy_path"] / "eggfuse"
    package.mkdir(parents=True, exist_ok=True)
    for link in package.iterdir():
        if link.resolve() != wanted.get(link.name):
            link.unlink()
    for name, source in wanted.items():
        if not (package / name).is_symlink():
            (package / name).symlink_to(source)


if __name__ == "__main__":
    main()
