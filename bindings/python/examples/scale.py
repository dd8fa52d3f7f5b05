"""A kernel on one chip, and another chip's refusal to touch that chip's memory."""

import chipfork


def scale(x, y, a):  # Buffers arrive as NumPy arrays; x is read-only.
    y[:] = a * x
    return float(y.sum())


with chipfork.Runtime(hosts=1, chips=2, backend="cpu") as rt:
    x = rt.fork_shm((3,), "float32")
    y = rt.chips[0].device_malloc((3,), "float32")
    x.numpy()[:] = [1, 2, 3]
    task = rt.chips[0].submit(scale, x, chipfork.out(y), 2.0)
    assert task.result(timeout=5) == 12.0
    print(y.to_numpy(), rt.chips[0].pid)
    try:
        rt.chips[1].submit(scale, x, chipfork.out(y), 2.0).result()
    except chipfork.Error as error:
        assert error.code == "UNSUPPORTED_ENDPOINT_RELATION"
        print(error)
