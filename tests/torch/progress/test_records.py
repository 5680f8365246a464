import collections
import io
import pickle
import random
import types
from fractions import Fraction

import msgspec
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

from tests.link.relay import Relay
from trainwire._agent.worker.held_memory import HeldMemory, MemoryHolder
from trainwire._net.pin import Pin
from trainwire.torch._progress.serialization import (
    DESCRIPTION_FORMAT,
    PackedState,
    TensorFields,
    decode_description,
    encode_description,
    pack,
)
from trainwire.torch._progress.state import LoopPosition
from trainwire.torch._progress.transfer import (
    HeldRecords,
    NoRoomError,
    RecordCodec,
    RecordLabel,
    RecordMirror,
    RecordServer,
    RestorePlan,
    body_of,
    choose_plan,
    fetching,
    file_reader,
)

WEIGHTS = b"weights" * 400_000
WHOLE = RecordLabel("whole", 0, 0, 2, 0, 7, updates=7, earlier_step=6)


def sent(state, key):
    packed = RecordCodec(key, {}).pack(state)
    return io.BytesIO(RecordCodec(key, {}).front(WHOLE, packed) + b"".join(body_of(packed))).readinto


@pytest.mark.parametrize("key", [b"key", b""])
def test_state_arrives_as_it_was_and_tied_weights_travel_once(key):
    tied = torch.randn(3, 4, dtype=torch.bfloat16)
    state = {
        "a": tied,
        "b": tied.detach(),
        "t": tied.t(),
        "none": torch.empty(0),
        "rate": np.float64(0.1),
        "n": np.ones(2),
    }
    back = RecordCodec(key, {}).read(sent(state, key))
    assert back["a"] is back["b"]
    assert torch.equal(back["t"], tied.t()) and back["t"].stride() == (1, 4)
    assert (back["none"].shape, back["rate"], back["n"].tolist()) == ((0,), 0.1, [1, 1])


def test_without_a_key_containers_and_numbers_keep_their_types():
    model = torch.nn.BatchNorm1d(2).state_dict()
    state = [
        (None, True, -(1 << 63), 1 << 64, float("inf"), 2j, "ü\udc80", b"\xff", bytearray(b"a"), range(3), slice(1, 2)),
        {(1, "a"): {2}, 3: frozenset()},
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        collections.deque([1], maxlen=3),
        (torch.Size([2]), torch.bfloat16, torch.device("cpu"), LoopPosition(step=4)),
        (np.float32(1), np.str_("a"), np.array(1), np.eye(2)[:, ::-1], np.empty((0, 2)), np.datetime64("2020-01")),
        (random.getstate(), np.random.get_state(), np.random.default_rng(0).bit_generator.state),
        model,
    ]
    records = RecordCodec(b"", {})
    for back in (records.read(sent(state, b"")), records.thaw(records.freeze(state), is_own=False)):
        assert (repr(back), back[-1]._metadata) == (repr(state), model._metadata)


def test_without_a_key_a_sharded_tensor_keeps_its_placements():
    placements = (Replicate(), Shard(1), _StridedShard(0, split_factor=2))
    fields = TensorFields(0, b"", (4, 4), torch.float32, "cpu", True, (("a", "b", "c"), placements))
    described = encode_description(object(), lambda _: fields, bytes)
    assert decode_description(described, TensorFields, None) == fields


@pytest.mark.parametrize(
    ("value", "name"), [(Fraction(1, 3), "a fractions.Fraction"), (np.array([None]), "a NumPy array of object")]
)
def test_other_classes_need_the_runs_key_or_the_users_own_storage(value, name):
    keyless = RecordCodec(b"", {})
    assert RecordCodec(b"key", {}).read(sent(value, b"key")) == value
    assert keyless.thaw(keyless.freeze(value), is_own=True) == value
    for read in (lambda: keyless.read(sent(value, b"")), lambda: keyless.thaw(keyless.freeze(value), is_own=False)):
        with pytest.raises(TypeError, match=f"holds {name}.*needs TRAINWIRE_SECRET"):
            read()


def test_without_a_key_no_pickle_is_loaded_or_passed_on():
    keyless, objects = RecordCodec(b"", {}), np.array([None])
    with pytest.raises(TypeError, match="holds a pickle"):
        keyless.read(sent(objects, b"key"))
    with pytest.raises(TypeError, match="holds a pickle"):
        keyless.refreeze(pickle.dumps(objects), is_own=False)
    assert keyless.thaw(keyless.refreeze(pickle.dumps([1]), is_own=True), is_own=False) == [1]


