"""The communicator, streaming, stopping, restarts and persistent memory, used together."""

import asyncio
import itertools
import threading
import time

import numpy as np
import pytest

import chipfork
from rig import DEADLINE, kill, refused


class Shard:
    def __init__(self):
        context = chipfork.context()
        kept = context.persistent("weights", (4, 4), "float32")
        self.has_loaded = not kept.is_filled
        if not kept.is_filled:
            kept.array[:] = np.roll(np.eye(4), 1, axis=0) / 2
            kept.mark_filled()
        self.weights, self.comm = kept.array, context.comm
        self.comm.barrier()

    def generate(self, x, steps=None, failing_step=None):
        comm = chipfork.context().comm
        for step in itertools.islice(itertools.count(), steps):
            if step == failing_step and comm.rank == 1:
                raise ValueError("on purpose")
            x = self.weights @ x
            comm.all_reduce(x)
            yield int(x.argmax())

    async def generate_async(self, x, steps=None):
        for token in self.generate(x, steps):
            yield token

    def count(self, _):
        yield from itertools.count()

    async def total(self):
        self.comm.barrier()
        await asyncio.sleep(0.001)
        x = np.ones(1)
        self.comm.all_reduce(x)
        return x[0]

    def identity(self):
        return chipfork.context().worker.incarnation, self.has_loaded


X = np.array([1, 0, 0, 0], "float32")


@pytest.fixture(scope="module")
def serving():
    options = {"restart": "group", "restart_on_error": True, "standby": True}
    preload = ["numpy", "pytest"]
    with chipfork.Runtime(chips=2, stop_grace=DEADLINE, preload=preload, **options) as runtime:
        yield runtime, runtime.group().create(Shard)


@pytest.fixture
def model(serving):
    runtime, model = serving
    model.recover()
    yield model
    runtime.sync(DEADLINE)


def identities(model):
    return model.submit("identity").result(DEADLINE)


def tokens_until(model, end):
    task, tokens = model.with_result_of(0).submit("generate", X), []
    for token in task.items(DEADLINE):
        tokens.append(token)
        if token == end:
            task.stop()
    with refused("CANCELLED"):
        task.result(DEADLINE)
    return tokens


@pytest.mark.parametrize("mishap", ["restart", "group restart", "kill", "exception"])
def test_a_model_serves_again_without_loading_its_weights(serving, model, mishap):
    rt, before = serving[0], identities(model)
    assert tokens_until(model, 0) == [1, 2, 3, 0]
    assert identities(model) == before
    if mishap == "restart":
        rt.chips[1].restart()
    elif mishap == "group restart":
        rt.group().restart()
    else:
        failing_step = 2 if mishap == "exception" else None
        task = model.with_result_of(0).submit("generate", X, failing_step=failing_step)
        items = task.items(DEADLINE)
        assert next(items) == 1
        if mishap == "kill":
            kill(rt, rt.chips[1])
        with pytest.raises(chipfork.Error) as caught:
            list(items)
        assert caught.value.code == ("WORKER_DIED" if mishap == "kill" else "KERNEL_FAILED")
        assert caught.value.facts["worker"] == rt.chips[1].id
    assert model.recover().result() == [0, 1]
    assert identities(model) == [(incarnation + 1, False) for incarnation, _ in before]
    assert tokens_until(model, 3) == [1, 2, 3]


@pytest.mark.parametrize("wait_for_all", [True, False])
@pytest.mark.parametrize("method", ["generate", "generate_async", "count"])
def test_leaving_the_loop_restarts_nobody(model, method, wait_for_all):
    before = identities(model)
    for _ in model.with_result_of(0, wait_for_all=wait_for_all).submit(method, X).items(DEADLINE):
        break
    assert identities(model) == before


def test_a_coroutine_that_has_used_a_kept_communicator_keeps_its_stream(model):
    tasks = [model.submit("total") for _ in range(3)]
    assert [task.result(DEADLINE) for task in tasks] == [[2, 2]] * 3


def test_a_coroutine_that_has_left_its_stream_never_joins_a_later_task(rt):
    class Late:
        def __init__(self):
            self.comm = chipfork.context().comm
            self.is_next_running, self.has_tried = threading.Event(), threading.Event()

        async def first(self):
            await asyncio.to_thread(self.is_next_running.wait)
            try:
                self.comm.barrier()
            finally:
                self.has_tried.set()

        def second(self):
            self.is_next_running.set()
            assert self.has_tried.wait(DEADLINE)

    late = rt.group().create(Late)
    first = late.submit("first")
    late.submit("second").result(DEADLINE)
    errors = first.errors(DEADLINE).values()
    assert [(it.code, "gave up" in it.message) for it in errors] == [("INVALID_PROGRAM", True)] * 2


def test_a_peers_failure_before_the_first_await_does_not_cancel_a_coroutine(rt):
    async def step():
        context = chipfork.context()
        if context.rank == 0:
            await asyncio.sleep(0.001)
            raise ValueError("on purpose")
        while not context.should_stop():
            time.sleep(0.001)  # noqa: ASYNC251
        # A slow first step, during which the kernel's thread looks for a stop.
        time.sleep(0.3)  # noqa: ASYNC251
        await asyncio.sleep(0.01)

    assert list(rt.group().submit(step).errors(DEADLINE)) == [0]


def test_a_coroutine_sees_its_peers_failure_and_keeps_its_own_outcome(rt):
    async def step():
        context = chipfork.context()
        await asyncio.sleep(0.001)
        if context.rank == 0:
            raise ValueError("on purpose")
        while not context.should_stop():
            await asyncio.sleep(0.001)

    assert list(rt.group().submit(step).errors(DEADLINE)) == [0]
