"""The build backend: maturin's, with the `chipfork` command added to the wheel.

maturin puts either a module or programs in a wheel. So it builds and audits one wheel of each kind,
with the same arguments, and the command moves into the module's.
"""

import contextlib
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None
# Without a value, `--compatibility` chooses the oldest manylinux tag that the audit allows.
_ARGUMENTS = ["--compatibility", "--compression-method", "stored"]
_COMMAND_PROJECT = """
[build-system]
requires = ["maturin>=1,<2"]
build-backend = "maturin"

[project]
name = "chipfork"
dynamic = ["version"]

[tool.maturin]
manifest-path = "{manifest}"
bindings = "bin"
features = ["command"]
auditwheel = "check"
"""


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    uses_zig = "--zig" in maturin.get_maturin_pep517_args(config_settings)
    return [*maturin.get_requires_for_build_wheel(config_settings), *(["ziglang"] * uses_zig)]


def _build(
    build_module: Callable[..., str],
    wheel_directory: str,
    config_settings: Settings = None,
    metadata_directory: str | None = None,
) -> str:
    settings = {"build-args": [*_ARGUMENTS, *maturin.get_maturin_pep517_args(config_settings)]}
    # maturin runs the package ziglang, which only this interpreter has.
    os.environ.setdefault("CARGO_ZIGBUILD_PYTHON_PATH", sys.executable)
    with tempfile.TemporaryDirectory() as scratch:
        module = _unpack(Path(scratch, build_module(scratch, settings, metadata_directory)))
        command = _unpack(Path(scratch, _build_command(scratch, settings)))

        [program] = command.glob("*.data/scripts/*")
        scripts = module / program.parent.relative_to(command)
        scripts.mkdir(parents=True)
        program.rename(scripts / "chipfork").chmod(0o755)

        _wheel("pack", module, "--dest-dir", module.parent)
        [packed] = module.parent.glob("*.whl")
        platform = max(_platform(module), _platform(command), key=_needed_glibc)
        if platform != _platform(module):
            _wheel("tags", "--remove", "--platform-tag", platform, packed)
            [packed] = module.parent.glob("*.whl")
        shutil.copy(packed, wheel_directory)
        return packed.name


get_requires_for_build_editable = get_requires_for_build_wheel
build_wheel = partial(_build, maturin.build_wheel)
build_editable = partial(_build, maturin.build_editable)


def _build_command(wheel_directory: str, settings: Settings) -> str:
    """Builds a wheel of the command alone. maturin refuses that to a project that has scripts."""
    config = maturin.get_config()
    manifest = os.path.join("..", config.get("manifest-path", "Cargo.toml"))
    # Within the sources, so that the same toolchain and Cargo configuration apply.
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as project, contextlib.chdir(project):
        Path("pyproject.toml").write_text(_COMMAND_PROJECT.format(manifest=manifest))
        return str(maturin.build_wheel(wheel_directory, settings))


def _wheel(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *arguments], check=True)


def _unpack(wheel: Path) -> Path:
    """Replaces `wheel` with a new folder beside it. Returns the folder of its files in that."""
    parent = Path(tempfile.mkdtemp(dir=wheel.parent))
    _wheel("unpack", wheel, "--dest", parent)
    wheel.unlink()
    [files] = parent.iterdir()
    return files


def _platform(files: Path) -> str:
    """The platform tags of an unpacked wheel, as its file's name has them."""
    [record] = files.glob("*.dist-info/WHEEL")
    return ".".join(re.findall(r"^Tag: .*-(.*)$", record.read_text(), re.MULTILINE))


def _needed_glibc(platform: str) -> float:
    """The minor version. A tag that is no manylinux promises less than any that is."""
    return min(map(int, re.findall(r"manylinux_2_(\d+)", platform)), default=math.inf)
