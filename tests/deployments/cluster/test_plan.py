from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.cluster.neighbours import Neighbours
from deployments.cluster.plan import (
    assign_nodes,
    bundles_that_fit,
    cpus_to_compute,
    cpus_to_drive_a_gpu,
    default_threads,
    rounded_cpus,
)


@pytest.mark.parametrize(
    ("nodes", "stages", "ranks", "expected"),
    [
        ([2], 1, 1, 2),
        ([2], 1, 3, 0.66),
        ([2], 2, 2, 0.5),
        ([16], 3, 1, 5),
        ([0, 16, 16], 2, 1, 16),
        ([16, 12], 2, 1, 12),
        ([16, 4], 2, 1, 8),
        ([16, 16], 1, 2, 8),
        ([16, 8], 3, 2, 4),
        ([1, 1], 1, 2, 1),
        ([0], 1, 2, 1),
    ],
)
def test_shards_get_the_largest_equal_share(nodes, stages, ranks, expected):
    assert cpus_to_compute([{"CPU": cpus} for cpus in nodes], stages, ranks) == expected


def test_only_a_shard_with_many_cpus_leaves_one_free():
    assert [default_threads(cpus) for cpus in (0.5, 2, 7, 8, 96)] == [1, 2, 7, 7, 95]


@pytest.mark.parametrize(("wanted", "expected"), [(0.29, 0.29), (2.5, 2), (0.001, 0.01)])
def test_shares_are_whole_cpus_or_a_fraction_of_one(wanted, expected):
    assert rounded_cpus(wanted) == expected


def test_no_gpu_goes_unused_for_want_of_a_cpu():
    assert cpus_to_drive_a_gpu([{"CPU": 48, "GPU": 4}, {"CPU": 0.5}]) == 1
    assert cpus_to_drive_a_gpu([{"CPU": 48, "GPU": 4}, {"CPU": 2, "GPU": 8}]) == 0.25
    assert bundles_that_fit({"CPU": 0.25, "GPU": 1}, {"CPU": 2, "GPU": 3}) == 3
    assert bundles_that_fit({"CPU": 0.25, "GPU": 1}, {"CPU": 2}) == 0


@pytest.mark.parametrize(
    ("free", "stages", "ranks", "expected"),
    [
        ({"a": 2, "b": 4}, 2, 2, "bbbb"),
        ({"a": 3, "b": 3}, 2, 2, "aabb"),
        ({"a": 1, "b": 3}, 2, 2, "bbab"),
        ({"a": 1, "b": 2, "c": 2}, 1, 4, "bbcc"),
        ({"a": 1, "b": 2}, 2, 2, None),
    ],
)
def test_stages_stay_whole_where_they_fit(free, stages, ranks, expected):
    assert assign_nodes(free, stages, ranks) == (expected and list(expected))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 4), st.integers(1, 4), st.integers(1, 4))
def test_every_replica_finds_its_share(sizes, replicas, stages, ranks):
    nodes = {str(number): {"CPU": cpus} for number, cpus in enumerate(sizes)}
    bundle = {"CPU": cpus_to_compute(nodes.values(), replicas * stages, ranks)}
    free = Counter({name: bundles_that_fit(bundle, node) for name, node in nodes.items()})
    for _ in range(replicas):
        plan = assign_nodes(free, stages, ranks)
        whole = sum(len(set(plan[stage * ranks : (stage + 1) * ranks])) == 1 for stage in range(stages))
        assert whole == min(stages, sum(count // ranks for count in free.values()))
        free.subtract(plan)
        assert min(free.values()) >= 0


@pytest.mark.parametrize(
    ("cpus", "spared", "each"), [([2], 1, 0.5), ([16], 1, 7), ([0, 8, 8], 1, 7), ([8, 8], 10, 3), ([2], 0.5, 0.75)]
)
def test_cpus_are_spared_for_other_deployments_on_any_node(cpus, spared, each):
    assert cpus_to_compute([{"CPU": count} for count in cpus], stages=2, ranks=1, spared=spared) == each


def test_neighbours_count_at_their_most_replicas():
    def deployment(cpus, **config):
        return {"required_resources": {"CPU": cpus}, "deployment_config": config}

    deployments = {
        "EngineGroup": deployment(0, num_replicas=2),
        "EngineGroup_1": deployment(0, autoscaling_config={"max_replicas": 3}),
        "Service": deployment(0, num_replicas=1),
        "Tutor": deployment(0.5, autoscaling_config={"max_replicas": 4}),
    }
    assert Neighbours.among(deployments) == Neighbours(groups=5, cpus=2)
