"""The communicator: where kernels have it, and the arrays that it takes."""

import array
import concurrent.futures
import ctypes
import gc
import os
import weakref

import numpy as np
import pytest

import chipfork
from chipfork import inout, per_rank
from rig import DEADLINE, failure, refused, value


def on_ranks(rt, function, *args):
    return value(rt.group(), lambda *args: function(chipfork.context().comm, *args), *args)


def test_every_collective_gives_each_rank_its_part(rt):
    def talk(comm):
        own, seen = np.array([1, 2]) + 10 * comm.rank, {"size": comm.size}
        for name, call, start in [
            ("all_reduce", comm.all_reduce, own),
            ("reduce", lambda x: comm.reduce(x, "product", root=1), own),
            ("broadcast", lambda x: comm.broadcast(x, root=1), own),
            ("subset", lambda x: comm.subset([1, 0]).broadcast(x, root=0), own),
            ("gather", lambda x: comm.gather(own, x if comm.rank else None, root=1), [0] * 4),
            ("all_gather", lambda x: comm.all_gather(own, x), [0] * 4),
            ("scatter", lambda x: comm.scatter(None if comm.rank else own, x), [0]),
            ("reduce_scatter", lambda x: comm.reduce_scatter(own, x, op="avg"), [0]),
            ("all_to_all", lambda x: comm.all_to_all(own, x), [0, 0]),
        ]:
            call(result := np.array(start))
            seen[name] = result.tolist()
        sent, received = ([0, 2], [0, 1]) if comm.rank == 0 else ([1, 1], [2, 1])
        uneven = np.zeros(sum(received), int)
        comm.all_to_all(own, uneven, source_counts=sent, destination_counts=received)
        comm.barrier()
        return seen | {"uneven": uneven.tolist()}

    first, second = on_ranks(rt, talk)
    assert {name: (first[name], second[name]) for name in first} == {
        "size": (2, 2),
        "all_reduce": ([12, 14], [12, 14]),
        "reduce": ([1, 2], [11, 24]),
        "broadcast": ([11, 12], [11, 12]),
        "subset": ([11, 12], [11, 12]),
        "gather": ([0, 0, 0, 0], [1, 2, 11, 12]),
        "all_gather": ([1, 2, 11, 12], [1, 2, 11, 12]),
        "scatter": ([1], [2]),
        "reduce_scatter": ([6], [7]),
        "all_to_all": ([1, 11], [2, 12]),
        "uneven": ([11], [1, 2, 12]),
    }


@pytest.mark.chipfork(ranks=2)
def test_messages_are_matched_by_tag_and_may_come_from_any_rank():
    comm = chipfork.context().comm
    if comm.rank == 0:
        comm.send(np.array([1.0]), 1, tag=7)
        comm.send(b"hello", 1)
        return
    text, numbers = bytearray(8), np.zeros((2, 2))
    first, second = comm.recv(text), comm.recv(numbers[:, 1], 0, tag=7)
    assert (text[: first.count], first.source) == (b"hello", 0)
    assert (numbers.tolist(), second.count) == ([[0, 1], [0, 0]], 1)


def test_a_request_keeps_its_array_until_it_is_over(rt):
    def talk(comm):
        peer, into = 1 - comm.rank, np.zeros(400_000)
        sent = np.full(200_000, comm.rank + 1.0)
        alive = weakref.ref(sent)
        comm.isend(sent, peer)
        del sent
        gc.collect()
        assert alive() is not None
        never = comm.irecv(np.zeros(1), peer, tag=1)
        assert never.test() is None
        comm.barrier()
        request = comm.irecv(into[::2])
        assert request.wait() == request.test() == chipfork.Received(peer, 200_000)
        comm.send(np.ones(1), peer, tag=1)
        never.wait()
        return set(into[::2]), set(into[1::2])

    assert on_ranks(rt, talk) == [({2}, {0}), ({1}, {0})]


