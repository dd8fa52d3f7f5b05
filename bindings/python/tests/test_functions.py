"""How functions, arguments, results and exceptions travel."""

import functools
import importlib.util
import operator
import pickle
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import chipfork
from rig import buffers_alive, failure, refused, run_script, value


class Counted:
    """Counts its picklings here, and its unpicklings where it arrives."""

    pickled = unpickled = 0

    def __reduce__(self):
        Counted.pickled += 1
        return arrive, ()


def arrive():
    Counted.unpickled += 1
    return Counted()


def test_a_closure_travels_once(rt):
    token, before = Counted(), Counted.pickled

    def arrivals():
        return token.unpickled

    assert len({value(rt.hosts[0], arrivals) for _ in range(50)}) == 1
    assert Counted.pickled == before + 1


def test_a_groups_arguments_are_serialised_once(rt):
    before = Counted.pickled
    assert value(rt.group(), lambda _, own: own, Counted(), chipfork.per_rank("ab")) == ["a", "b"]
    assert Counted.pickled == before + 1


def test_changes_to_what_a_function_captures_are_seen(rt):
    number, items, array, settings = 1, {"a": [1]}, np.ones(2), types.SimpleNamespace(rate=1)

    def inner():
        return number

    def total():
        return inner() + sum(items["a"]) + array.sum() + settings.rate

    totals = [value(rt.hosts[0], total)]
    number = 2
    totals.append(value(rt.hosts[0], total))
    items["a"].append(1)
    totals.append(value(rt.hosts[0], total))
    array[0] = 2
    totals.append(value(rt.hosts[0], total))
    settings.rate = 2
    totals.append(value(rt.hosts[0], total))
    assert totals == [5, 6, 7, 8, 9]


def test_a_scripts_globals_and_redefinitions_are_seen():
    output = run_script("""
        def helper(): return scale
        def kernel(): return helper()
        with chipfork.Runtime(hosts=1) as rt:
            for scale in range(3):
                print(*(rt.hosts[0].submit(f).result() for f in (kernel, lambda: scale)))
            def helper(): return "new"
            print(rt.hosts[0].submit(kernel).result())
    """)
    assert output.split() == ["0", "0", "1", "1", "2", "2", "new"]


def test_changes_to_a_scripts_classes_and_to_what_their_methods_use_are_seen():
    output = run_script("""
        import dataclasses
        class Settings:
            @property
            def doubled(self): return 2 * scale
            def __call__(self): return scale
        @dataclasses.dataclass(slots=True)
        class Slotted:
            rate: int
        def tagged(): return tagged.rate
        class Constants: pass
        settings, slotted = Settings(), Slotted(0)
        kernels = lambda: Constants.rate, settings, lambda: slotted.rate, tagged
        with chipfork.Runtime(hosts=1) as rt:
            for scale in 1, 2, 1:
                Constants.rate = slotted.rate = tagged.rate = scale
                for kernel in *kernels, lambda: Settings().doubled:
                    print(rt.hosts[0].submit(kernel).result(), end="")
    """)
    assert output == "111122222411112"


def test_a_result_leaves_the_scripts_class_as_it_is():
    output = run_script("""
        class Result:
            made = []
            def scaled(self): return scale
        def kernel():
            class Local:
                origin = "worker"
            return Result(), Local()
        scale, made = 1, Result.made
        with chipfork.Runtime(hosts=1) as rt:
            result, local = rt.hosts[0].submit(kernel).result()
        scale = 2
        print(type(result) is Result, Result.made is made, result.scaled(), local.origin)
    """)
    assert output.split() == ["True", "True", "2", "worker"]


def test_a_scripts_cached_function_travels_and_keeps_a_cache_in_the_worker():
    output = run_script("""
        import functools
        @functools.cache
        def power(n): return base * power(n - 1) if n else 1
        def kernel(): return power(3), power.cache_info().hits
        with chipfork.Runtime(hosts=1) as rt:
            for base in 2, 2, 3:
                print(*rt.hosts[0].submit(kernel).result())
    """)
    assert output.splitlines() == ["8 0", "8 1", "27 0"]


def test_lambdas_made_in_a_loop_keep_their_own_values_within_bounded_memory(rt):
    tasks = [rt.hosts[0].submit(lambda number=number: number) for number in range(2500)]
    assert [task.result() for task in tasks] == list(range(2500))
    assert buffers_alive(rt) < 1500


