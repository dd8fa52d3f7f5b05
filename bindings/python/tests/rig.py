"""What the tests share."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import chipfork

DEADLINE = 60


@contextlib.contextmanager
def refused(code, says=None):
    with pytest.raises(chipfork.Error, match=says) as caught:
        yield caught
    assert caught.value.code == code, caught.value


def failure(task):
    error = task.exception(DEADLINE)
    assert isinstance(error, chipfork.Error)
    return error


def value(worker, function, /, *args, **kwargs):
    return worker.submit(function, *args, **kwargs).result(DEADLINE)


@contextlib.contextmanager
def held(rt, worker):
    """What is submitted to `worker` in this block starts only after it."""
    gate = rt.signal()
    worker.wait_value(gate, 1)
    try:
        yield
    finally:
        gate.set(1)


def kill(rt, worker):
    """Returns once the runtime knows of the death."""
    events, pid = rt.events(), worker.pid
    os.kill(pid, signal.SIGKILL)
    while (event := events.next(DEADLINE)).kind != "died" or event.pid != pid:
        pass


def eventually(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def start_script(source, **options):
    command = [sys.executable, "-c", "import chipfork, os, sys\n" + textwrap.dedent(source)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options)


def finish(process):
    """The output of a script that ends well, and says nothing on standard error."""
    try:
        output, errors = process.communicate(timeout=DEADLINE)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, ""), errors
    return output


def run_script(source):
    return finish(start_script(source))


def buffers_alive(rt, backing="FORK_SHM"):
    gc.collect()
    rt.sync(DEADLINE)
    return sum(usage["buffers"] for usage in rt.inspect()["buffers"] if usage["backing"] == backing)
