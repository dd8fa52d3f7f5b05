"""A program written against what chipfork 0.1.1 added. It is frozen: never edit it.

It asserts only what that release documents, and needs only chipfork and its dependencies.
"""

import asyncio
import concurrent.futures.process
import faulthandler
import itertools
import logging.handlers
import os
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import chipfork
from chipfork import WorkerId, per_rank

PATIENCE = 60

# Shows in a worker only if that runs this script.
sys.released_script_has_run = True


def start(**options):
    return chipfork.Runtime(start_timeout=PATIENCE, stop_grace=PATIENCE, **options)


def done(task):
    return task.result(PATIENCE)


def fails(code, function, /, *args, **kwargs):
    """Calls `function`, waits if that gives a task, and returns the error."""
    try:
        value = function(*args, **kwargs)
        if isinstance(value, chipfork.Task):
            done(value)
    except chipfork.Error as error:
        assert error.code == code and isinstance(error.message, str), error
        return error
    raise AssertionError(f"{function} succeeded, and should give {code}")


def signalled():
    signal.raise_signal(signal.SIGTERM)
    print("signalled")
    worker = chipfork.context().worker
    assert worker.device is None or isinstance(worker.device, int)
    return os.sched_getaffinity(0), hasattr(sys, "released_script_has_run")


def options(folder):
    cpu = min(os.sched_getaffinity(0))
    with start(
        devices=[0],
        chip_cpus=[[cpu]],
        spin=0.0001,
        ignore_signals=[signal.SIGTERM],
        output_dir=folder,
        run_script=True,
    ) as rt:
        assert done(rt.chips[0].submit(signalled)) == ({cpu}, True)
    assert "signalled\n" in (folder / "chip0.log").read_text()


def count(end):
    yield from itertools.islice(itertools.count(), end)
    return "done"


async def count_later(end):
    for item in range(end):
        await asyncio.sleep(0)
        yield item


def answer_later(value):
    return concurrent.futures.ThreadPoolExecutor(1).submit(abs, value)


def complain():
    logging.getLogger("released").warning("logged")
    warnings.warn("warned", UserWarning)


def tasks(rt):
    chip = rt.chips[0]
    task = chip.submit(count, 3)
    items = task.items(timeout=PATIENCE)
    assert isinstance(items, chipfork.Items) and list(items) == [0, 1, 2] and done(task) == "done"
    endless = chip.submit(count, None)
    items = endless.items(PATIENCE)
    assert next(items) == 0
    endless.stop()
    fails("CANCELLED", done, endless)
    assert done(chip.submit(answer_later, -4)) == 4

    shared = rt.put(value=np.arange(3))
    assert isinstance(shared, chipfork.Shared)
    assert done(chip.submit(np.dot, shared, rt.chips[1].submit(np.ones, 3))) == 3

    error = fails("KERNEL_FAILED", chip.with_label(label="request 7").submit, {}.__getitem__, "key")
    assert isinstance(error, KeyError) and type(error.original) is KeyError and error.original.args == ("key",)
    assert error.facts["label"] == "request 7"
    with rt.record() as graph:
        chip.submit(divmod, 1, graph.input())
    assert fails("KERNEL_FAILED", graph.with_label("graph").launch, 0).facts["label"] == "graph"

    handler = logging.handlers.BufferingHandler(10)
    logging.getLogger("released").addHandler(handler)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        done(chip.submit(complain))
    assert [(record.getMessage(), record.worker) for record in handler.buffer] == [("logged", chip.id)]
    assert "warned" in [str(warning.message) for warning in warned]


