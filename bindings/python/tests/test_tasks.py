"""Tasks as futures: waiting, cancelling, deadlines, threads and asyncio."""

import _thread
import asyncio
import gc
import os
import signal
import sys
import threading
import time
from concurrent import futures

import pytest

import chipfork
from rig import DEADLINE, eventually, failure, held, refused, value


def test_wait_and_as_completed_mix_tasks_with_other_futures(rt):
    with futures.ThreadPoolExecutor(1) as pool:
        with held(rt, rt.chips[0]):
            slow, group = rt.chips[0].submit(abs, -1), rt.group().submit(abs, -2)
            quick = {rt.hosts[0].submit(abs, -3), pool.submit(abs, -4)}
            in_order = futures.as_completed([slow, group, *quick], DEADLINE)
            assert {next(in_order), next(in_order)} == quick
            assert futures.wait([slow, group], timeout=0).not_done == {slow, group}
        assert set(in_order) == {slow, group}
    assert (slow.result(), group.result()) == (1, [2, 2])


def test_wait_returns_at_the_first_exception(rt):
    with held(rt, rt.chips[0]):
        slow, bad = rt.chips[0].submit(int), rt.hosts[0].submit(int, "x")
        assert futures.wait([slow, bad], DEADLINE, futures.FIRST_EXCEPTION).done == {bad}
    assert bad.exception().type_name == "ValueError"


def test_tasks_can_be_awaited(rt):
    async def main():
        with held(rt, rt.chips[0]):
            slow = asyncio.ensure_future(rt.chips[0].submit(abs, -1))
            assert await asyncio.gather(*(rt.hosts[0].submit(abs, -n) for n in (2, 3))) == [2, 3]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(late := rt.chips[0].submit(abs, -4), 0.01)
        with refused("KERNEL_FAILED"):
            await rt.hosts[0].submit(int, "x")
        return await slow, await rt.group().submit(abs, -5), late.cancelled()

    assert asyncio.run(main()) == (1, [5, 5], True)


def test_a_timeout_leaves_the_task_running(rt):
    with held(rt, rt.hosts[0]):
        task = rt.hosts[0].submit(abs, -1)
        with refused("DEADLINE_EXCEEDED") as caught:
            task.result(0)
        assert isinstance(caught.value, futures.TimeoutError) and not task.done()
    eventually(task.done)
    assert task.result(0) == 1 and not task.cancel()


def test_a_cancelled_task_never_runs(rt):
    mark, seen = rt.fork_shm(1, "int8"), []
    view = mark.numpy()
    with held(rt, rt.hosts[0]):
        task = rt.hosts[0].submit(lambda it: it.fill(1), chipfork.out(mark))
        task.add_done_callback(seen.append)
        assert task.cancel() and task.cancel() and task.cancelled()
        assert futures.wait([task], DEADLINE).done == {task}
    with pytest.raises(futures.CancelledError):
        task.result()
    rt.sync()
    eventually(lambda: seen == [task])
    assert view[0] == 0


def test_cancelling_a_group_task_says_whether_that_ended_it(rt):
    with held(rt, rt.chips[1]):
        task = rt.group().submit(abs, -1)
        value(rt.chips[0], int)
        assert task.cancel() and task.cancelled()
    assert {rank: it.code for rank, it in task.errors(DEADLINE).items()} == {1: "CANCELLED"}

    ended = rt.group().submit(abs, -1)
    eventually(ended.done)
    assert not ended.cancel() and ended.result(0) == [1, 1]


def test_a_kernel_that_raises_cancelled_ends_an_await(rt):
    def give_up():
        raise chipfork.Error("CANCELLED", "by the kernel")

    async def main():
        with refused("CANCELLED", "by the kernel"):
            await asyncio.wait_for(rt.hosts[0].submit(give_up), DEADLINE)

    asyncio.run(main())


