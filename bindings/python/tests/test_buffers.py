"""Shapes, slices, views and the rules of reach."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import chipfork
from chipfork import inout, out
from rig import DEADLINE, buffers_alive, failure, held, kill, refused, run_script, value

BACKINGS = ["fork_shm", "posix_shm", "device_malloc", "vmm_window"]


def allocate(rt, backing, shape, dtype):
    return getattr(rt if backing.endswith("shm") else rt.chips[0], backing)(shape, dtype)


def put(array, number):
    array[...] = number


@pytest.mark.parametrize("backing", BACKINGS)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "complex128", "bfloat16"])
def test_a_kernel_gets_the_shape_and_dtype(rt, backing, shape, dtype):
    buffer = allocate(rt, backing, shape, dtype)
    assert buffer.backing == backing.upper() and not buffer.to_numpy().any()
    assert value(rt.chips[0], lambda it: (it.shape, it.dtype.name), buffer) == (shape, dtype)
    rt.chips[0].submit(put, out(buffer), 1)
    assert np.array_equal(buffer.to_numpy(), np.ones(shape, buffer.dtype))
    buffer.upload(np.zeros(shape, buffer.dtype))
    assert not buffer.to_numpy().any()


def test_slices_agree_with_numpy_or_are_refused(rt):
    buffer, chance, taken = rt.fork_shm((4, 1, 3, 2), "int32"), random.Random(1), 0
    whole = buffer.numpy()
    whole.flat = range(whole.size)

    def part():
        bounds = [chance.choice([None, None, chance.randint(-5, 5)]) for _ in range(2)]
        return chance.choice([-1, 0, None, slice(None), slice(*bounds, chance.choice([1, 2, -1]))])

    for _ in range(2000):
        key = [part() for _ in range(chance.randint(0, 4))]
        key.insert(chance.randint(0, len(key)), ...)
        expected = whole[tuple(key)]
        if expected.flags.c_contiguous:
            view, taken = buffer[tuple(key)].numpy(), taken + 1
            assert np.array_equal(view, expected), key
            assert view.size == 0 or np.shares_memory(view, expected)
        else:
            with refused("NOT_SUPPORTED", "copy"):
                buffer[tuple(key)]
    assert 200 < taken < 1800


def test_bad_indices_shapes_and_values_are_refused(rt):
    buffer = rt.fork_shm((2, 3), "int8")
    assert [row.shape for row in buffer] == [(3,), (3,)]
    assert buffer.reshape((-1, 2)).shape == (3, 2)
    for code, attempt in [
        ("NOT_SUPPORTED", lambda: buffer[[0, 1]]),
        ("NOT_SUPPORTED", lambda: buffer[np.array([True, False])]),
        ("OUT_OF_BOUNDS", lambda: buffer[2]),
        ("OUT_OF_BOUNDS", lambda: buffer[0, 0, 0]),
        ("INVALID_ARGUMENT", lambda: buffer.reshape(4)),
        ("INVALID_ARGUMENT", lambda: buffer.upload([1, 2, 3])),
        ("TYPE_MISMATCH", lambda: buffer[0].upload([0.5, 1, 2])),
        ("TYPE_MISMATCH", lambda: buffer[0].upload([300, 1, 2])),
        ("INVALID_ARGUMENT", lambda: out(np.ones(2))),
        ("INVALID_ARGUMENT", lambda: rt.fork_shm((-1, -1), "int8")),
        ("INVALID_ARGUMENT", lambda: rt.fork_shm(1, "float33")),
        ("NOT_SUPPORTED", lambda: rt.fork_shm(1, object)),
        ("NOT_SUPPORTED", lambda: rt.fork_shm(1, ">f4")),
        ("OUT_OF_MEMORY", lambda: rt.fork_shm((2**32, 2**32), "int8")),
        ("OUT_OF_MEMORY", lambda: rt.chips[0].device_malloc(2**60, "int8")),
    ]:
        with refused(code):
            attempt()


@pytest.mark.parametrize("backing", BACKINGS[:2])
def test_every_kind_of_view_shares_the_memory(rt, backing):
    buffer = allocate(rt, backing, (2, 2), "float32")
    views = buffer.numpy(), np.asarray(buffer), np.from_dlpack(buffer), memoryview(buffer)
    assert (views[3].format, views[3].shape, views[3].readonly) == ("f", (2, 2), False)
    value(rt.hosts[0], put, out(buffer[1]), 7)
    assert [view.tolist() for view in views] == [[[0, 0], [7, 7]]] * 4
    views[3][0, 0] = 3
    assert value(rt.chips[1], lambda it: memoryview(it)[0, 0], buffer) == 3
    assert not np.shares_memory(np.array(buffer), views[0])


def test_a_view_waits_once_for_earlier_readers_and_writers(rt):
    buffer = rt.fork_shm(1, "int32")
    for argument in buffer, out(buffer):
        with held(rt, rt.hosts[0]):
            rt.hosts[0].submit(len, argument)
            with pytest.raises(TimeoutError):
                buffer.numpy(timeout=0.01)
        buffer.numpy(timeout=DEADLINE)


def test_an_upload_may_come_from_the_buffer_itself(rt):
    buffer = rt.fork_shm(4, "int8")
    buffer.upload([1, 2, 3, 4])
    buffer[1:].upload(buffer.numpy()[:3])
    assert buffer.numpy().tolist() == [1, 1, 2, 3]


def test_device_memory_is_only_its_owners(rt):
    private = rt.chips[0].device_malloc(2, "int32")
    for attempt in (
        private.numpy,
        lambda: np.asarray(private),
        lambda: memoryview(private),
        lambda: np.from_dlpack(private),
        lambda: rt.hosts[0].submit(len, private),
        lambda: rt.chips[1].submit(len, private),
    ):
        with refused("UNSUPPORTED_ENDPOINT_RELATION"):
            attempt()


def test_a_written_range_overlaps_no_other_argument(rt):
    buffer = rt.fork_shm(4, "int32")
    value(rt.hosts[0], np.copyto, out(buffer[:2]), buffer[2:])
    with refused("ALIASED_WRITE"):
        rt.hosts[0].submit(np.copyto, out(buffer[:2]), buffer[1:3])


def test_a_kernel_cannot_write_what_it_may_only_read(rt):
    def force(array):
        array.flags.writeable = True

    buffer = rt.fork_shm(2, "int32")
    assert "read-only" in failure(rt.hosts[0].submit(put, buffer, 1)).remote_message
    assert failure(rt.hosts[0].submit(force, buffer)).type_name == "ValueError"
    assert not buffer.numpy().any()


def test_what_a_failed_task_should_have_written_is_invalid(rt):
    buffer = rt.fork_shm(2, "int32")
    failure(rt.hosts[0].submit(put, inout(buffer), "x"))
    with refused("UPSTREAM_FAILED") as caught:
        buffer.numpy()
    assert caught.value.__cause__.type_name == "ValueError"
    buffer.mark_valid()
    assert buffer.numpy().tolist() == [0, 0]


def test_windows_follow_their_grants_grow_and_outlive_their_worker(rt):
    owner, peer = rt.chips
    window, private = owner.vmm_window(2, "int32", [1], capacity=4), owner.device_malloc(2, "int8")
    window.upload([1, 2])
    with refused("ACCESS_DENIED"):
        peer.submit(put, out(window), 0)
    window.set_grant(1, "read_write")
    window.grow(3)
    value(peer, put, out(window[2:]), 3)
    kill(rt, owner)
    assert window.to_numpy().tolist() == [1, 2, 3]
    with refused("BACKING_LOST"):
        private.to_numpy()
    with refused("OUT_OF_BOUNDS"):
        window.grow(5)
    window.set_grant(1, None)
    with refused("UNSUPPORTED_ENDPOINT_RELATION"):
        peer.submit(len, window)


def test_a_named_object_can_be_attached_and_goes_with_its_last_view(rt):
    named = rt.posix_shm(4, "int32")
    path, view = Path("/dev/shm" + named.name), named.numpy()
    value(rt.chips[0], put, out(rt.attach(named.name, (2,), "int32")), 5)
    with refused("OUT_OF_BOUNDS"):
        rt.attach(named.name, 5, "int32")
    del named
    rt.sync()
    assert view.tolist() == [5, 5, 0, 0] and path.exists()
    del view
    rt.sync()
    assert not path.exists()


@pytest.mark.parametrize("backing", BACKINGS)
def test_an_array_that_a_kernel_keeps_is_harmless_after_the_free(rt, backing):
    def keep(array):
        sys.kept = array, array[1:]

    def touch():
        array, part = sys.kept
        del sys.kept
        return array.flags.writeable, int(part.sum())

    chip, buffer = rt.chips[0], allocate(rt, backing, 1 << 20, "int32")
    value(chip, keep, inout(buffer))
    before = buffers_alive(rt, backing.upper())
    del buffer
    assert buffers_alive(rt, backing.upper()) == before - 1
    assert value(chip, touch)[0] is False


def test_views_outlive_their_buffers_the_runtime_and_a_fork():
    output = run_script("""
        import gc, numpy as np, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with chipfork.Runtime(hosts=1) as rt:
            buffers = [make(1 << 16, "uint8") for make in (rt.fork_shm, rt.posix_shm)]
            views = [see(it) for it in buffers for see in (np.asarray, memoryview, np.from_dlpack)]
            capsules = [it.__dlpack__() for it in buffers]
            buffers[0].numpy()[-1] = buffers[1].numpy()[-1] = 9
        print(buffers[0].to_numpy()[-1], flush=True)
        del rt, buffers
        gc.collect()
        if os.fork():
            assert os.wait()[1] == 0
        print(sum(int(view[-1]) for view in views))
    """)
    assert output.split() == ["9", "54", "54"]


def test_offsets_around_2_to_the_31_and_32_are_exact():
    with chipfork.Runtime(hosts=1, arena_bytes=5 << 30) as rt:
        buffer = rt.fork_shm(2**32 + 2, "uint8")
        places = [edge + step for edge in (2**31, 2**32) for step in (-1, 0, 1)]
        for mark, place in enumerate(places, 1):
            rt.hosts[0].submit(put, out(buffer[place]), mark)
        assert buffer.numpy()[places].tolist() == [1, 2, 3, 4, 5, 6]
        assert value(rt.hosts[0], len, buffer) == 2**32 + 2
        with refused("OUT_OF_BOUNDS"):
            buffer[2**64]
        with refused("OUT_OF_BOUNDS"):
            rt.hosts[0].read_file(os.devnull, buffer, offset=2**64 - 1)


def test_many_small_buffers_need_no_descriptors():
    output = run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with chipfork.Runtime(hosts=1) as rt:
            buffers = [rt.fork_shm(1, "int8") for _ in range(20_000)]
            views = [buffer.numpy() for buffer in buffers]
            views[-1][0] = 3
            print(rt.hosts[0].submit(sum, buffers[-1]).result())
    """)
    assert output == "3\n"


def test_another_runtimes_buffer_is_refused(rt):
    with chipfork.Runtime(hosts=1) as other, refused("FOREIGN_RUNTIME"):
        other.hosts[0].submit(len, rt.fork_shm(1, "int8"))