def talk():
    comm = chipfork.context().comm
    rank, other = comm.rank, 1 - comm.rank
    own, theirs = np.array([[6, 1], [3, 2]])[[rank, other]]
    assert isinstance(comm, chipfork.Communicator) and comm.size == 2 and comm.subset(ranks=[1, 0]).rank == other
    comm.channel(channel=1).barrier()

    def in_place(call, **options):
        call(data=(data := own.copy()), **options)
        return data.tolist()

    def into(length, call, **options):
        call(source=own, destination=(data := np.zeros(length, own.dtype)), **options)
        return data.tolist()

    for op, expected in {"avg": [4, 1], "product": [18, 2], "bit_and": [2, 0], "bit_or": [7, 3], "bit_xor": [5, 3]}.items():
        assert in_place(comm.all_reduce, op=op) == expected
    assert in_place(comm.all_reduce) == [9, 3] and in_place(comm.broadcast, root=1) == [3, 2]
    assert in_place(comm.reduce, op="sum", root=1) == [[6, 1], [9, 3]][rank]
    assert into(4, comm.all_gather) == [6, 1, 3, 2]
    assert into(4, comm.gather, root=1) == [6, 1, 3, 2] or rank == 0
    assert into(1, comm.scatter, root=1) == [[3], [2]][rank]
    assert into(1, comm.reduce_scatter, op="max") == [[6], [2]][rank]
    assert into(2, comm.all_to_all) == [[6, 3], [1, 2]][rank]
    counts = [2 * rank, 2 * other]
    assert into(2, comm.all_to_all, source_counts=counts, destination_counts=counts) == theirs.tolist()

    sending, room = comm.isend(own, to=other, tag=7), np.zeros(3, own.dtype)
    received = comm.recv(room, source=None, tag=7)
    assert isinstance(received, chipfork.Received) and (received.source, received.count) == (other, 2)
    sending.wait()
    receiving = comm.irecv(room[2:], source=other, tag=8)
    comm.send(own[:1], to=other, tag=8)
    assert isinstance(receiving, chipfork.Request) and receiving.wait() == receiving.test()
    assert room.tolist() == [*theirs, theirs[0]]
    return rank


def groups(rt):
    group, gate = rt.group(), rt.signal()
    assert done(group.submit(talk)) == [0, 1] and done(group.with_result_of(rank=1).submit(talk)) == 1
    assert list(group.submit(count, per_rank([1, 2])).items(PATIENCE)) == [[0, 0], [None, 1]]

    # One rank's answer comes while the other is held.
    rt.chips[0].wait_value(gate, 1)
    assert done(group.with_result_of(1, wait_for_all=False).submit(abs, per_rank([-1, -2]))) == 2
    rt.chips[1].wait_value(gate, 1)
    stopped = group.with_label("ranks").submit(abs, 0)
    stopped.stop()
    gate.set(1)
    assert fails("CANCELLED", done, stopped).facts["label"] == "ranks"

    for dtype, op, expected in ("bool", "product", [False, True]), ("complex64", "avg", [0.5, 1]):
        windows, copy = group.vmm_windows(2, dtype), np.zeros(2, dtype)
        windows[0].upload([True, True])
        windows[1].upload([False, True])
        group.all_reduce(windows, op=op)
        windows[0].download(destination=copy)
        assert copy.tolist() == expected

    ours, theirs = socket.socketpair()
    with ours, theirs:
        windows[0].export().send(connection=ours)
        handle = chipfork.WindowHandle.receive(connection=theirs)
    imported = rt.chips[1].import_window(handle=handle, shape=2, dtype="complex64", peers=[0])
    assert imported.to_numpy().tolist() == expected


class Shard:
    def __init__(self):
        context = chipfork.context()
        weights = context.persistent(name="weights", shape=2, dtype="int32")
        if not weights.is_filled:
            weights.array[0] = 10 + context.worker.incarnation
            weights.mark_filled()
        self.weights = weights.array

        scratch = context.persistent("scratch", 1, "uint8")
        scratch.mark_filled()
        scratch.mark_unfilled()
        assert isinstance(scratch, chipfork.Persistent) and scratch.name == "scratch" and not scratch.is_filled
        scratch.free()
        assert not context.free_persistent(name="scratch")

    def step(self, fail=False):
        self.cache += self.weights[0]
        if fail:
            raise ValueError
        return int(self.cache[0])