def test_a_callback_that_exits_does_not_stop_later_ones(rt):
    host, seen = rt.hosts[0], []
    with held(rt, host):
        host.submit(int).add_done_callback(lambda _: sys.exit())
        host.submit(int).add_done_callback(seen.append)
    eventually(lambda: seen)


def test_threads_share_tasks_while_callbacks_fire_once(rt):
    seen = []

    def wait_or_watch(task):
        task.add_done_callback(seen.append)
        return task.result(DEADLINE)

    with futures.ThreadPoolExecutor(4) as pool:
        for number in range(200):
            with held(rt, rt.hosts[0]):
                task = rt.hosts[0].submit(list, [number])
                waits = [pool.submit(task.result, DEADLINE), pool.submit(wait_or_watch, task)]
            assert futures.wait([task], DEADLINE).done
            assert waits[0].result() is waits[1].result()
    eventually(lambda: len(seen) == len(set(seen)) == 200)


@pytest.mark.parametrize(
    "wait",
    [
        lambda rt, buffer: rt.hosts[0].submit(int).result(),
        lambda rt, buffer: futures.wait([rt.hosts[0].submit(int)]),
        lambda rt, buffer: [rt.hosts[0].submit(int) for _ in range(2000)],
        lambda rt, buffer: rt.sync(),
        lambda rt, buffer: buffer.numpy(),
        lambda rt, buffer: buffer.to_numpy(),
        lambda rt, buffer: rt.signal().wait(1),
        lambda rt, buffer: rt.events().next(),
    ],
    ids=["result", "wait", "full ring", "sync", "numpy", "to_numpy", "signal", "events"],
)
def test_a_wait_lets_threads_run_and_answers_ctrl_c(rt, wait):
    buffer = rt.fork_shm(1, "int8")
    with held(rt, rt.hosts[0]):
        task = rt.hosts[0].submit(len, chipfork.out(buffer))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            wait(rt, buffer)
    assert task.result(DEADLINE) == 1


def test_a_late_kernel_may_stop_itself_or_else_is_killed(rt):
    def cooperate():
        while not chipfork.context().should_stop():
            pass

    host, pid = rt.hosts[0], rt.hosts[0].pid
    assert failure(host.with_deadline(0.3).submit(cooperate)).code == "DEADLINE_EXCEEDED"
    assert host.pid == pid
    with chipfork.Runtime(hosts=1) as impatient:
        host = impatient.hosts[0]
        assert failure(host.with_deadline(0.5).submit(time.sleep, 600)).code == "DEADLINE_EXCEEDED"
        assert value(host, abs, -1) == 1


def test_sync_raises_a_failure_that_nobody_saw(rt):
    eventually(rt.hosts[0].submit(int, "x").done)
    with refused("KERNEL_FAILED", "invalid literal"):
        rt.sync()


def test_a_collector_on_another_thread_waits_for_no_worker(rt):
    with held(rt, rt.chips[0]):
        window = rt.chips[0].vmm_window(8, "int8", peers=[1])
        task = rt.chips[0].submit(len, window)
        cycle = [window, rt.chips[0].submit(int), rt.group([1]).create(dict)]
        cycle.append(cycle)
        del cycle, window
        collector = threading.Thread(target=gc.collect)
        collector.start()
        collector.join(DEADLINE)
        assert not collector.is_alive()
    assert task.result(DEADLINE) == 8


def test_a_signal_handlers_timeout_error_ends_a_wait(rt):
    def give_up(*_):
        raise TimeoutError("the handler's")

    def is_waiting():
        return sys._current_frames()[main].f_code.co_name in ("wait", "wait_in_slices", "<lambda>")

    def interrupt():
        eventually(is_waiting)
        signal.pthread_kill(main, signal.SIGUSR1)

    main, never = threading.get_ident(), rt.signal()
    earlier = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError, match="the handler's"):
            _thread.start_new_thread(interrupt, ())
            never.wait(1, DEADLINE)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
