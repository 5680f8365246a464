from collections import Counter
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from trainwire.torch._progress.data import LoaderPass, StepSeeds
from trainwire.torch._progress.state import LoopPosition


def passes(size, batch_size, start, replayed=None):
    """By rank."""
    recovery = SimpleNamespace(
        seeds=StepSeeds([]), mark=None, replayed=replayed, is_resized=start.is_resized, refuse=pytest.fail
    )
    loaders = [DataLoader(range(101), batch_size, sampler=DistributedSampler(range(101), size, r)) for r in range(size)]
    return [list(LoaderPass(loader, start, recovery)) for loader in loaders]


@pytest.mark.parametrize(("size", "batch_size"), [(2, 4), (2, 6), (5, 3)])
@pytest.mark.parametrize("updated", [3, 8], ids=["in mid-epoch", "in the last batch"])
def test_a_step_that_is_finished_at_another_size_takes_no_sample_from_the_rest(size, batch_size, updated):
    before = passes(3, 4, LoopPosition(epoch=1))
    last = before[0][updated][0]
    after = passes(size, batch_size, last._replace(is_resized=True), replayed=last)
    counted = [steps[: updated + 1] for steps in before] + [steps[1:] for steps in after]
    seen = Counter(sample for steps in counted for _, batch in steps for sample in batch.tolist())
    assert seen.keys() == set(range(101)) and seen.total() - 101 < max(size, 3)
    assert len({len(steps) for steps in after}) == 1

    for position, _ in after[0][1:2]:  # and a restart at that size changes nothing
        again = passes(size, batch_size, position)
        assert [batch.tolist() for _, batch in again[1]] == [batch.tolist() for _, batch in after[1][1:]]
