"""Keeps CI within its time, by leaving some cases of a test to SHARDSERVE_LARGE_TESTS=1."""

import pytest


def cases(every, *in_ci):
    """A case is a value, or a tuple of them."""
    assert set(in_ci) <= set(every)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[pytest.mark.large] * (case not in in_ci))
        for case in every
    ]
