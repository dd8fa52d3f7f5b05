"""Workers' output, with a prefix or in a file for each."""

import copy
import ctypes
import os
import signal
import subprocess
import sys
import textwrap

import cloudpickle
import pytest

import chipfork
from rig import DEADLINE, value


def write_in_every_way(name):
    print(name, "python")
    ctypes.CDLL(None).printf(b"%s C\n", name.encode())
    subprocess.run(["echo", name, "child"], check=True)
    print(name, "error", file=sys.stderr)
    os.write(1, name.encode() + b" \xff\n")


def lines_in_every_way(name):
    return [name + b" " + word for word in (b"python", b"C", b"child", b"error", b"\xff")]


def crash_mid_line():
    print("half", end="")
    ctypes.CDLL(None).printf(b" a line")
    os.kill(os.getpid(), signal.SIGKILL)


def write_pieces(letter, pieces, size):
    for _ in range(pieces):
        os.write(1, letter * size)
    os.write(1, b"\n")


def test_a_workers_write_methods_are_pickled_and_copied_as_pythons_own(rt):
    def write_methods():
        write = sys.stdout.write
        assert write.__self__ is sys.stdout and copy.deepcopy(write) is write
        with pytest.raises(TypeError, match="must be str"):
            write(b"")
        return write, cloudpickle.loads(cloudpickle.dumps(sys.stderr.write))

    assert value(rt.hosts[0], write_methods) == (sys.stdout.write, sys.stderr.write)


def test_an_unfinished_line_is_flushed_when_its_task_ends_however_it_was_written(capfd):
    def divert():
        file = open(1, "w", closefd=False)  # noqa: SIM115
        sys.stdout.write, sys.stdout.flush = file.write, file.flush

    def print_and_replace():
        print("a", end="")
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115

    steps = [
        (lambda: print("a", end=""), "a", ""),
        (lambda: sys.stderr.writelines("ab"), "", "ab"),
        (lambda: sys.stdout.buffer.write(b"c"), "c", ""),
        (print_and_replace, "", ""),
        (lambda: print("b", end=""), "b", ""),
        (lambda: setattr(sys, "stdout", sys.__stdout__), "a", ""),
        (divert, "", ""),
        (lambda: print("d", end=""), "d", ""),
    ]
    with chipfork.Runtime(hosts=1, env={"PYTHONUNBUFFERED": ""}, preload=["pytest"]) as rt:
        for step, out, err in steps:
            # A flush itself counts as output, so the task after it flushes too.
            for function in int, int, step:
                rt.hosts[0].submit(function).result(DEADLINE)
            assert capfd.readouterr() == (out, err)


def test_each_line_has_its_worker_and_stays_on_its_stream(capfdbinary):
    with chipfork.Runtime(hosts=1, chips=2, prefix_output=True, preload=["pytest"]) as rt:
        rt.hosts[0].submit(write_in_every_way, "a").result(DEADLINE)
        rt.chips[1].submit(write_in_every_way, "b").result(DEADLINE)
    out, err = (text.splitlines() for text in capfdbinary.readouterr())
    assert sorted(err) == [b"[chip 1] b error", b"[host 0] a error"]
    assert len(out) == 8
    for prefix, name in (b"[host 0] ", b"a"), (b"[chip 1] ", b"b"):
        expected = [prefix + line for line in lines_in_every_way(name) if b"error" not in line]
        assert [line for line in out if line.startswith(prefix)] == expected


def test_each_worker_appends_to_its_file_and_to_nothing_else(capfdbinary, tmp_path):
    folder = tmp_path / os.fsdecode(b"new/\xff")
    for _ in range(2):
        with chipfork.Runtime(hosts=1, chips=1, output_dir=folder, preload=["pytest"]) as rt:
            rt.chips[0].submit(write_in_every_way, "a").result(DEADLINE)
    assert (folder / "chip0.log").read_bytes().splitlines() == lines_in_every_way(b"a") * 2
    assert (folder / "host0.log").read_bytes() == b""
    assert capfdbinary.readouterr() == (b"", b"")


@pytest.mark.parametrize("standby", [False, True])
def test_a_crash_loses_nothing_and_the_replacement_goes_on(capfd, tmp_path, standby):
    options = {"prefix_output": True, "output_dir": tmp_path, "standby": standby}
    with chipfork.Runtime(chips=1, preload=["pytest"], **options) as rt:
        chip = rt.chips[0]
        if standby:
            chip.wait_standby(DEADLINE)
        with pytest.raises(chipfork.Error, match="SIGKILL"):
            chip.submit(crash_mid_line).result(DEADLINE)
        chip.wait_ready(DEADLINE)
        chip.submit(print, "back", end="").result(DEADLINE)
    assert sorted(capfd.readouterr().out.splitlines(True)) == [
        "[chip 0] back\n",
        "[chip 0] half a line\n",
    ]
    assert (tmp_path / "chip0.log").read_text() == "half a lineback"


def test_long_lines_that_are_written_in_pieces_do_not_mix(capfdbinary):
    with chipfork.Runtime(chips=2, prefix_output=True, preload=["pytest"]) as rt:
        for chip, letter in zip(rt.chips, (b"a", b"b"), strict=True):
            chip.submit(write_pieces, letter, 1000, 2000)
        rt.sync(timeout=DEADLINE)
    lines = sorted(capfdbinary.readouterr().out.splitlines())
    is_whole = lines == [b"[chip 0] " + b"a" * 2_000_000, b"[chip 1] " + b"b" * 2_000_000]
    assert is_whole


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "chip0.log").mkdir()
    for folder, code, words in [
        (tmp_path / "file", "IO", "file"),
        (tmp_path, "IO", "chip0.log"),
        ("", "INVALID_ARGUMENT", "output_dir"),
    ]:
        with pytest.raises(chipfork.Error, match=words) as raised:
            chipfork.Runtime(chips=1, output_dir=folder)
        assert raised.value.code == code


def test_a_stopped_reader_holds_up_no_task_deadline_or_close():
    script = """
        import itertools, os, sys, chipfork

        def flood(lines):
            for _ in itertools.islice(itertools.count(), lines):
                os.write(1, b"x" * 9999 + b"\\n")

        with chipfork.Runtime(chips=1, prefix_output=True) as rt:
            rt.chips[0].submit(flood, 100).result(60)
            try:
                rt.chips[0].with_deadline(1).submit(flood, None).result(60)
            except chipfork.Error as error:
                print(error.code, file=sys.stderr)
            rt.chips[0].wait_ready(60)
    """
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb") as stdout:
        # Standard error ends only when every process that holds it has.
        ended = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            stdout=stdout,
            stderr=subprocess.PIPE,
            timeout=3 * DEADLINE,
            text=True,
            check=True,
        )
    assert "DEADLINE_EXCEEDED" in ended.stderr
    assert "bytes of workers' output were lost" in ended.stderr
