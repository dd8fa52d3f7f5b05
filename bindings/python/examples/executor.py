"""An inference engine's executor: a small torch.nn model, sharded over two chips.

Each rank holds half of the hidden layer. Its weights lie in a window, which outlives the worker, so
recovering from a crash reloads nothing.
"""

import os
import signal

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import chipfork

RANKS, BATCH, WIDTH, HIDDEN = 2, 4, 16, 64


def mlp(hidden):
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH, bias=False))


class Shard:
    """Lives in a chip's worker."""

    def __init__(self):
        self.layers = mlp(HIDDEN // RANKS).requires_grad_(False)
        self.steps = 0

    def use_weights(self):
        # The parameters become views of the bound window.
        vector_to_parameters(torch.from_dlpack(self.weights), self.layers.parameters())

    def forward(self, batch, partial):
        torch.from_dlpack(partial).copy_(self.layers(torch.from_dlpack(batch)))
        self.steps += 1
        return self.steps


class Executor:
    def __init__(self, rt, model):
        self.group = rt.group()
        self.batch = rt.fork_shm((BATCH, WIDTH), "float32")
        self.partials = self.group.vmm_windows((BATCH, WIDTH), "float32")
        self.shards = self.group.create(Shard)
        up, _, down = model
        parts = up.weight.chunk(RANKS), up.bias.chunk(RANKS), down.weight.chunk(RANKS, dim=1)
        for rank, chip in enumerate(self.group.chips):
            values = parameters_to_vector(part[rank].contiguous() for part in parts).detach()
            weights = chip.vmm_window(values.shape, "float32")
            weights.upload(values.numpy())
            self.shards[rank].bind("weights", weights)
        self.shards.submit("use_weights").result()

    def step(self, batch):
        torch.from_dlpack(self.batch).copy_(batch)
        partials = chipfork.per_rank(map(chipfork.out, self.partials))
        steps = self.shards.with_result_of(0).submit("forward", self.batch, partials)
        summed = self.group.all_reduce(self.partials)
        count, _ = steps.result(), summed.result()
        return count, torch.from_numpy(self.partials[0].to_numpy())

    def recover(self):
        self.shards.rebuild()
        self.shards.submit("use_weights").result()


def check(executor, model):
    batch = torch.randn(BATCH, WIDTH)
    count, output = executor.step(batch)
    torch.testing.assert_close(output, model(batch).detach())
    print(f"step {count} matches the whole model")


torch.manual_seed(0)
model = mlp(HIDDEN)
with chipfork.Runtime(chips=RANKS, preload=["torch"], env={"OMP_NUM_THREADS": "1"}) as rt:
    executor = Executor(rt, model)
    check(executor, model)
    check(executor, model)

    events = rt.events()
    os.kill(rt.chips[1].pid, signal.SIGKILL)
    print(events.next(timeout=30).error)
    executor.recover()
    check(executor, model)
