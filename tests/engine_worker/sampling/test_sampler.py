import numpy as np
import pytest

from engine_worker.config import GenerationConfig
from engine_worker.sampling.sampler import NonFiniteLogitsError, logprobs, sample

PROBABILITIES = np.array([0.1, 0.5, 0.05, 0.2, 0.15])
LOGITS = np.log(PROBABILITIES).astype(np.float32) + 3


def frequencies(**options):
    config = GenerationConfig(seed=1, **options)
    return np.bincount([sample(LOGITS, config, 0, position) for position in range(5000)], minlength=5) / 5000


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
    def draw(seed=0, choice=0, position=0):
        return sample(np.zeros(50_000, np.float32), GenerationConfig(seed=seed), choice, position)

    assert draw() == draw()
    assert len({draw(), draw(seed=1), draw(seed=2**64 - 1), draw(choice=1), draw(position=1)}) == 5


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_refused(value):
    with pytest.raises(NonFiniteLogitsError):
        sample(np.array([1, value, 2], np.float32), GenerationConfig(temperature=0), 0, 0)


def test_logprobs():
    scores = logprobs(LOGITS, 2, top=2)
    assert scores.logprob == pytest.approx(np.log(0.05))
    assert scores.top_logprobs == [(1, pytest.approx(np.log(0.5))), (3, pytest.approx(np.log(0.2)))]
    assert logprobs(LOGITS, 2, top=0).top_logprobs == []
