"""One worker process per chip, buffers shared without copies, and precise errors.

Start at `Runtime`. Importing this does not import NumPy, so a worker's environment comes first.
"""

from . import testing
from ._buffer import Buffer, Window, inout, out
from ._context import Context, DeviceArray, context, offer
from ._errors import Error
from ._group import Group
from ._remote import Remote
from ._runtime import Event, Events, Runtime, inspect, list_chips
from ._stream import Chip, DeviceKernel, Signal, Stream, Worker
from ._task import GroupTask, Task
from ._wire import per_rank

__all__ = [
    "Buffer",
    "Chip",
    "Context",
    "DeviceArray",
    "DeviceKernel",
    "Error",
    "Event",
    "Events",
    "Group",
    "GroupTask",
    "Remote",
    "Runtime",
    "Signal",
    "Stream",
    "Task",
    "Window",
    "Worker",
    "context",
    "inout",
    "inspect",
    "list_chips",
    "offer",
    "out",
    "per_rank",
    "testing",
]
