"""A rank's KV cache in persistent memory, and keeping a replacement's warm-up out of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.v1.worker import utils as worker_utils

import chipfork

from ._memory import checksum, open_bytes
from ._patches import patched

NAME = "kv_cache"


class KVCache:
    """Its memory is marked as filled unless a start may have written to it, unknown to the engine."""

    def __init__(self, warms_up: bool) -> None:
        self.is_intact = True
        """Whether it holds what the last rank left."""
        self._warms_up = warms_up
        self._unmarked: chipfork.Persistent | None = None
        self._before: tuple[torch.UntypedStorage, int] | None = None

    def allocating(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile vLLM gets the persistent memory for its cache, and does not clear it."""
        return patched(worker_utils, "_allocate_kv_cache_buffer", self._allocate)

    @contextlib.contextmanager
    def preserved(self, runner: Any) -> Iterator[None]:
        """Has a warm-up write only to the null block, and checks that it did."""
        if self._before is None:
            yield
            return
        # Importing a GPU's runner may initialise the driver.
        from vllm.v1.worker.gpu.eplb_utils import preserve_serving_state

        blocks = runner.kv_cache_config.num_blocks
        # A kernel may see each block as several.
        null_blocks = [cache[: len(cache) // blocks] for cache in runner.kv_caches]
        copies = [block.clone() for block in null_blocks]
        with preserve_serving_state(runner):
            yield
        for block, copy in zip(null_blocks, copies, strict=True):
            block.copy_(copy)
        storage, wanted = self._before
        self.is_intact = checksum(storage) == wanted
        if self.is_intact:
            self.mark()

    def mark(self) -> None:
        """Called once the cache is intact, or the engine knows that it is not."""
        if self._unmarked:
            self._unmarked.mark_filled()
            self._unmarked = None

    def _allocate(self, size: int, device: torch.device) -> torch.Tensor:
        memory, data = open_bytes(NAME, size)
        self.is_intact = memory.is_filled
        if self.is_intact and self._warms_up:
            self._before = data.untyped_storage(), checksum(data.untyped_storage())
            self.is_intact = False
            memory.mark_unfilled()
        self._unmarked = None if self.is_intact else memory
        return data.view(torch.int8)
