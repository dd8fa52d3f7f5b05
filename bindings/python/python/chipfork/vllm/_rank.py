"""What runs in a chip's worker: one of vLLM's workers, without its queues, pipes and signals."""

from __future__ import annotations

import contextlib
import fcntl
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.config import CompilationMode
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.logger import configure_logging_if_needed, init_logger
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.tracing import maybe_init_worker_tracer
from vllm.utils.torch_utils import set_random_seed
from vllm.utils.watch_dog import get_watch_dog, start_watch_dog
from vllm.v1.executor.multiproc_executor import WorkerProc
from vllm.v1.executor.vllm_net_devices import set_worker_net_device
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

import chipfork

from . import _gpu
from ._journal import Call
from ._kv_cache import KVCache
from ._scratch import Scratch
from ._settings import Recovery
from ._weights import Description, Report, Weights

logger = init_logger("vllm.chipfork")


@dataclass
class Plan:
    """How a generation of ranks starts."""

    pickled_config: bytes
    recovery: Recovery
    generation: int
    scratch: Scratch
    init_method: str
    should_keep_weights: bool
    journal: list[Call]
    pickled_models: bytes
    """The engine's registry of model classes, to which the application may have added."""


class Rank:
    def __init__(self, plan: Plan, kept: Description | None) -> None:
        self._index = index = chipfork.context().worker.rank
        self._config = config = pickle.loads(plan.pickled_config)
        self._plan, parallel = plan, config.parallel_config
        self._gpu = chipfork.context().worker.device
        self.kv_cache = KVCache(warms_up=self._gpu is not None)
        self._busy = threading.Condition()
        self._is_polled = config.kv_transfer_config is not None
        self._has_threads = self._is_polled or bool(config.watchdog_config.dump_dir)

        if config.logging_config:
            configure_logging_if_needed(config.logging_config)
        if parallel.assigned_physical_gpu_ids is not None:
            set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
        set_worker_net_device(index, config)
        maybe_init_worker_tracer("vllm.worker", "worker", f"Worker_{index}")

        self._worker = worker = WorkerWrapperBase(rpc_rank=index, global_rank=index)
        arguments = {
            "vllm_config": config,
            "local_rank": index,
            "rank": index,
            "distributed_init_method": plan.init_method,
            "is_driver_worker": index % parallel.tensor_parallel_size == 0,
            "shared_worker_lock": _FileLock(plan.scratch.lock_file),
        }
        worker.init_worker([arguments] * parallel.world_size)
        WorkerProc.setup_proc_title_and_log_prefix(parallel.enable_expert_parallel)
        with plan.scratch.for_message_queues():
            if self._gpu is None:
                worker.init_device()
            else:
                _gpu.init_device(worker, self._gpu, is_replacement=plan.generation > 0)
        WorkerProc.setup_proc_title_and_log_prefix(parallel.enable_expert_parallel)

        self.weights = Weights(config, kept, plan.should_keep_weights)
        if plan.recovery == "off":
            worker.load_model()
        else:
            self.weights.load(worker.load_model)
        current_platform.update_block_size_for_backend(config)
        envs.enable_envs_cache()

        self._output_thread = None
        if config.scheduler_config.async_scheduling:
            self._output_thread = ThreadPoolExecutor(1, "WorkerAsyncOutputCopy", self._set_device)
        if self._is_polled:
            threading.Thread(target=self._poll_kv_transfers, daemon=True).start()
        start_watch_dog(f"worker_{index}", config.watchdog_config, logger)
        self._idle = contextlib.ExitStack()
        self._idle.enter_context(get_watch_dog().disable())
        if plan.generation:
            self._replay(plan.journal)

    def call(self, call: Call, output_rank: int | None) -> Any:
        self.kv_cache.mark()
        with self._turn() if self._has_threads else contextlib.nullcontext():
            try:
                output = self._run(call)
            finally:
                if call.is_unknown:
                    self.weights.after_unknown_call()
        if output_rank not in (None, self._index):
            return None
        if not isinstance(output, AsyncModelRunnerOutput):
            return output
        # A future answers late, so the next step starts while the device finishes this one.
        thread = self._output_thread
        return thread.submit(output.get_output) if thread else output.get_output()

    def shutdown(self) -> None:
        with self._turn():
            self._is_polled = False
            self._worker.shutdown()
            destroy_model_parallel()
            destroy_distributed_environment()

    def _run(self, call: Call) -> Any:
        method, args, kwargs = call
        if not isinstance(method, str):
            return method(self._worker, *args, **kwargs)
        if method == "initialize_from_config" and self._plan.recovery == "kv_cache":
            with self.kv_cache.allocating():
                return self._worker.initialize_from_config(*args, **kwargs)
        return getattr(self._worker, method)(*args, **kwargs)

    def _replay(self, journal: list[Call]) -> None:
        is_on_gpu, worker = self._gpu is not None, self._worker
        is_on_cpu = not is_on_gpu and current_platform.is_cpu()
        is_compiled = self._config.compilation_config.mode != CompilationMode.NONE
        for call in journal:
            if call.method == "determine_available_memory" and is_on_gpu:
                _gpu.run_largest_step(worker)
            elif call.method == "determine_available_memory" and is_on_cpu:
                if is_compiled:
                    worker.model_runner.warming_up_model()
            elif call.method == "compile_or_warm_up_model":
                # The CPU has no graphs to capture, so its first step need not wait for this.
                if not is_on_cpu:
                    with self.kv_cache.preserved(worker.model_runner):
                        self._run(call)
            elif call.method in ("add_lora", "pin_lora"):
                try:
                    self._run(call)
                except Exception as failure:
                    # Its files may be gone. Only the requests that need it should fail.
                    logger.warning("A replacement cannot repeat %s: %s", call.name, failure)
            else:
                self._run(call)
        # With the first seed again, requests without a seed would repeat earlier ones' samples.
        seed = (self._config.model_config.seed + self._plan.generation) % 2**32
        set_random_seed(seed, self._config.parallel_config.data_parallel_index)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Keeps the polling thread out, and has the watchdog count."""
        with self._busy:
            self._idle.close()
            get_watch_dog().feed()
            try:
                yield
            finally:
                self._idle.enter_context(get_watch_dog().disable())
                self._busy.notify()

    def _poll_kv_transfers(self) -> None:
        """A KV connector may ask to be polled between calls."""
        self._set_device()
        with self._busy:
            self._busy.wait()
            while self._is_polled:
                due = self._worker.next_kv_transfer_poll_time()
                if not self._busy.wait(None if due is None else due - time.monotonic()):
                    self._worker.poll_kv_transfers()

    def _set_device(self) -> None:
        current_platform.set_device(self._worker.device)


class _FileLock:
    """A lock among the ranks. Unlike a semaphore, it is released when its holder is killed."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        self._file = open(self._path, "a")
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        self._file.close()


# The kernels. They are functions because building a `Remote` cannot be given a timeout.


def start(plan: Plan, kept: Description | None) -> tuple[Report, bool]:
    """Also returns whether the KV cache is as the last rank left it."""
    ModelRegistry.models.update(pickle.loads(plan.pickled_models))
    loader_utils._MODEL_ARCH_BY_HASH.clear()  # The preload has looked the model up.
    chipfork.context().state = rank = Rank(plan, kept)
    return rank.weights.report(), rank.kv_cache.is_intact


def call(
    method: str | Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    output_rank: int | None,
) -> Any:
    return _rank().call(Call(method, args, kwargs), output_rank)


def follow_weights() -> Report:
    weights = _rank().weights
    weights.follow_changes()
    return weights.report()


def shutdown() -> None:
    _rank().shutdown()


def _rank() -> Rank:
    rank: Rank | None = chipfork.context().state
    if rank is None:
        raise chipfork.Error("STALE_HANDLE", "this rank has been replaced")
    return rank
