"""A job of several nodes. They meet in PyTorch's rendezvous, and tell each other through its store
which ranks they have, and how those have ended."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from .._environment import environment
from .failure import Failure, Kind, LaunchError, first_cause
from .nodes import Others, Place, Round
from .options import Options
from .store import Store, torch_distributed

# `torchrun`'s default.
_JOIN_SECONDS = "900"
# How long a rank's loss of its peer waits for the peer's node to say what has happened there.
_CAUSE_SECONDS = 2.0
# How long a node waits for the others to read the outcome, since the store may be its own.
_LEAVE_SECONDS = 10.0
_UNSHARED = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


class Rendezvous:
    def __init__(self, options: Options) -> None:
        self._options, self._is_static = options, options.rdzv_backend == "static"
        self._handler: Any = None
        self._shared: Any = None
        """The rendezvous's store."""
        self._keys: Any = None
        """This round's part of it."""
        self._ranks_store: Store | None = None
        self._nodes = self._joins = self._finished = 0
        self._next_poll, self._others = 0.0, Others.RUNNING

    def _connect(self) -> Any:
        torch_distributed()
        from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

        options = self._options
        settings: dict[str, Any] = {"timeout": _JOIN_SECONDS, **options.rdzv_conf}
        if self._is_static:
            settings["rank"] = options.node_rank
        where = options.rdzv_backend, options.rdzv_endpoint, options.rdzv_id
        parameters = RendezvousParameters(*where, *options.nnodes, options.local_addr, **settings)
        return registry.get_rendezvous_handler(parameters)

    def next_round(self) -> Round:
        """Waits for the other nodes."""
        try:
            return self._join()
        except LaunchError:
            raise
        except Exception as cause:
            where = self._options.rdzv_endpoint
            raise LaunchError(f"the rendezvous at {where} has failed: {_brief(cause)}") from None

    def _join(self) -> Round:
        self._handler = self._handler or self._connect()
        with _unshared_store():
            met = self._handler.next_rendezvous()
        self._shared, self._nodes, number = met.store, met.world_size, 0
        if self._is_static:
            # It has no rounds of its own. A count in the store also serves a launcher that is new.
            number = (met.store.add("chipfork/joins", 1) - 1) // self._nodes
            self._joins = (number + 1) * self._nodes
        self._keys = keys = torch_distributed().PrefixStore(f"chipfork/{number}", met.store)
        self._finished, self._others = 0, Others.RUNNING
        role, master = self._options.role, met.bootstrap_store_info
        host, port = master.master_addr, master.master_port
        self.close()
        if met.rank == 0 and not (self._is_static and number == 0):
            self._ranks_store = Store(host)
            self._ranks_store.serve()
            port = self._ranks_store.port
        keys.set(f"node/{met.rank}", json.dumps([role, self._options.nproc_per_node, port]))
        names = [f"node/{node}" for node in range(self._nodes)]
        keys.wait(
            names, timedelta(seconds=int(self._options.rdzv_conf.get("timeout", _JOIN_SECONDS)))
        )
        nodes = [json.loads(keys.get(name)) for name in names]
        sizes = [size for _, size, _ in nodes]
        in_role = [size * (theirs == role) for theirs, size, _ in nodes]
        ranks = sum(sizes[: met.rank]), sum(sizes), sum(in_role[: met.rank]), sum(in_role)
        return Round(Place(met.rank, self._nodes, *ranks), host, nodes[0][2])

    def poll(self) -> Others:
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + self._options.monitor_interval
            try:
                self._others = self._ask()
            except Exception as cause:
                # A node that has finished waits only so long, and the store may be its own.
                if not self._finished:
                    raise LaunchError(f"the rendezvous's store is lost: {_brief(cause)}") from None
                self._next_poll, self._others = float("inf"), Others.FINISHED
        return self._others

    def _ask(self) -> Others:
        self._finished = self._keys.add("finished", 0)
        if self._finished == self._nodes:
            return Others.FINISHED
        if self._is_static:
            is_awaited = self._shared.add("chipfork/joins", 0) > self._joins
        else:
            is_awaited = self._handler.num_nodes_waiting() > 0
        # Asked last, since a node reports its failure before it waits for the next round.
        if self._keys.check(["failures"]):
            return Others.FAILED
        if is_awaited:
            self._keys.set("regrouping", "1")
        return Others.REGROUPING if is_awaited else Others.RUNNING

    def is_regrouping(self) -> bool:
        """Whether a node has ended its ranks for a newcomer. Their peers' failures do not count."""
        with contextlib.suppress(RuntimeError):
            return bool(self._keys.check(["regrouping"]))
        return False

    def report_success(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._finished = self._keys.add("finished", 1)

    def report_failure(self, failure: Failure) -> None:
        with contextlib.suppress(RuntimeError):
            self._keys.append("failures", json.dumps([failure.kind, failure.text]) + "\n")

    def first_cause(self, own: Failure | None) -> Failure | None:
        """Machines' clocks differ, so between nodes the order of their reports decides."""
        best = own

        def has_cause() -> bool:
            nonlocal best
            if self._keys.check(["failures"]):
                reports = enumerate(map(json.loads, self._keys.get("failures").splitlines()))
                best = first_cause(Failure(Kind(kind), at, text) for at, (kind, text) in reports)
            return best is None or best.kind != Kind.LOST_PEER

        _wait_for(has_cause, _CAUSE_SECONDS)
        return best

    def leave(self) -> None:
        """Ends the job for all nodes."""
        with contextlib.suppress(Exception):
            self._handler.shutdown()
        with contextlib.suppress(RuntimeError):
            self._keys.add("left", 1)
        _wait_for(lambda: bool(self._keys.add("left", 0) >= self._nodes), _LEAVE_SECONDS)

    def close(self) -> None:
        if self._ranks_store:
            self._ranks_store.close()


def _unshared_store() -> contextlib.AbstractContextManager[None]:
    """Has c10d publish node 0's address in each round, and start no store for the ranks."""
    return environment({os.fsencode(_UNSHARED): b"1"})


def _wait_for(condition: Callable[[], bool], seconds: float) -> None:
    """It also ends when the store has gone."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(RuntimeError):
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)


def _brief(cause: Exception) -> str:
    return f"{type(cause).__name__}: {cause}".splitlines()[0]