def objects(rt):
    model, caches = rt.group().create(Shard), rt.group().vmm_windows(1, "int32")
    model.bind_durable(attribute="cache", buffer=per_rank(caches))
    assert fails("KERNEL_FAILED", model[1].with_label("model").submit, "step", True).facts["label"] == "model"
    assert {"name": "weights", "worker": WorkerId("chip", 1), "bytes": 8, "filled": True} in [
        {key: piece[key] for key in ("name", "worker", "bytes", "filled")} for piece in rt.persistent()
    ]
    rt.chips[1].restart()
    fails("STALE_HANDLE", model[1].submit, "step")
    recovery = model.recover()
    assert isinstance(recovery, chipfork.Recovery) and recovery.result(PATIENCE) == [1]
    assert done(model.with_result_of(1, wait_for_all=False).submit("step")) == 20
    assert rt.chips[1].free_persistent(name="weights") and not rt.chips[1].free_persistent("weights")
    model.close()
    assert len(rt.inspect(stacks=True)["workers"]) == len(chipfork.inspect(os.getpid(), stacks=False)[0]["workers"]) == 2


def features(folder):
    with start(chips=2, preload=["numpy", "asyncio"]) as rt:
        for part in tasks, groups, objects:
            part(rt)


def epoch():
    return chipfork.context().worker.epoch


async def serve():
    options = {"chips": 2, "restart": "group", "restart_on_error": True, "preload": ["asyncio"]}
    async with await chipfork.run_async(start, **options) as rt:
        group, events = rt.group(), rt.events()
        assert [item async for item in rt.chips[0].submit(count_later, 2).items()] == [0, 1]
        assert await rt.chips[0].submit(asyncio.sleep, 0, "awaited") == "awaited"
        model = group.create(dict)
        await chipfork.run_async(rt.sync, timeout=PATIENCE)
        await chipfork.run_async(group.restart)
        async for event in events:
            assert event.kind == "died"
            break
        assert await model.recover() == [0, 1] and await group.submit(epoch) == [1, 1]
        errors = await chipfork.run_async(group.submit(int, "bad batch").errors, PATIENCE)
        assert "KERNEL_FAILED" in [error.code for error in errors.values()]
        assert await group.submit(epoch) == [2, 2]
    fails("CLOSED", rt.chips[0].submit, epoch)


def event_loop(folder):
    asyncio.run(asyncio.wait_for(serve(), 3 * PATIENCE))


def die_once(path):
    if not os.path.exists(path):
        os.mkdir(path)
        os._exit(1)
    return "retried"


def executors(folder):
    options = {"mp_context": None, "initializer": os.chdir, "initargs": (folder,), "max_tasks_per_child": 9, "retries": 0}
    with chipfork.Executor(max_workers=1, **options) as pool:
        assert isinstance(pool, concurrent.futures.Executor) and folder.samefile(done(pool.submit(os.getcwd)))
        assert list(pool.map(pow, range(4), [2] * 4, timeout=PATIENCE, chunksize=2)) == [0, 1, 4, 9]
        error = pool.submit(os._exit, 1).exception(PATIENCE)
        assert isinstance(error, concurrent.futures.process.BrokenProcessPool) and error.code == "WORKER_DIED"
        pool.shutdown(wait=True, cancel_futures=True)

    cpus = os.sched_getaffinity(0)
    with start(hosts=1, host_cpus=[cpus], standby=True, prefix_output=True, restart_backoff=(0.001, 0.002)) as rt:
        assert rt.hosts[0].wait_standby(timeout=PATIENCE) not in (0, None, rt.hosts[0].pid)
        with rt.executor(workers="hosts", initializer=abs, initargs=(0,), max_tasks_per_child=1, retries=1) as pool:
            assert done(pool.submit(die_once, path=str(folder / "died"))) == "retried"
            assert done(pool.submit(os.getpid)) != done(pool.submit(os.getpid))


def launcher(folder):
    (folder / "job.py").write_text("import os\nos.mkdir(os.environ['RANK'] + ' of ' + os.environ['WORLD_SIZE'])\n")
    main = "import chipfork.run; raise SystemExit(chipfork.run.main(['--standalone', '--nproc-per-node', '2', 'job.py']))"
    subprocess.run([sys.executable, "-c", main], cwd=folder, check=True, timeout=PATIENCE)
    assert (folder / "0 of 2").exists() and (folder / "1 of 2").exists()


if __name__ == "__main__":
    if not __debug__:
        sys.exit("this program checks by `assert`; run it without -O")
    faulthandler.dump_traceback_later(300, exit=True)
    for scenario in options, features, event_loop, executors, launcher:
        print(scenario.__name__, flush=True)
        with tempfile.TemporaryDirectory() as name:
            scenario(Path(name))
    print("passed")
