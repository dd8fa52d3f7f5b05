"""Passing a window to a runtime in another process."""

import pickle
import select
import signal
import socket
import struct

import numpy as np
import pytest

from chipfork import WindowHandle, inout
from rig import DEADLINE, eventually, finish, refused, start_script, value


@pytest.fixture
def sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(DEADLINE)
        theirs.settimeout(DEADLINE)
        yield ours, theirs


def double(x):
    x *= 2


def test_two_processes_share_a_window_through_a_socket(rt, sockets):
    ours, theirs = sockets
    source = f"""
        import socket
        connection = socket.socket(fileno={theirs.fileno()})
        connection.setblocking(True)
        handle = chipfork.WindowHandle.receive(connection)
        with chipfork.Runtime(chips=2) as rt:
            window = rt.chips[0].import_window(handle, (-1, 2), "float32", {{1: "read_write"}})
            print(window.shape, window.capacity, connection.recv(5))
            rt.chips[1].submit(lambda x: x.__imul__(2).sum(), chipfork.inout(window))
    """
    window = rt.chips[0].vmm_window((3, 2), "float32")
    window.upload(np.arange(6).reshape(3, 2).astype("float32"))
    importer = start_script(source, pass_fds=[theirs.fileno()])
    window.export().send(ours)
    ours.sendall(b"after")
    assert finish(importer) == "(3, 2) 3 b'after'\n"
    assert window.to_numpy().tolist() == [[0, 2], [4, 6], [8, 10]]
    assert ours.gettimeout() == DEADLINE


def test_multiprocessing_passes_a_handle_that_outlives_its_runtime(tmp_path):
    # More pieces than a socket holds at once.
    pieces = 300
    (tmp_path / "main.py").write_text(f"""
import multiprocessing
import chipfork

def double_and_return(handle, pipe):
    with chipfork.Runtime(chips=1) as rt:
        window = rt.chips[0].import_window(handle, -1, "uint8")
        window[-1:].upload(window[-1:].to_numpy() * 2)
        pipe.send(window.export())
    pipe.recv()

if __name__ == "__main__":
    with chipfork.Runtime(chips=1) as rt:
        step = rt.chips[0].info["window_granularity"]
        window = rt.chips[0].vmm_window(0, "uint8", capacity={pieces} * step)
        for piece in range({pieces}):
            window.grow(piece * step + 1)
        rt.chips[0].fill(window[-1:], 21)
        rt.sync()
        handle = window.export()
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    child = spawn.Process(target=double_and_return, args=(handle, theirs))
    child.start()
    del handle, window, theirs
    handle = ours.recv()
    ours.send("it has arrived")
    child.join()
    with chipfork.Runtime(chips=1) as rt:
        print(rt.chips[0].import_window(handle, -1, "uint8")[-1:].to_numpy(), child.exitcode)
""")
    main = str(tmp_path / "main.py")
    script = start_script(f"os.execv(sys.executable, [sys.executable, {main!r}])")
    assert finish(script) == "[42] 0\n"


def test_an_imported_window_follows_the_rules_of_its_own_runtime(rt):
    window = rt.chips[0].vmm_window(4, "int32", {1: "read_write"}, capacity=8)
    window.upload([1, 2, 3, 4])
    imported = rt.chips[1].import_window(window.export(), (2, 2), "int32")
    assert (imported.owner, imported.backing) == (1, "VMM_WINDOW")
    value(rt.chips[1], double, inout(imported))
    assert window.to_numpy().tolist() == [2, 4, 6, 8]
    with refused("OUT_OF_BOUNDS"):
        imported.grow(3)
    with refused("UNSUPPORTED_ENDPOINT_RELATION"):
        value(rt.chips[0], len, imported)
    imported.set_grant(0, "read")
    assert value(rt.chips[0], len, imported) == 2


def test_a_handle_that_does_not_fit_is_refused(rt, gpus):
    window = rt.chips[0].vmm_window(3, "int32")
    handle, chip = window.export(), rt.chips[1]
    for shape, dtype in (2, "int32"), (4, "int32"), (-1, "int64"), ((-1, 2), "int32"):
        with refused("INVALID_ARGUMENT", "12 bytes"):
            chip.import_window(handle, shape, dtype)
    with refused("INVALID_ARGUMENT", "WindowHandle is needed"):
        chip.import_window(window, 3, "int32")
    with refused("INVALID_ARGUMENT", "no chip 7"):
        chip.import_window(handle, 3, "int32", [7])
    with refused("NOT_SUPPORTED", "not made by a chip like this"):
        gpus.chips[0].import_window(handle, 3, "int32")
    with refused("INVALID_ARGUMENT", "travels only"):
        pickle.dumps(handle)


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", "IO"),
        (b"cfwindw1 and no more", "IO"),
        (b"GET / HTTP/1.1\r\n", "INVALID_ARGUMENT"),
        (b"cfwindw1" + struct.pack("<16s4Qx", b"cpu", 0, 8, 1, 4096), "INVALID_ARGUMENT"),
    ],
    ids=["nothing", "cut short", "other data", "no descriptor"],
)
def test_what_is_no_handle_is_refused(sockets, data, code):
    ours, theirs = sockets
    theirs.sendall(data)
    theirs.close()
    with refused(code):
        WindowHandle.receive(ours)


def test_a_socket_that_cannot_carry_a_handle_is_refused(rt, sockets):
    handle = rt.chips[0].vmm_window(1, "uint8").export()
    ours, theirs = sockets
    with socket.socket() as tcp, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams:
        for wrong in tcp, datagrams, ours.fileno():
            with refused("INVALID_ARGUMENT", "Unix stream socket"):
                handle.send(wrong)
    theirs.close()
    with refused("IO"):
        handle.send(ours)
    ours.setblocking(False)
    for wrong in ours, theirs:
        with refused("INVALID_ARGUMENT", "closed or non-blocking"):
            handle.send(wrong)


def test_a_timeout_ends_the_wait_for_a_stalled_sender(sockets):
    ours, theirs = sockets
    theirs.sendall(b"cfwindw1")
    ours.settimeout(0.01)
    with refused("DEADLINE_EXCEEDED"):
        WindowHandle.receive(ours)
    assert theirs.recv(1) == b""


def test_ctrl_c_ends_the_wait_for_a_stalled_sender(sockets):
    ours, theirs = sockets
    source = f"""
        import socket
        try:
            chipfork.WindowHandle.receive(socket.socket(fileno={theirs.fileno()}))
        except KeyboardInterrupt:
            print("interrupted")
    """
    theirs.setblocking(True)
    ours.sendall(b"cfwindw1")
    receiver = start_script(source, pass_fds=[theirs.fileno()])
    eventually(lambda: not select.select([theirs], [], [], 0)[0])
    receiver.send_signal(signal.SIGINT)
    assert finish(receiver) == "interrupted\n"
