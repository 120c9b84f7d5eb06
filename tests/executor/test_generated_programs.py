"""Random well-typed programs, which every strategy must run as the reference engine does."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tff_jax as tff
from generated_programs import members, one_client, program_of, recipes
from helpers import STRATEGIES, assert_same

pytestmark = pytest.mark.slow


@settings(max_examples=60)
@given(recipes, members, st.lists(one_client, max_size=7))
def test_the_engines_agree(recipe, at_server, cohort):
    program = program_of(recipe)
    args = at_server, [value for value, _ in cohort], [sequence for _, sequence in cohort]
    results = {}
    for strategy in ("reference", "compiled", "vectorized"):
        with tff.create_local_execution_context(**STRATEGIES[strategy]):
            results[strategy] = program(*args)
        assert_same(results[strategy], results["reference"])
    assert "reference engine" not in tff.explain(program)
