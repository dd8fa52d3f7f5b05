"""Copies, files, signals, collectives, inspection and injected faults."""

import os

import numpy as np
import pytest

import chipfork
from rig import DEADLINE, failure, held, refused, value


def contents(buffers):
    return [buffer.to_numpy().tolist() for buffer in buffers]


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "int64", "complex64", "complex"])
def test_fill_inject_and_copies_follow_one_another(rt, dtype):
    first, second = (chip.device_malloc(4, dtype) for chip in rt.chips)
    host = rt.fork_shm((2, 2), dtype)
    rt.chips[0].fill(first, 7)
    rt.chips[0].stream(1).inject(first[1:], [1, 2])
    rt.copy_staged(first, second)
    rt.chips[1].stream(2).copy(second, host)
    assert host.numpy().tolist() == [[7, 1], [2, 7]]


def test_bad_transfers_are_refused(rt):
    chip, floats = rt.chips[0], rt.fork_shm(4096, "float32")
    for code, attempt in [
        ("TYPE_MISMATCH", lambda: chip.copy(floats, rt.fork_shm(4096, "int32"))),
        ("INVALID_ARGUMENT", lambda: chip.copy(floats[:1], floats[1:])),
        ("INVALID_ARGUMENT", lambda: chip.copy(np.ones(1), floats)),
        ("INVALID_ARGUMENT", lambda: chip.fill(floats, [1, 2])),
        ("TYPE_MISMATCH", lambda: chip.fill(floats, 1j)),
        ("NOT_SUPPORTED", lambda: chip.inject(floats, np.ones(4096))),
        ("OUT_OF_BOUNDS", lambda: chip.inject(floats[:1], [1, 2])),
        ("INVALID_ARGUMENT", lambda: chip.stream(99)),
        ("INVALID_ARGUMENT", lambda: chip.wait_value(3, 3)),
        ("INVALID_ARGUMENT", lambda: chip.vmm_window(4, "int8", capacity=2)),
        ("INVALID_ARGUMENT", lambda: chip.vmm_window(4, "int8").grow(3)),
    ]:
        with refused(code):
            attempt()


def test_files_go_to_and_from_device_memory(rt, tmp_path):
    chip, path = rt.chips[0], tmp_path / "data"
    source, target = chip.device_malloc(4, "uint8"), chip.vmm_window(8, "uint8")
    chip.inject(source, b"abcd")
    assert chip.write_file(source, path, offset=2).result(DEADLINE) == 4
    assert path.read_bytes() == b"\0\0abcd"
    assert chip.read_file(path, target, offset=3, buffered=True).result(DEADLINE) == 3
    assert target.to_numpy().tobytes() == b"bcd" + bytes(5)
    assert failure(chip.read_file(tmp_path / "absent", target)).facts["errno"] == 2


def test_signals_join_streams_and_the_application(rt):
    signal = rt.signal()
    rt.chips[0].wait_value(signal, 1)
    rt.chips[0].write_value(signal, 2**64 - 1)
    assert signal.get() == 0
    signal.set(1)
    signal.wait(2, DEADLINE)
    assert signal.get() == 2**64 - 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "int64"])
def test_collectives(rt, dtype):
    group = rt.group()
    sources, mixed, parts, wholes = (group.vmm_windows(size, dtype) for size in (2, 2, 1, 4))
    sources[0].upload([1, 4])
    sources[1].upload([3, 2])
    group.all_gather(sources, wholes)
    group.all_to_all(sources, mixed)
    group.reduce_scatter(sources, parts, "max")
    assert contents(wholes + mixed + parts) == [[1, 4, 3, 2]] * 2 + [[1, 3], [4, 2], [3], [4]]
    assert group.all_reduce(sources).result(DEADLINE) is None
    group.broadcast(mixed, root=1)
    assert contents(sources + mixed) == [[4, 6], [4, 6], [4, 2], [4, 2]]


