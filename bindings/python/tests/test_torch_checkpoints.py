"""Checkpoints in persistent memory."""

import datetime
import itertools
import random
import signal
import threading
import warnings

import numpy as np
import pytest

import chipfork
from chipfork import context
from rig import DEADLINE, eventually, failure, value

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
nn, dist = torch.nn, torch.distributed

from chipfork.torch import Checkpoint, _record, persistent_module


@pytest.fixture(scope="module")
def rt():
    preload = ["pytest", "chipfork.torch", "torch._dynamo", "torch.distributed.fsdp"]
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = {"restart": "group", "restart_budget": (1000, 0.001)}
    with chipfork.Runtime(chips=2, preload=preload, env=env, **options) as runtime:
        yield runtime


@pytest.fixture
def group(rt):
    yield rt.group()
    restart(rt.group())
    for piece in rt.persistent():
        rt.chips[piece["worker"].index].free_persistent(piece["name"])


def restart(group):
    group.restart()
    for chip in group.chips:
        chip.wait_ready(DEADLINE)


def die():
    signal.raise_signal(signal.SIGKILL)


def killed(group, function, *args):
    """Runs a function in which a rank dies, and waits until all have been replaced."""
    incarnations = [chip.wait_ready(DEADLINE) for chip in group.chips]
    errors = group.submit(function, *args).errors(DEADLINE)
    assert "WORKER_DIED" in [error.code for error in errors.values()], errors
    for chip, old in zip(group.chips, incarnations, strict=True):
        eventually(lambda chip=chip, old=old: chip.wait_ready(DEADLINE) > old)


