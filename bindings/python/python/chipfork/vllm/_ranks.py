"""The ranks as the engine's process sees them: starting, calling, replacing and ending them."""

from __future__ import annotations

import contextlib
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import cloudpickle
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models import ModelRegistry
from vllm.utils import network_utils

import chipfork

from . import _kv_cache, _rank
from ._journal import Call, Journal
from ._launch import launch
from ._scratch import Scratch, remove_abandoned
from ._settings import Settings
from ._weights_record import WeightsRecord

logger = init_logger("vllm.chipfork")

_MOST_LABELS = 256
# These end a process from outside. After any other end, it may have written anywhere.
_KILLS = signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP


class Ranks:
    """All ranks are replaced together. Each such set is a generation."""

    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        self.settings = settings
        self.generation = 0
        self.kv_cache_since = 0
        """The first generation whose KV cache these ranks still have."""
        self.keeps_kv_cache = settings.recovery == "kv_cache"
        self.recovers = False
        """Set once the engine has started."""
        self.failure: str | None = None
        self.on_failure: Callable[[], None] | None = None
        self.lock = threading.RLock()
        """Held to submit and to recover, which the engine's thread and the monitor both do."""

        # Pickled now, since the engine goes on to change it.
        self._pickled_config = cloudpickle.dumps(config, pickle.HIGHEST_PROTOCOL)
        self._pickled_models = cloudpickle.dumps(ModelRegistry.models, pickle.HIGHEST_PROTOCOL)
        self._journal = Journal(config.lora_config.max_cpu_loras if config.lora_config else 0)
        self._restarts: deque[float] = deque()
        self._scratch: Scratch | None = None
        self._is_closed = False
        self._weights = WeightsRecord(config.parallel_config.world_size)
        self._runtime = launch(config, self._pickled_config, settings)
        self._group = self._runtime.group()
        self._targets: dict[tuple[str, int | None], chipfork.Group] = {}
        self._deaths = self._runtime.events()
        self._incarnations = [0] * config.parallel_config.world_size
        self._start_seconds = 0.0

    def start(self) -> None:
        events = self._runtime.events()
        remove_abandoned()
        self._start_generation(None)
        threading.Thread(
            target=self._monitor, args=[events], name="chipfork-vllm", daemon=True
        ).start()

    def finish_start(self, seconds: float) -> None:
        """From now on a death is recovered from. The engine has taken `seconds` to start."""
        self._start_seconds, self.recovers = seconds, True

    def submit(self, call: Call, output_rank: int | None) -> chipfork.Task[Any]:
        """The caller holds the lock."""
        if self.failure or self._is_closed:
            raise RuntimeError(f"Executor failed. {self.failure or 'It has been shut down.'}")
        key = call.name, output_rank
        if (target := self._targets.get(key)) is None:
            target = self._group.with_label(call.name[:64])
            target = target if output_rank is None else target.with_result_of(output_rank)
            if len(self._targets) < _MOST_LABELS:
                self._targets[key] = target
        return target.submit(_rank.call, *call, output_rank)

    def note(self, call: Call, has_succeeded: bool = True) -> None:
        """Records what a call has done to the ranks. The caller holds the lock."""
        if self.settings.recovery == "off":
            return
        if has_succeeded:
            self._journal.record(call)
        self._weights.note(call)

    def check_weights(self) -> None:
        """After unknown calls, keeps the weights as those have left them."""
        if self._weights.are_unchecked:
            task = self._group.with_label("check weights").submit(_rank.follow_weights)
            self._weights.after_check(task.result(self._recovery_timeout()))

    def recover(self, generation: int, cause: BaseException) -> None:
        """Replaces that generation, unless that is done. Raises if the executor has failed."""
        with self.lock:
            if generation == self.generation and not (self.failure or self._is_closed):
                try:
                    self._replace(cause)
                except Exception as failure:
                    self._fail(str(failure))
            if self.failure or self._is_closed:
                reason = self.failure or "It has been shut down."
                raise RuntimeError(f"Executor failed. {reason}") from cause

    def close(self) -> None:
        if self._is_closed:
            # After a failure another thread may still be closing. It holds the lock meanwhile.
            with self.lock:
                return
        self._is_closed = True
        seconds = 0 if self.failure else envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS
        with contextlib.suppress(chipfork.Error):
            if seconds:
                self._group.with_label("shutdown").submit(_rank.shutdown).result(seconds)
        # Failures have been reported where they happened.
        with contextlib.suppress(chipfork.Error):
            self._runtime.close(0)
        with self.lock:
            self._remove_scratch()

    def _monitor(self, events: chipfork.Events) -> None:
        """Recovers while the engine is idle, or fails it."""
        for event in events:
            with self.lock, contextlib.suppress(RuntimeError):
                if event.error and event.incarnation >= self._incarnations[event.worker.index]:
                    self.recover(self.generation, event.error)
        with self.lock:
            if not (self.failure or self._is_closed):
                self._fail("chipfork's supervisor has died.")

    def _fail(self, reason: str) -> None:
        if self._is_closed:
            return
        logger.error("Shutting down the executor. %s", reason)
        self.failure = reason
        self.close()
        if callback := self.on_failure:
            callback()

    def _replace(self, cause: BaseException) -> None:
        if not self.recovers:
            raise RuntimeError(f"A rank has failed: {cause}")
        began = time.monotonic()
        logger.warning("Restarting the ranks: %s", cause)
        self.generation += 1
        is_on_gpus = self.settings.placement.devices is not None
        # A GPU reports a stray kernel late, as an exception. The other ranks may only hang.
        if is_on_gpus and not (isinstance(cause, chipfork.Error) and is_death(cause)):
            self._distrust_kv_cache("a fault on a GPU may be behind this")
        while True:
            self._spend_budget(cause)
            try:
                self._await_new_workers()
                self._weights.before_restart()
                self._start_generation(self._recovery_timeout())
                break
            except chipfork.Error as failure:
                if failure.code == "CLOSED" or self._is_supervisor_dead():
                    raise
                cause = failure
                if is_death(failure) or failure.code == "DEADLINE_EXCEEDED":
                    logger.warning("Restarting the ranks again: %s", failure)
                elif self.kv_cache_since < self.generation and not any(self._weights.kept):
                    self._distrust_kv_cache(f"loading the weights may need its room: {failure}")
                else:
                    self._weights.after_failed_start(failure)
                    self._distrust_kv_cache("unfit weights may have gone into it")
        cache = "with their" if self.kv_cache_since < self.generation else "without a"
        seconds = time.monotonic() - began
        logger.warning("The ranks are back after %.3f s, %s KV cache.", seconds, cache)

    def _spend_budget(self, cause: BaseException) -> None:
        now, settings = time.monotonic(), self.settings
        while self._restarts and now - self._restarts[0] >= settings.restart_period:
            self._restarts.popleft()
        if len(self._restarts) >= settings.max_restarts:
            raise RuntimeError(
                f"The budget of {settings.max_restarts} restarts in {settings.restart_period:g} s "
                f"is spent: {cause}"
            )
        self._restarts.append(now)

    def _await_new_workers(self) -> None:
        """After a death the runtime replaces them all. After a hang or an exception, this does."""
        old, timeout = self._incarnations, self._recovery_timeout()
        while True:
            # Asked twice: while the first round waits for one, the others are replaced too.
            for _ in range(2):
                new = [chip.wait_ready(timeout) for chip in self._runtime.chips]
            if all(now > before for now, before in zip(new, old, strict=True)):
                break
            self._group.restart()
        self._incarnations = new

        if not self.keeps_kv_cache:
            self.kv_cache_since = self.generation
        with contextlib.suppress(TimeoutError):
            while True:
                if (death := self._deaths.next(0).error) and _is_crash(death):
                    self._distrust_kv_cache(f"it may have been overwritten before {death.message}")

    def _start_generation(self, timeout: float | None) -> None:
        self._remove_scratch()
        self._scratch = scratch = Scratch()
        if self.kv_cache_since == self.generation:
            for chip in self._runtime.chips:
                chip.free_persistent(_kv_cache.NAME)
        init_method = scratch.init_method
        if network_utils.aiter_requires_tcp_store():
            address = network_utils.get_loopback_ip(), network_utils.get_open_port()
            init_method = network_utils.get_distributed_init_method(*address)
        plan = _rank.Plan(
            self._pickled_config,
            self.settings.recovery,
            self.generation,
            scratch,
            init_method,
            self._weights.should_keep,
            self._journal.calls(),
            self._pickled_models,
        )
        kept = chipfork.per_rank(self._weights.kept)
        reports = self._group.with_label("start").submit(_rank.start, plan, kept).result(timeout)
        if not all(is_kv_cache_intact for _, is_kv_cache_intact in reports):
            self._distrust_kv_cache("a warm-up may have written to it")
        if self._weights.after_start([weights for weights, _ in reports]):
            logger.warning("The weights' files have changed since the engine started.")
            self._distrust_kv_cache("other weights went into it")

    def _remove_scratch(self) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch:
            scratch.remove()

    def _distrust_kv_cache(self, reason: str) -> None:
        if self.keeps_kv_cache and self.kv_cache_since != self.generation:
            logger.warning("Computing the KV cache again, as %s", reason)
        self.kv_cache_since = self.generation

    def _is_supervisor_dead(self) -> bool:
        return bool(self._runtime.inspect()["supervisor"]["exited"])

    def _recovery_timeout(self) -> float:
        return self.settings.step_timeout + 2 * self._start_seconds


def is_death(failure: chipfork.Error) -> bool:
    """Whether a call has failed because a rank has died, even one other than that which raised."""
    codes = failure.code, getattr(failure.__cause__, "code", None)
    return any(code in ("WORKER_DIED", "STALE_HANDLE", "START_FAILED") for code in codes)


def _is_crash(death: chipfork.Error) -> bool:
    """A worker that its device's fault has ended reports that instead of a signal."""
    return death.facts.get("signal") not in _KILLS
