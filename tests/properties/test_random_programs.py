"""A seeded slice of the random programs. `differential.py` runs more."""

import pytest
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st
from properties import differential, programs

KINDS = {
    "small": ({"control_flow": False}, differential.ENGINES),
    "large": ({"large": True, "control_flow": False}, ("interpreter", "host")),
    "branches": ({}, differential.ENGINES),
    "dynamic": ({"dynamic": True, "control_flow": False}, differential.ENGINES),
    "gradients": ({"backward": True, "control_flow": False}, differential.ENGINES),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(
    max_examples=3,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # a smaller seed is no smaller program; `differential.py --shrink` reduces one
    suppress_health_check=list(HealthCheck),
)
@given(seed=st.integers(0, 2**32))
def test_all_engines_agree_with_eager(kind, seed):
    form, engines = KINDS[kind]
    try:
        differential.check(programs.generate(seed, **form), engines)
    except differential.NoOracle:
        reject()
