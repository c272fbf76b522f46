import pytest

from snakelm.config import ParallelConfig


@pytest.mark.parametrize(
    ("zero", "expected"), [(0, [1, 1, 1]), (1, [3, 1, 1]), (2, [3, 3, 1]), (3, [3, 3, 3])]
)
def test_each_zero_stage_divides_one_thing_more(zero, expected):
    layout = ParallelConfig(data=3, tensor=2, zero=zero)
    assert [layout.shards(what) for what in ("optimizer_state", "gradients", "weights")] == expected
    assert (layout.shards("samples"), layout.shards("sequence"), layout.ranks) == (3, 1, 6)


@pytest.mark.parametrize("zero", [0, 1])
def test_tensor_ranks_are_neighbours_and_a_stage_is_a_block(zero):
    layout = ParallelConfig(data=3, tensor=2, pipeline=2, zero=zero, sequence=True)

    def shards(what):
        return [layout.shard_of(rank, what) for rank in range(12)]

    assert shards("sequence") == [0, 1] * 6
    assert shards("samples") == [0, 0, 1, 1, 2, 2] * 2
    assert shards("optimizer_state") == (shards("samples") if zero else [0] * 12)
    assert [layout.coordinates(rank)["pipeline"] for rank in range(12)] == [0] * 6 + [1] * 6


def test_experts_lie_within_the_data_ranks_and_context_ranks_share_their_samples():
    layout = ParallelConfig(data=4, expert=2, context=2, zero=1)

    def shards(what, of_expert=False):
        return [layout.shard_of(rank, what, of_expert) for rank in range(layout.ranks)]

    assert shards("samples") == [0, 0, 1, 1, 2, 2, 3, 3]
    assert shards("sequence") == [0, 1] * 4
    assert shards("optimizer_state") == list(range(8))
    assert shards("optimizer_state", of_expert=True) == [0, 1, 0, 1, 2, 3, 2, 3]
    assert str(layout) == "DP 4 (EP 2) x CP 2 x TP 1 x PP 1, ZeRO-1"
