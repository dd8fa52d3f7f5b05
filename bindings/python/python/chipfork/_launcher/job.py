"""The launcher's loop: it starts attempts, ends them, and decides how the job has ended."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections import deque
from concurrent.futures import Future, wait

from .._errors import Error
from .._outcome import thread_for
from .._runtime import Runtime
from . import imports, scratch, script, store
from .attempt import Attempt, command
from .failure import Failure, Kind, LaunchError, say
from .nodes import OneNode, Others, Place, Round
from .options import Options
from .output import job_folder
from .rendezvous import Rendezvous

# How long a node that has finished waits for the others. It is `torchrun`'s.
_FINISHED_SECONDS = 300.0
# The launcher counts restarts itself. With this budget the runtime neither refuses nor delays one.
_NO_BUDGET = 2**31, 1e-9


def run(options: Options) -> int:
    """Returns the status to exit with, which as `torchrun`'s is 0 or 1."""
    job = Job(options)
    try:
        job.run()
        return 0
    except (Error, LaunchError, OSError) as cause:
        say(str(cause))
        _write_error_file(str(cause))
        return 1
    finally:
        job.close()


class Job:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._nodes = OneNode(options) if options.nnodes[1] == 1 else Rendezvous(options)
        self._signals: deque[int] = deque()
        """Those that have arrived, and have not been forwarded."""
        self._ending_signal: int | None = None
        self._runtime: Runtime | None = None
        self._scratch = ""
        self._joining: threading.Thread | None = None

    def run(self) -> None:
        options = self._options
        for number in options.signals_to_handle:
            signal.signal(number, self._on_signal)
        if options.nproc_per_node > 1:
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        _drop_own_folder()
        folder, restarts, runtime = job_folder(options), 0, self._start()
        place: Place | None = None
        while True:
            round = self._next_round()
            if place not in (None, round.place):
                # Standbys' libraries have read the old ranks, and persistent memory is theirs too.
                runtime = self._start()
            place = round.place
            folders = folder or self._scratch, self._scratch
            attempt = Attempt(options, runtime, round, restarts, folders)
            try:
                others = self._watch(attempt)
            finally:
                self._stop(attempt)
            if self._ending_signal:
                self._nodes.report_failure(Failure(Kind.KILLED, 0, self._signal_text(place)))
            self._raise_if_signalled()
            if others is Others.FINISHED:
                return self._nodes.leave()
            if self._nodes.is_regrouping():
                say("a node has come or gone, so all ranks restart")
                continue
            if attempt.failure:
                self._nodes.report_failure(attempt.failure)
            cause = self._nodes.first_cause(attempt.failure)
            text = cause.text if cause else "another node has failed"
            if restarts == options.max_restarts:
                self._nodes.leave()
                raise LaunchError(f"{options.script} has failed. The first cause:\n{text}")
            restarts += 1
            say(f"restart {restarts} of {options.max_restarts}. The first cause:\n{text}")

    def _on_signal(self, number: int, _: object) -> None:
        self._signals.append(number)
        self._ending_signal = self._ending_signal or number

    def _signal_text(self, place: Place | None = None) -> str:
        who = f"the launcher of node {place.node}" if place else "the job"
        return f"{who} was ended by {signal.Signals(self._ending_signal or 0).name}"

    def _raise_if_signalled(self) -> None:
        if self._ending_signal:
            raise LaunchError(self._signal_text())

    def _start(self) -> Runtime:
        self._close_runtime()
        options, (kind, _) = self._options, command(self._options)
        preload = options.preload
        if preload is None:
            is_python = kind != "program"
            preload = imports.safe_preloads(options.script, options.module) if is_python else []
        if "torch" in preload or isinstance(self._nodes, Rendezvous):
            store.import_torch_ahead()
        while preload and options.preload is None:
            # If a part of this build of PyTorch is not safe to fork, each rank imports it itself.
            with contextlib.suppress(Error):
                return self._start_with(preload)
            preload.pop()
        return self._start_with(preload)

    def _start_with(self, preload: list[str]) -> Runtime:
        options = self._options
        may_restart = options.max_restarts > 0 or options.nnodes[1] > 1
        # The CPU backend opens no driver, so the script finds its GPUs as a new process would.
        self._runtime = runtime = Runtime(
            chips=options.nproc_per_node,
            preload=[*preload, f"{__package__}.preload"],
            standby=options.max_restarts > 0,
            # Under "group" the other ranks would get SIGKILL, and no time to save anything.
            restart="worker" if may_restart else "never",
            restart_budget=_NO_BUDGET,
            spin=options.spin,
        )
        self._scratch = runtime.chips[0].submit(script.scratch_folder).result()
        return runtime

    def _next_round(self) -> Round:
        """On a thread, since no signal interrupts a rendezvous."""
        joined: Future[Round] = Future()
        self._joining = thread_for(joined, self._nodes.next_round, "rendezvous")
        self._joining.start()
        while not wait([joined], 0.05).done:
            self._raise_if_signalled()
        self._joining = None
        self._raise_if_signalled()
        return joined.result()

    def _watch(self, attempt: Attempt) -> Others:
        """Waits for a signal, or for what becomes of the whole job."""
        finished_at = None
        while not self._ending_signal:
            attempt.wait()
            if attempt.failure:
                self._nodes.report_failure(attempt.failure)
                return Others.FAILED
            if not attempt.is_running and finished_at is None:
                finished_at = time.monotonic()
                self._nodes.report_success()
            others = self._nodes.poll()
            if others in (Others.FAILED, Others.REGROUPING):
                return others
            if finished_at is not None and (
                others is Others.FINISHED or time.monotonic() > finished_at + _FINISHED_SECONDS
            ):
                return Others.FINISHED
        return Others.RUNNING

    def _stop(self, attempt: Attempt) -> None:
        deadline = time.monotonic() + self._options.shutdown_timeout
        if not self._signals:
            attempt.send(signal.SIGTERM)
        while attempt.is_running:
            while self._signals:
                attempt.send(self._signals.popleft())
            if time.monotonic() > deadline:
                deadline = float("inf")
                seconds = self._options.shutdown_timeout
                say(f"killing the ranks that are left after {seconds:g} s\n{attempt.stacks()}")
                attempt.send(signal.SIGKILL)
            attempt.wait()
        attempt.close()

    def _close_runtime(self) -> None:
        if self._runtime:
            # Its tasks have failed by the exits of their processes, which were reported as such.
            with contextlib.suppress(Error):
                self._runtime.close(0)
            self._runtime = None
            # The supervisor has done this, unless it was killed.
            if self._scratch:
                scratch.clean_up(self._scratch)

    def close(self) -> None:
        self._close_runtime()
        if self._joining:
            # The interpreter cannot end safely while that thread is in PyTorch.
            os._exit(1)
        self._nodes.close()


def _drop_own_folder() -> None:
    """Workers inherit the search path, where the script's folder belongs in place of ours."""
    package = os.path.dirname(os.path.dirname(script.__file__))
    main = getattr(sys.modules["__main__"], "__file__", None) or ""
    ours = os.getcwd(), os.path.dirname(os.path.realpath(main)), ""
    is_needed = os.path.realpath(sys.path[0]) == os.path.realpath(os.path.dirname(package))
    if not sys.flags.safe_path and sys.path[0] in ours and not is_needed:
        del sys.path[0]


def _write_error_file(text: str) -> None:
    """For a scheduler that has asked for one, in the form of PyTorch's `record`."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": text, "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError), open(path, "w") as file:
            json.dump({"message": {"message": text, "extraInfo": extra}}, file)
