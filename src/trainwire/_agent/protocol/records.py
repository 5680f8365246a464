"""A rank's last collectives. These are stored in `stuck.json` too, so a field may be added but not changed."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Span = tuple[Count, Count, Annotated[int, msgspec.Meta(ge=1)]]  # the arguments of a range
# A loop over batches, another loop, a branch that tests the rank, or another branch; and the line that opens it.
Block = tuple[Literal["batches", "loop", "rank", "branch"], int]


class Frame(msgspec.Struct, frozen=True, array_like=True, gc=False):
    file: str
    line: int
    function: str
    is_users: bool


class Call(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A collective, or with a `peer`, a send or a receive."""

    op: str  # what the back end does
    number: int = 0  # in its group, and the same on all members
    is_done: bool = False
    time_ns: int = 0
    name: str = ""  # the function of torch.distributed, if one was called
    dtype: str = ""
    shape: tuple[int, ...] = ()
    size: int = 0  # in bytes
    peer: int | None = None
    tag: int = 0
    caller: Literal["", "DDP", "FSDP"] = ""
    in_backward: bool = False
    stack: Count = 0  # an index of `Records.stacks`


class Group(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str  # the same on all members
    description: str = ""
    backend: str = ""  # empty until its first call
    ranks: tuple[Span, ...] = ()  # empty once it has been destroyed
    calls: tuple[Call, ...] = ()  # oldest first
    has_transfers: bool = False  # some releases count a batch of sends as a collective, on those ranks alone


class Records(msgspec.Struct, frozen=True, omit_defaults=True):
    # "moved" only says that the last ones no longer hold. "lost-peer" is an exception that another's death explains.
    occasion: Literal["still", "moved", "returned", "raised", "lost-peer", "aborted"]
    rank: int | None = None  # in the default group
    world_size: int | None = None
    groups: tuple[Group, ...] = ()
    transfer: Call | None = None  # the send or receive that the main thread is in
    stacks: tuple[tuple[Frame, ...], ...] = ((),)  # the first is the main thread's
    blocks: dict[str, tuple[Block, ...]] = {}  # those around each "file:line", outermost first
    unused_parameters: tuple[str, ...] = ()
    breaks: dict[str, int] = {}  # the line of a `break`, by the "name:line" of the loop that it leaves
    batches: int = 0  # of the DataLoader that it has last trained on
    has_other_threads: bool = False  # that run the user's code

    def __post_init__(self) -> None:
        used = [call.stack for group in self.groups for call in group.calls]
        if max(used, default=0) >= len(self.stacks):
            raise ValueError("a call names a stack that is missing")
