import pytest

from deployments.cluster.placement import cpus_for_each


@pytest.mark.parametrize(
    ("shards", "wanted", "node_cpus", "expected"),
    [(1, None, 2, 2), (3, None, 2, 0.66), (4, None, 2, 0.5), (3, None, 16, 5), (2, 0.29, 16, 0.29), (2, 2.5, 16, 2)],
)
def test_shards_get_whole_cpus_or_a_fraction_of_one(shards, wanted, node_cpus, expected):
    assert cpus_for_each(shards, wanted, node_cpus) == expected