@pytest.mark.parametrize(
    "node",
    [
        ["_Array", "|O8", [1], bytes(8), False],
        ["_Array", "<f8", [2], bytes(8), False],
        ["_Object", "eval", ["1"]],
        ["_Object", "bytearray", [1 << 40]],
        ["_Tensor", None, b"", [1], "torch.qint8", "cpu"],
    ],
)
def test_a_description_of_anything_else_is_refused(node):
    with pytest.raises(ValueError, match=r"malformed|reshape"):
        RecordCodec(b"", {}).thaw(DESCRIPTION_FORMAT + msgspec.msgpack.encode(node), is_own=False)


@pytest.fixture
def holding():
    """A worker that has inherited the state, under the key b"key"."""
    holder, records, state = (
        MemoryHolder(),
        RecordCodec(b"key", {}),
        torch.frombuffer(bytearray(WEIGHTS), dtype=torch.uint8),
    )
    packed = pack(state)
    HeldRecords(HeldMemory(holder.fds), records, 0, 0, print).write(
        WHOLE, records.front(WHOLE, packed), body_of(packed)
    )
    holder.collect()
    spec = types.SimpleNamespace(pin=Pin(("127.0.0.1",), {}))
    server = RecordServer(spec, HeldRecords(HeldMemory(holder.fds), records, 0, 1, print), records)
    yield server.address
    server.stop_listening()


def test_state_is_encrypted_between_hosts(holding):
    with Relay(holding.port) as relay, fetching(replace(holding, port=relay.port), WHOLE, b"key") as read_into:
        assert RecordCodec(b"key", {}).read(read_into).numpy().tobytes() == WEIGHTS
    assert len(relay.seen) > len(WEIGHTS) and b"weights" not in relay.seen and holding.token not in relay.seen


def test_a_tensor_that_was_changed_on_its_way_is_not_taken(holding):
    with (
        Relay(holding.port, flips_at=len(WEIGHTS) // 2) as relay,
        pytest.raises(RuntimeError, match="cannot fetch its state"),
        fetching(replace(holding, port=relay.port), WHOLE, b"key") as read_into,
    ):
        RecordCodec(b"key", {}).read(read_into)


def test_the_token_in_the_store_is_not_enough_to_get_state_or_give_it(holding):
    with pytest.raises(RuntimeError, match="cannot fetch its state"), fetching(holding, WHOLE, b""):
        pass
    with pytest.raises(ConnectionError):
        RecordMirror(holding, b"")


def test_a_record_that_was_cut_short_is_not_inherited_and_dropping_frees_all():
    holder, records, packed = MemoryHolder(), RecordCodec(b"key", {}), pack([torch.ones(5), torch.ones(5)])
    held, later = HeldRecords(HeldMemory(holder.fds), records, 0, 0, print), RecordLabel("snapshot", 0, 0, 2, 0, 9)

    def dying():
        yield next(body_of(packed))
        raise KeyboardInterrupt

    for label in (WHOLE, later):
        held.write(label, records.front(label, packed), body_of(packed))
    with pytest.raises(KeyboardInterrupt):
        held.write(later, records.front(later, packed), dying())
    holder.collect()
    inheritor = HeldRecords(HeldMemory(holder.fds), records, 0, 1, print)
    assert list(inheritor.inherited) == [WHOLE]
    assert records.read(file_reader(inheritor.inherited[WHOLE]))[1].tolist() == [1] * 5
    inheritor.drop_inherited()
    holder.collect()
    assert not HeldMemory(holder.fds).inherited


def test_state_that_would_fill_the_memory_is_refused_with_a_warning():
    records, warnings = RecordCodec(b"", {}), []
    huge = PackedState(b"", [torch.empty(1 << 44, device="meta")])
    with pytest.raises(NoRoomError):
        HeldRecords(HeldMemory(MemoryHolder().fds), records, 0, 0, warnings.append).write(
            WHOLE, records.front(WHOLE, huge), body_of(huge)
        )
    assert "70368.7 GB is over half of what is free" in warnings[0]


def test_snapshots_count_only_if_every_rank_has_one_from_the_same_attempt():
    held = [
        RecordLabel("snapshot", 0, attempt, 2, rank, step)
        for attempt, rank, step in ((0, 0, 20), (0, 1, 20), (0, 0, 40), (1, 1, 40))
    ]
    assert choose_plan(held, 1, 2).state == held[1]
    assert choose_plan(held, 1, 3) is None


@pytest.mark.parametrize(("checksum", "goes_back"), [(0, False), (1, True)])
def test_a_step_is_finished_again_only_for_a_dead_rank_with_objects_of_its_own(checksum, goes_back):
    own = [
        RecordLabel("own", 0, 0, 2, 0, 7),
        RecordLabel("own", 0, 0, 2, 0, 6),
        RecordLabel("own", 0, 0, 2, 1, 6, checksum=checksum),
    ]
    assert choose_plan([WHOLE, *own], 1, 2) == RestorePlan(WHOLE, goes_back, own[2] if goes_back else None)
