"""One worker process per chip, buffers shared without copies, and precise errors.

Start at `Runtime`. Importing this does not import NumPy, so a worker's environment comes first.

Whatever fails raises `Error`. Any call can raise `INVALID_ARGUMENT`, any with a `timeout` (in
seconds) `DEADLINE_EXCEEDED`, and any that needs a worker `CLOSED` after the close. A Python value
of the wrong type may be a `TypeError`.

Only `Runtime`, `Executor`, `Error` and `WorkerId` are made by calling the class, and none is for subclassing.
Records, both dataclasses and dicts, may gain fields.

PYTEST_DONT_REWRITE: pytest would otherwise warn if this package was imported before it started.
"""

from . import testing
from ._async import run_async
from ._buffer import Buffer, Window, inout, out
from ._comm import Communicator, Received, Request
from ._context import Context, DeviceArray, WorkerInfo, context, offer
from ._errors import Error, WorkerId
from ._executor import Executor
from ._graph import Graph
from ._group import Group
from ._items import Items
from ._persistent import Persistent
from ._recording import Input
from ._recovery import Recovery
from ._remote import Remote
from ._runtime import Event, Events, Runtime, inspect, list_chips
from ._shared import Shared
from ._sharing import WindowHandle
from ._stream import Chip, DeviceKernel, Signal, Stream, Worker
from ._task import GroupTask, Task
from ._wire import per_rank

__all__ = [
    "Buffer",
    "Chip",
    "Communicator",
    "Context",
    "DeviceArray",
    "DeviceKernel",
    "Error",
    "Event",
    "Events",
    "Executor",
    "Graph",
    "Group",
    "GroupTask",
    "Input",
    "Items",
    "Persistent",
    "Received",
    "Recovery",
    "Remote",
    "Request",
    "Runtime",
    "Shared",
    "Signal",
    "Stream",
    "Task",
    "Window",
    "WindowHandle",
    "Worker",
    "WorkerId",
    "WorkerInfo",
    "context",
    "inout",
    "inspect",
    "list_chips",
    "offer",
    "out",
    "per_rank",
    "run_async",
    "testing",
]
