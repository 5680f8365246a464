import io
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch

from trainwire._worker.held_memory import HeldMemory, MemoryHolder
from trainwire.torch._progress import plan
from trainwire.torch._progress.packing import Packed, pack
from trainwire.torch._progress.records import HeldRecords, Label, NoRoomError, Records, body_of, file_reader

WHOLE = Label("whole", 0, 0, 2, 0, 7, updates=7, earlier_step=6)


def sent(state, key):
    packed = pack(state)
    return io.BytesIO(Records(key, {}).front(WHOLE, packed) + b"".join(body_of(packed))).readinto


def test_state_arrives_as_it_was_and_tied_weights_travel_once():
    tied = torch.randn(3, 4, dtype=torch.bfloat16)
    state = {
        "a": tied,
        "b": tied.detach(),
        "t": tied.t(),
        "none": torch.empty(0),
        "rate": np.float64(0.1),
        "n": np.ones(2),
    }
    back = Records(b"", {}).read(sent(state, b""))
    assert back["a"] is back["b"]
    assert torch.equal(back["t"], tied.t()) and back["t"].stride() == (1, 4)
    assert (back["none"].shape, back["rate"], back["n"].tolist()) == ((0,), 0.1, [1, 1])


def test_other_classes_are_unpickled_only_under_the_runs_own_key():
    assert Records(b"key", {}).read(sent(Fraction(1, 3), b"key")) == Fraction(1, 3)
    with pytest.raises(ValueError, match="not signed by this run"):
        Records(b"key", {}).read(sent(Fraction(1, 3), b"another"))
    with pytest.raises(pickle.UnpicklingError, match=r"fractions\.Fraction.*needs TRAINWIRE_SECRET"):
        Records(b"", {}).read(sent(Fraction(1, 3), b""))


def test_a_record_that_was_cut_short_is_not_inherited_and_dropping_frees_all():
    holder, records, packed = MemoryHolder(), Records(b"key", {}), pack([torch.ones(5), torch.ones(5)])
    held, later = HeldRecords(HeldMemory(holder.fds), records, 0, 0, print), Label("snapshot", 0, 0, 2, 0, 9)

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
    records, warnings = Records(b"", {}), []
    huge = Packed(b"", [torch.empty(1 << 44, device="meta")])
    with pytest.raises(NoRoomError):
        HeldRecords(HeldMemory(MemoryHolder().fds), records, 0, 0, warnings.append).write(
            WHOLE, records.front(WHOLE, huge), body_of(huge)
        )
    assert "70368.7 GB is over half of what is free" in warnings[0]


def test_snapshots_count_only_if_every_rank_has_one_from_the_same_attempt():
    held = [
        Label("snapshot", 0, attempt, 2, rank, step)
        for attempt, rank, step in ((0, 0, 20), (0, 1, 20), (0, 0, 40), (1, 1, 40))
    ]
    assert plan.choose(held, 1, 2, True).state == held[1]
    assert plan.choose(held, 1, 3, True) is None


@pytest.mark.parametrize(("checksum", "goes_back"), [(0, False), (1, True)])
def test_a_step_is_finished_again_only_for_a_dead_rank_with_objects_of_its_own(checksum, goes_back):
    own = [Label("own", 0, 0, 2, 0, 7), Label("own", 0, 0, 2, 0, 6), Label("own", 0, 0, 2, 1, 6, checksum=checksum)]
    assert plan.choose([WHOLE, *own], 1, 2, True) == plan.Plan(WHOLE, goes_back, own[2] if goes_back else None)