def test_a_large_closure_is_freed_with_its_function(rt):
    def closure_of(array):
        return lambda: array.sum()

    before, array = buffers_alive(rt), np.ones(1 << 16)
    function, captured = closure_of(array), weakref.ref(array)
    assert value(rt.hosts[0], function) == 1 << 16
    assert buffers_alive(rt) == before + 1
    del function, array
    assert captured() is None and buffers_alive(rt) == before


def test_any_callable_is_a_kernel(rt):
    host = rt.hosts[0]
    assert value(host, operator.add, 1, 2) == value(host, np.add, 1, 2) == 3
    assert value(host, functools.partial(int, base=2), "11") == 3
    assert value(host, "a,b".split, sep=",") == ["a", "b"]
    assert value(host, dict, function=1, self=2) == {"function": 1, "self": 2}
    with refused("INVALID_ARGUMENT", "needs a function"):
        host.submit(3)


def test_a_module_that_was_loaded_from_a_path_travels_by_value(rt, tmp_path, monkeypatch):
    (tmp_path / "loose.py").write_text("def answer(): return 42")
    spec = importlib.util.spec_from_file_location("loose_module", tmp_path / "loose.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    # Old copies of `six` add a finder that has no `find_spec`.
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, object()])
    assert value(rt.hosts[0], module.answer) == 42


def test_a_path_that_is_added_after_the_start_is_searched(rt, tmp_path, monkeypatch):
    (tmp_path / "latecomer.py").write_text("def answer(): return __file__")
    monkeypatch.syspath_prepend(tmp_path)
    assert value(rt.hosts[0], importlib.import_module("latecomer").answer).endswith("latecomer.py")


@pytest.mark.parametrize(
    "sent",
    [None, False, 0, -(2**80), 0.5, "", "é\ud800", b"", b"\x80", [1, (2,)], {1j}, bytes(3 << 20)],
    ids=lambda sent: type(sent).__name__,
)
def test_values_come_back_as_they_went(rt, sent):
    received = value(rt.chips[0], lambda it: it, sent)
    assert received == sent and type(received) is type(sent)


def test_buffers_are_found_in_keywords_and_containers(rt):
    source, target = rt.fork_shm(2, "int32"), rt.fork_shm(2, "int32")
    source.upload([1, 2])

    def add(*, into, **named):
        into += named["terms"][0]

    value(rt.hosts[0], add, terms=[source], into=chipfork.inout(target))
    value(rt.hosts[0], add, terms=source, into=chipfork.inout(target))
    assert target.to_numpy().tolist() == [2, 3]
    with refused("INVALID_ARGUMENT", "cannot capture"):
        rt.hosts[0].submit(lambda: source)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "make, name, message",
    [
        (lambda: ValueError("a: b\nc"), "ValueError", "a: b\nc"),
        (lambda: SystemExit(3), "SystemExit", "3"),
        (KeyboardInterrupt, "KeyboardInterrupt", ""),
        (lambda: OSError("\ud800"), "OSError", "\\ud800"),
        (lambda: Unprintable(threading.Lock()), "Unprintable", "(its message cannot be printed)"),
    ],
)
def test_whatever_a_kernel_raises_arrives_and_the_worker_lives(rt, make, name, message):
    def raiser():
        raise make()

    pid, error = rt.chips[0].pid, failure(rt.chips[0].submit(raiser))
    for it in error, pickle.loads(pickle.dumps(error)):
        assert (it.code, it.type_name, it.remote_message) == ("KERNEL_FAILED", name, message)
        assert (it.facts["worker"], it.facts["task"]) == (rt.chips[0].id, "raiser")
        assert "raise make()" in it.traceback and "_serve" not in it.traceback
    assert rt.chips[0].pid == pid


def test_endless_recursion_is_an_error(rt):
    def recurse():
        recurse()

    assert failure(rt.hosts[0].submit(recurse)).type_name == "RecursionError"


def test_a_result_that_cannot_travel_is_an_error(rt):
    class Explodes:
        def __reduce__(self):
            return int, ("x",)

    assert failure(rt.hosts[0].submit(lambda: threading.Lock())).type_name == "TypeError"
    assert "cannot be unpickled" in str(failure(rt.hosts[0].submit(Explodes)))
    with pytest.raises(TypeError, match="pickle"):
        rt.hosts[0].submit(print, threading.Lock())
