"""Protos that TFF 0.87.0 wrote, against the results that TFF itself gave."""

import federated_language as fl
import pytest

import tff_jax as tff
from conformance_cases import CASES, read_case
from helpers import STRATEGIES, assert_same


def test_every_case_is_here():
    assert len(CASES) == 56


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", CASES)
def test_case(name, strategy):
    computation, args, expected, case = read_case(name)
    assert str(computation.type_signature) == case["type_signature"]
    options = {"default_num_clients": case["num_clients"] or 0, **STRATEGIES[strategy]}
    with tff.create_local_execution_context(**options):
        assert_same(computation(*args), expected, **case["tolerance"])


@pytest.mark.parametrize("name", CASES)
def test_case_is_compiled_and_does_not_fall_back(name):
    computation, args, _, case = read_case(name)
    with tff.create_local_execution_context(default_num_clients=case["num_clients"] or 0):
        assert "reference engine" not in tff.profile(computation, *args)


class Factory(fl.framework.ExecutorFactory):
    def __init__(self, default):
        self.default = default

    def create_executor(self, cardinalities):
        count = cardinalities.get(tff.CLIENTS, self.default)
        return tff.executor.XlaExecutor(default_num_clients=count)

    def clean_up_executor(self, cardinalities):
        pass


def with_plain_dicts(value):
    if isinstance(value, dict):
        return {name: with_plain_dicts(child) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(with_plain_dicts, value))
    return value


@pytest.mark.parametrize("name", CASES)
async def test_case_under_the_languages_own_context(name):
    computation, args, expected, case = read_case(name)
    context = fl.framework.AsyncExecutionContext(Factory(case["num_clients"] or 0))
    result = await context.invoke(computation, args[0] if args else None)
    assert_same(with_plain_dicts(result), expected, **case["tolerance"])
