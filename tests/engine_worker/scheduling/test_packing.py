from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from engine_worker.constants import PAGE
from engine_worker.scheduling.owner import Owner
from engine_worker.scheduling.packing import Packer, scratch_tokens
from engine_worker.scheduling.sequence import Sequence


def add(packer, name, lengths, **owner):
    for number, length in enumerate(lengths):
        packer.add(Sequence(name, number, [0] * length, length, owner=Owner(**owner)))


def step(packer):
    batch = packer.schedule()
    for sequence in batch.chunks:
        packer.finish(sequence)
    return batch.step.chunks


def served(packer, steps):
    return Counter(chunk.request_id for _ in range(steps) for chunk in step(packer))


@given(
    st.lists(st.lists(st.integers(1, 90), min_size=1, max_size=20), max_size=4), st.integers(1, 200), st.integers(1, 9)
)
def test_each_input_runs_once_and_whole_within_the_limits(requests, budget, most):
    packer = Packer(most, budget)
    for number, lengths in enumerate(requests):
        add(packer, str(number), lengths)
    seen = [[] for _ in requests]
    while packer.waiting:
        chunks = step(packer)
        assert 1 <= len(chunks) <= most
        assert len(chunks) == 1 or sum(len(chunk.tokens) for chunk in chunks) <= budget
        pages = [page for chunk in chunks for page in chunk.pages]
        assert len(set(pages)) == len(pages) and max(pages) < scratch_tokens(budget, 90, most) // PAGE
        for chunk in chunks:
            seen[int(chunk.request_id)].append(len(chunk.tokens))
    assert seen == requests and not packer.running


def test_a_query_passes_a_large_batch():
    packer = Packer(256, 512)
    add(packer, "batch", [100] * 500)
    served(packer, 10)
    add(packer, "query", [10])
    assert served(packer, 1)["query"] == 1


def test_tenants_share_by_weight_however_many_requests_they_send():
    packer = Packer(256, 500)
    for number in range(10):
        add(packer, f"many{number}", [50] * 100, tenant="many")
    add(packer, "heavy", [50] * 1000, tenant="heavy", weight=3)
    assert served(packer, 40)["heavy"] == 300


def test_flex_work_takes_what_is_left():
    packer = Packer(256, 500)
    add(packer, "flex", [50] * 100, is_flex=True)
    add(packer, "usual", [50] * 20)
    assert served(packer, 2) == {"usual": 20}
    assert served(packer, 1) == {"flex": 10}