def test_numpy_arrays_of_any_dtype_and_layout_are_reduced(rt):
    pytest.importorskip("ml_dtypes")

    def talk(comm):
        import ml_dtypes

        for dtype in [*"?bBhHiIlLqQefdFD", ml_dtypes.bfloat16]:
            base = np.arange(12).reshape(3, 4).astype(dtype)
            unaligned = np.frombuffer(bytearray(base.nbytes + 1), dtype, offset=1)
            unaligned[:] = base.ravel()
            views = [base.copy(), base.copy().T, base.copy()[::-1, 1::2], base[:0], unaligned]
            for x in [*views, base.copy()[1, 1, ...]]:
                expected = x + x
                comm.all_reduce(x)
                assert x.tobytes() == expected.tobytes(), (dtype, x, expected)
        return True

    assert all(on_ranks(rt, talk))


def test_any_buffer_will_do_and_unknown_dtypes_move_as_they_are(rt):
    def talk(comm):
        words, doubles = array.array("i", [1, 2, 3]), (ctypes.c_double * 2)(1, 2)
        comm.all_reduce(memoryview(words)[::2])
        comm.all_reduce(doubles)
        records = np.array([(comm.rank, "ab"), (comm.rank, "cd")], "i2, U2")
        comm.all_to_all(records, mixed := np.empty_like(records))
        days = np.array([comm.rank], "datetime64[D]")
        comm.broadcast(days, root=1)
        with refused("NOT_SUPPORTED", r"datetime64\[D\] cannot be reduced"):
            comm.all_reduce(days)
        return list(words), list(doubles), mixed.tolist(), str(days[0])

    assert on_ranks(rt, talk)[0] == ([2, 2, 6], [2, 4], [(0, "ab"), (1, "ab")], "1970-01-02")


def test_tensors_of_any_dtype_and_layout_are_reduced():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")

    def talk(comm):
        integers = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
        floats = torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble
        bases = [torch.arange(6).reshape(2, 3).to(dtype) for dtype in integers + floats]
        tensors = [x for it in bases for x in (it.clone(), it.clone().T, it[:0], it[1, 1].clone())]
        tensors += [torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2, 2)).T]
        tensors += [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag]
        with torch.inference_mode():
            tensors.append(torch.ones(2, 2).T)
        for x in tensors:
            expected = (x + x).detach()
            comm.all_reduce(x)
            assert torch.equal(x, expected), (x, expected)
        for dtype in torch.float8_e4m3fn, torch.float8_e5m2fnuz:
            comm.broadcast(x := torch.tensor([comm.rank + 1.0]).to(dtype), root=1)
            assert x.item() == 2
            with refused("NOT_SUPPORTED", str(dtype).removeprefix("torch.")):
                comm.all_reduce(x)
        with refused("INVALID_ARGUMENT", "share memory"):
            comm.all_reduce(torch.ones(1).expand(3))
        with refused("NOT_SUPPORTED", "sparse"):
            comm.all_reduce(torch.ones(3).to_sparse())
        return True

    with chipfork.Runtime(chips=2, preload=["torch"]) as rt:
        assert all(on_ranks(rt, talk))


def test_bad_arguments_are_refused_and_break_nothing(rt):
    def talk(comm, argument):
        x = np.ones(2)
        for code, says, attempt in [
            ("ACCESS_DENIED", "read-only", lambda: comm.all_reduce(argument)),
            ("ACCESS_DENIED", "read-only", lambda: comm.recv(b"text")),
            ("NOT_SUPPORTED", "byte order", lambda: comm.all_reduce(x.astype(">f8"))),
            ("NOT_SUPPORTED", "Python objects", lambda: comm.broadcast(x.astype(object))),
            ("NOT_SUPPORTED", "BitOr", lambda: comm.all_reduce(x, "bit_or")),
            ("TYPE_MISMATCH", "f64", lambda: comm.all_gather(x, np.ones(4, "int64"))),
            ("INVALID_ARGUMENT", "list", lambda: comm.all_reduce([1.0])),
            ("INVALID_ARGUMENT", "mean", lambda: comm.all_reduce(x, "mean")),
            ("INVALID_ARGUMENT", "4", lambda: comm.all_gather(x, np.ones(3))),
            ("INVALID_ARGUMENT", "-1", lambda: comm.send(x, 0, tag=-1)),
            ("INVALID_ARGUMENT", "2", lambda: comm.send(x, 2)),
            ("INVALID_ARGUMENT", None, lambda: comm.subset([0, 0])),
        ]:
            with refused(code, says):
                attempt()
        comm.broadcast(x if comm.rank else argument)
        return x.tolist()

    assert on_ranks(rt, talk, rt.fork_shm(2, "float64")) == [[1, 1], [0, 0]]


