import numpy as np
import pytest

from engine_worker.sampling.sampler import Draw, sample, uniform

PROBABILITIES = np.array([0.1, 0.5, 0.05, 0.2, 0.15])
LOGITS = np.log(PROBABILITIES).astype(np.float32) + 3


def draw(number=0.5, temperature=1.0, top_p=1.0, top_logprobs=None):
    return Draw("id", 0, temperature, top_p, number, top_logprobs)


def frequencies(**options):
    tokens = [sample(LOGITS, draw(uniform(1, 0, position), **options)).token_id for position in range(5000)]
    return np.bincount(tokens, minlength=5) / 5000


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1e300}, np.ones(5)),
        ({"top_p": 0.8}, PROBABILITIES * [0, 1, 0, 1, 1]),
        ({"top_p": 0.6}, PROBABILITIES * [0, 1, 0, 1, 0]),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    drawn = frequencies(**options)
    assert drawn == pytest.approx(weights / weights.sum(), abs=0.025)
    assert not drawn[weights == 0].any()


@pytest.mark.parametrize(
    "options", [{"temperature": t} for t in (0, 1e-4, 1e-30, 5e-324)] + [{"top_p": p} for p in (0, 1e-30)]
)
def test_edge_values_are_greedy(options):
    assert frequencies(**options)[1] == 1


def test_seed_choice_and_position_each_change_the_draw():
    assert uniform(0, 0, 0) == uniform(0, 0, 0)
    assert len({uniform(*key) for key in [(0, 0, 0), (1, 0, 0), (2**64 - 1, 0, 0), (0, 1, 0), (0, 0, 1)]}) == 5


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_refused(value):
    assert sample(np.array([1, value, 2], np.float32), draw(temperature=0)) is None


def test_logprobs():
    picked = sample(LOGITS, draw(0.62, top_logprobs=2))
    assert (picked.token_id, picked.logprob) == (2, pytest.approx(np.log(0.05)))
    assert picked.top_logprobs == [(1, pytest.approx(np.log(0.5))), (3, pytest.approx(np.log(0.2)))]
    assert sample(LOGITS, draw(top_logprobs=0)).top_logprobs == []