@pytest.mark.parametrize(
    ("dtype", "op", "values", "expected"),
    [
        ("bool", "sum", [True, True], True),
        ("uint8", "avg", [200, 255], 227),
        ("int16", "bit_xor", [-1, 5], -6),
        ("complex64", "product", [1 + 2j, 3 + 4j], -5 + 10j),
        ("complex128", "sum", [1 + 2j, 3 + 4j], 4 + 6j),
    ],
)
def test_reductions_take_every_dtype(rt, dtype, op, values, expected):
    buffers = [rt.fork_shm(3, dtype) for _ in values]
    for buffer, number in zip(buffers, values, strict=True):
        buffer.numpy()[:] = number
    rt.group().all_reduce(buffers, op).result(DEADLINE)
    assert [buffer.numpy().tolist() for buffer in buffers] == [[expected] * 3] * 2


def test_bad_collectives_are_refused(rt):
    group = rt.group()
    odd, small = group.vmm_windows(3, "int32"), group.vmm_windows(1, "int8")
    for code, attempt in [
        ("INVALID_ARGUMENT", lambda: group.all_reduce([])),
        ("INVALID_ARGUMENT", lambda: group.all_reduce(odd, "mean")),
        ("INVALID_ARGUMENT", lambda: group.all_reduce([odd[0], odd[1][1:]])),
        ("INVALID_ARGUMENT", lambda: group.all_to_all(odd, group.vmm_windows(3, "int32"))),
        ("NOT_SUPPORTED", lambda: group.all_reduce(group.vmm_windows(1, "float32"), "bit_or")),
        ("TYPE_MISMATCH", lambda: group.all_gather(small, odd)),
        ("INVALID_ARGUMENT", lambda: group.submit(abs, chipfork.per_rank([1]))),
        ("INVALID_ARGUMENT", lambda: rt.chips[0].submit(abs, chipfork.per_rank([1]))),
        ("INVALID_ARGUMENT", lambda: rt.group([0, 0])),
    ]:
        with refused(code):
            attempt()


def test_a_rank_that_fails_releases_the_others_from_their_barrier(rt):
    def meet(divisor):
        context = chipfork.context()
        share = context.rank / divisor
        context.barrier()
        return context.worker.rank, share

    assert value(rt.group([1, 0]), meet, 1) == [(1, 0), (0, 1)]
    task = rt.group().submit(meet, chipfork.per_rank([1, 0]))
    assert failure(task).type_name == "ZeroDivisionError"
    assert task.errors(DEADLINE)[0].code == "UPSTREAM_FAILED"


def test_inspection_shows_a_waiting_task(rt):
    with held(rt, rt.hosts[0]):
        rt.any_host().submit(divmod, 1, 1)
        for snapshot in rt.inspect(), *chipfork.inspect(rt.hosts[0].pid):
            stream = snapshot["workers"][0]["streams"][0]
            assert (stream["current"]["state"], stream["queued"]) == ("waits_for_signal", 1)
            assert snapshot["application"]["pid"] == os.getpid()
    rt.sync()
    assert rt.inspect()["workers"][0]["streams"][0]["recent"][0]["name"] == "divmod"


def test_injected_faults_carry_their_facts(rt):
    chip = rt.chips[0]
    chipfork.testing.fail_next(chip, "allocate", "OUT_OF_MEMORY", requested=9, available=2)
    with refused("OUT_OF_MEMORY") as caught:
        chip.device_malloc(1, "int8")
    assert (caught.value.facts["requested"], caught.value.facts["available"]) == (9, 2)
    chipfork.testing.fail_next(chip, "dispatch", "DISPATCH_FAILED", driver_code=700)
    assert failure(chip.submit(int)).facts["driver_code"] == 700
    chipfork.testing.kill_at(chip, "before_dispatch")
    chipfork.testing.disarm(chip)
    assert value(chip, int) == 0
    chipfork.testing.kill_at(chip, "after_dispatch")
    assert failure(chip.submit(int)).code == "WORKER_DIED"