def bits(tensor):
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def train(kind, name, until, rendezvous):
    """The first step, and the state after the last. It then makes an update that is never saved."""
    rank = context().rank
    if kind != "alone":
        timeout = datetime.timedelta(seconds=DEADLINE)
        dist.init_process_group("gloo", f"file://{rendezvous}", timeout, 2, rank)
    torch.manual_seed(0)
    dtype = torch.bfloat16 if kind == "alone" else torch.float32

    def build():
        layers = nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 5), nn.Linear(5, 1)
        layers[3].weight = layers[0].weight
        return nn.Sequential(*layers).to(dtype)

    model = persistent_module(name, build) if kind == "alone" else build()
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        dist.fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    # NAdam has float32 state even beside bfloat16 parameters.
    optimizer = torch.optim.NAdam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    data, total, history = torch.Generator().manual_seed(rank), torch.zeros(()), {"losses": []}
    random.seed(rank)
    np.random.seed(rank)
    torch.manual_seed(rank)
    parts = {"scheduler": scheduler, "data": data, "total": total, "history": history}
    checkpoint = Checkpoint(name, model=model, optimizer=optimizer, **parts)

    def update():
        batch = torch.randn(8, 5, generator=data) * random.random() + np.random.rand()
        loss = model(batch.to(dtype)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        total.add_(loss.item())
        history["losses"].append(loss.item())

    first = checkpoint.restore()
    for step in range(first, until):
        update()
        checkpoint.save(step + 1)
    moments = [it for state in optimizer.state.values() for it in state.values()]
    state = (
        [bits(it) for it in (*model.state_dict().values(), *moments, total)],
        history["losses"][:],
    )
    update()
    return first, state


@pytest.mark.parametrize("kind", ["alone", "ddp", "fsdp"])
def test_training_goes_on_after_restarts_as_if_there_had_been_none(group, tmp_path, kind):
    files = (tmp_path / str(number) for number in itertools.count())

    def run(name, until):
        results = value(group, train, kind, name, until, next(files))
        restart(group)
        return [first for first, _ in results], [state for _, state in results]

    _, expected = run("undisturbed", 5)
    assert expected[0] != expected[1]
    for first, until in (0, 0), (0, 1), (1, 3), (3, 3), (3, 5):
        firsts, states = run("restarted", until)
        assert firsts == [first, first]
    assert states == expected


def counter():
    state = {"tensor": torch.zeros(2)}
    return Checkpoint("counter", state=state), state


def count(steps, mark=0):
    """Each state is larger than the last, so each save has to allocate."""
    checkpoint, state = counter()
    checkpoint.restore()
    for step in steps:
        state["tensor"] = torch.full((step * 100_000,), step + mark)
        checkpoint.save(step)


def restored():
    checkpoint, state = counter()
    return checkpoint.restore(), state["tensor"].unique().tolist()


@pytest.mark.parametrize("moment", ["discard", "free", "_set_size", "begin", "commit"])
def test_a_kill_in_the_middle_of_a_save_leaves_the_step_before(group, moment):
    def save_and_die():
        if context().rank == 1:
            method = getattr(_record.Record, moment)
            is_after = moment != "commit"
            setattr(_record.Record, moment, lambda *it: (is_after and method(*it), die()))
        count([3, 4, 5])

    value(group, count, [1, 2])
    killed(group, save_and_die)
    assert value(group, restored) == [(2, [2])] * 2
    value(group, count, [3])
    assert value(group, restored) == [(3, [3])] * 2


def test_a_step_that_the_ranks_saved_in_different_attempts_is_not_restored(group):
    def only_one_completes(ahead, mark):
        commit, comm = _record.Record.commit, context().comm.channel(1)

        def commit_or_die(record):
            if context().rank == ahead:
                commit(record)
            comm.barrier()
            if context().rank != ahead:
                die()

        _record.Record.commit = commit_or_die
        count([2, 3, 4], mark)

    def second_attempt():
        if context().rank == 0:
            # It dies with the first attempt's step 2 still whole.
            _record.Record.begin = lambda *_: (context().comm.channel(1).barrier(), die())
        only_one_completes(1, 20)

    value(group, count, [1])
    killed(group, only_one_completes, 0, 10)
    killed(group, second_attempt)
    assert value(group, restored) == [(1, [1])] * 2


def test_a_save_that_has_returned_on_one_rank_is_restored(group):
    def save_and_die():
        count([7, 3])
        if context().rank == 0:
            die()

    killed(group, save_and_die)
    assert value(group, restored) == [(3, [3])] * 2


def test_all_start_over_with_a_warning_if_a_rank_has_lost_its_memory(group):
    def restored_with_warning():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return restored(), ["step 2" in str(it.message) for it in caught]

    value(group, count, [1, 2])
    assert all(group.chips[1].free_persistent(f"counter/{index}") for index in range(2))
    assert value(group, restored_with_warning) == [((0, [0]), [True])] * 2
    assert value(group, restored_with_warning) == [((0, [0]), [])] * 2


def test_restored_tensors_keep_their_layout_and_do_not_alias_the_checkpoint(group):
    def check():
        matrix, complex = torch.randn(3, 4), torch.randn(2, dtype=torch.complex128)
        tensors = {
            "transposed": matrix.t(),
            "expanded": matrix[:1].expand(5, 4),
            "sliced": matrix[1:, ::2],
            "sparse": matrix.to_sparse(),
            "empty": torch.empty(0, 3),
            "conjugate": complex.conj(),
            "imaginary": complex.imag,
            "negated": complex.conj().imag,
            "flag": torch.tensor(True),
        }
        state = dict(tensors)
        checkpoint = Checkpoint("layouts", state=state)
        checkpoint.save(1)
        for _ in range(2):
            state["later"] = 1
            assert checkpoint.restore() == 1
            torch.testing.assert_close(state, tensors, rtol=0, atol=0)
            assert state["transposed"].stride() == (1, 4)
            state["transposed"].zero_()

    value(group, check)


def test_ranks_save_alone_in_groups_of_their_own(group, tmp_path):
    def save_own():
        rank = context().rank
        dist.init_process_group("gloo", f"file://{tmp_path}/file", world_size=2, rank=rank)
        groups = [dist.new_group([0]), dist.new_group([1])]
        with pytest.raises(chipfork.Error, match="not in the group"):
            Checkpoint("own", group=groups[1 - rank]).restore()
        Checkpoint("own", group=groups[rank]).save(rank + 1)
        return Checkpoint("own", group=groups[rank]).restore()

    assert value(group, save_own) == [1, 2]


def test_mistakes_are_refused_and_leave_the_checkpoint_whole(group):
    def refusal(function):
        with pytest.raises(chipfork.Error) as caught:
            function()
        return f"{caught.value.code}: {caught.value.message}"

    def mistakes():
        model, state = nn.Linear(2, 2), {}
        checkpoint = Checkpoint("model", model=model, state=state)
        checkpoint.save(4)

        def restore(model, **parts):
            return refusal(Checkpoint("model", model=model, **parts).restore)

        assert "(3, 2), but torch.float32 (2, 2)" in restore(nn.Linear(2, 3), state={})
        assert "is torch.float16" in restore(nn.Linear(2, 2).half(), state={})
        assert "`state` is absent" in restore(model)
        assert "`step` is a int" in refusal(lambda: Checkpoint("model", step=3))
        assert all("a step is" in refusal(lambda it=it: checkpoint.save(it)) for it in (-1, 1.0))
        assert "save(5), save(6)" in refusal(lambda: checkpoint.save(5 + context().rank))
        state["it"] = threading.Lock()
        assert refusal(lambda: checkpoint.save(5)).startswith("NOT_SUPPORTED")
        state["it"] = nn.Linear(1, 1)
        assert "a part of its own" in refusal(lambda: checkpoint.save(5))
        return checkpoint.restore(), state

    assert value(group, mistakes) == [(4, {})] * 2
    alone = failure(group.chips[1].submit(lambda: Checkpoint("model").restore()))
    assert "rank 1 of 2" in alone.message