def test_calls_that_disagree_or_have_no_group_fail(rt):
    def talk():
        comm = chipfork.context().comm
        comm.all_reduce(np.ones(3 + comm.rank))

    error = failure(rt.group().submit(talk))
    assert error.code == "INVALID_PROGRAM" and "all_reduce" in error.message
    assert failure(rt.chips[0].submit(talk)).code == "INVALID_PROGRAM"


@pytest.mark.chipfork(ranks=2)
def test_other_threads_run_and_talk_while_a_call_waits():
    comm = chipfork.context().comm
    x = np.array([comm.rank])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        sent = pool.submit(lambda: chipfork.context().comm.send(x.copy(), 1 - comm.rank))
        comm.recv(into := np.array([-1]))
        sent.result()
    assert into.item() == 1 - comm.rank


@pytest.mark.chipfork(ranks=2)
def test_threads_make_collectives_at_once_on_channels_of_their_own():
    comm = chipfork.context().comm

    def total(channel):
        comm.channel(channel).all_reduce(x := np.full(channel + 1, channel))
        return x.tolist()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        totals = pool.map(total, [2, 1, 0] if comm.rank else [0, 1, 2])
        assert sorted(totals) == [[0], [2, 2], [4, 4, 4]]


def test_hooks_objects_and_graphs_have_it():
    def total(number):
        chipfork.context().comm.all_reduce(x := np.array(number))
        return x.item()

    def step(x):
        chipfork.context().comm.all_reduce(x)

    class Shard:
        def __init__(self):
            self.comm = chipfork.context().comm
            self.made = chipfork.context().state, total(self.comm.rank + 10)

        def forward(self):
            self.comm.all_reduce(x := np.array(self.made))
            return x.tolist()

    with chipfork.Runtime(chips=2, init=lambda worker: total(worker.rank + 1)) as rt:
        group = rt.group()
        assert group.create(Shard).submit("forward").result(DEADLINE) == [[6, 42]] * 2
        buffers = [chip.device_malloc(1, "int32") for chip in rt.chips]
        buffers[0].upload([3])
        with rt.record() as graph:
            group.submit(step, per_rank([inout(it) for it in buffers]))
        graph.launch()
        graph.launch().result(DEADLINE)
        assert [it.to_numpy().item() for it in buffers] == [6, 6]


def test_device_arrays_are_reduced_on_a_fake_driver():
    if "CHIPFORK_FAKE_DRIVER" not in os.environ:
        pytest.skip("CHIPFORK_FAKE_DRIVER does not name libchipfork_fake_driver.so")

    def talk(comm, x):
        assert isinstance(x, chipfork.DeviceArray)
        comm.all_reduce(x, "max")
        comm.all_gather(x, everything := np.zeros(4, "int16"))
        return everything.tolist()

    driver = os.environ["CHIPFORK_FAKE_DRIVER"]
    env = {"CHIPFORK_CUDA_LIBRARY": driver, "CUDA_VISIBLE_DEVICES": "0,1"}
    with chipfork.Runtime(chips=2, backend="cuda", env=env) as rt:
        buffers = [chip.device_malloc(3, "int16") for chip in rt.chips]
        buffers[0].upload([9, 1, 4])
        buffers[1].upload([0, 3, 2])
        assert on_ranks(rt, talk, per_rank([inout(it[1:]) for it in buffers])) == [[3, 4] * 2] * 2
        assert buffers[1].to_numpy().tolist() == [0, 3, 4]
