"""The files that ranks make to reach each other, which a killed rank leaves behind."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from multiprocessing import shared_memory
from pathlib import Path

from .._environment import environment

_SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "chipfork-vllm-"
_OWNER = "owner"


class Scratch:
    """A folder and a prefix in /dev/shm, for one generation of ranks."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        # Locked under another name, so that nobody finds it before it is held.
        self._owner, draft = tempfile.mkstemp(dir=self._folder)
        fcntl.flock(self._owner, fcntl.LOCK_EX)
        os.rename(draft, self._folder / _OWNER)

    @property
    def init_method(self) -> str:
        """vLLM starts the names of its `cpushm` files with this file's name."""
        return f"file://{self._folder / self._folder.name}"

    @property
    def lock_file(self) -> str:
        return str(self._folder / "lock")

    @contextlib.contextmanager
    def for_message_queues(self) -> Iterator[None]:
        """Puts the sockets and shared memory that a rank makes meanwhile here too."""
        prefix, names = self._folder.name, vars(shared_memory)
        make_filename = names["_make_filename"]
        names["_make_filename"] = lambda: f"/{prefix}-{secrets.token_hex(8)}"
        try:
            with environment({b"VLLM_RPC_BASE_PATH": bytes(self._folder)}):
                yield
        finally:
            names["_make_filename"] = make_filename

    def remove(self) -> None:
        _remove(self._folder)
        os.close(self._owner)


def remove_abandoned() -> None:
    """By default `vllm serve` ends by killing its engine, which then removes nothing."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_OWNER}"):
        with contextlib.suppress(OSError):
            if path.parent.lstat().st_uid == os.getuid():
                with open(path) as owner:
                    fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(path.parent)


def _remove(folder: Path) -> None:
    for path in _SHARED_MEMORY.glob(f"{folder.name}-*"):
        path.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
