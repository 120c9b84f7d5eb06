"""`XlaExecutor`, and the execution contexts."""

import asyncio
import gc
import threading
import weakref
from concurrent import futures

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_jax as tff
from helpers import assert_same, clients, count_compiles, run_python, server, unoptimized
from tff_jax.executor import XlaExecutor, XlaValue, to_representation_for_type
from tff_jax_executor import runtime
from tff_jax_executor.kernels import programs

I32 = np.int32
F32 = np.float32
subtract = tff.jax_computation(lambda x, y: x - y, I32, I32)
total = tff.federated_computation(tff.federated_sum, clients(I32))


@pytest.fixture(autouse=True)
def quick_compiles_for_plumbing():
    """These tests are about calls and contexts, and check no kernel's arithmetic."""
    with unoptimized():
        yield


async def test_values_structs_selections_and_calls():
    executor = XlaExecutor()
    assert isinstance(executor, fl.framework.Executor)
    function = await executor.create_value(subtract.to_proto(), subtract.type_signature)
    ten = await executor.create_value(10, I32)
    three = await executor.create_value(3)
    pair = await executor.create_struct({"x": ten, "y": three})
    result = await executor.create_call(function, pair)
    assert isinstance(result, XlaValue)
    assert str(pair.type_signature) == "<x=int32,y=int32>"
    assert str(await pair.compute()) == "<x=10,y=3>"
    assert_same(await result.compute(), I32(7))
    assert (await executor.create_selection(pair, 1)).internal_representation == 3
    assert function.internal_representation(5, 1) == 4
    executor.close()


async def test_a_selection_by_name():
    executor = XlaExecutor()
    pair = await executor.create_value({"a": 1, "b": 2})
    assert await (await executor.create_selection(pair, name="b")).compute() == 2
    with pytest.raises(ValueError, match="no field named 'c'"):
        await executor.create_selection(pair, name="c")
    with pytest.raises(ValueError, match="give one of them"):
        await executor.create_selection(pair, 0, "a")


async def test_a_value_keeps_what_it_was_given_though_the_caller_changes_it():
    x = np.ones(64, F32)
    pending = XlaExecutor().create_value([x, x], clients(x))
    x[:] = 7
    assert_same(await (await pending).compute(), [np.ones(64, F32)] * 2)


async def test_an_async_call_keeps_what_it_was_given_though_the_caller_changes_it():
    x = np.zeros(64, F32)
    pending = []
    mean = tff.jax_computation(jnp.mean, x)
    with tff.create_async_local_execution_context():
        for n in range(4):
            x[:] = n
            pending.append(mean(x))
        assert await asyncio.gather(*pending) == [0, 1, 2, 3]


@pytest.mark.parametrize("backend", [None, "cpu", "device", "client"])
def test_to_representation_for_type(backend):
    backend = {"device": jax.devices()[1], "client": jax.devices()[0].client}.get(backend, backend)
    named = tff.jax_computation(lambda: {"a": 10, "b": 20})
    function = to_representation_for_type(named.to_proto(), named.type_signature, backend)
    assert str(function()) == "<a=10,b=20>"
    assert_same(to_representation_for_type(10, I32, backend), I32(10))


async def test_intrinsics_one_at_a_time():
    executor = XlaExecutor(default_num_clients=3)
    shared = tff.FederatedType(I32, tff.CLIENTS, all_equal=True)
    negate = await executor.create_value(tff.jax_computation(jnp.negative, I32))
    broadcast = await executor.create_value(
        fl.framework.FEDERATED_BROADCAST, tff.FunctionType(server(I32), shared)
    )
    federated_map = await executor.create_value(
        fl.framework.FEDERATED_MAP,
        tff.FunctionType((negate.type_signature, clients(I32)), clients(I32)),
    )
    value = await executor.create_call(broadcast, await executor.create_value(2, server(I32)))
    mapped = await executor.create_call(
        federated_map, await executor.create_struct([negate, value])
    )
    assert await mapped.compute() == [-2, -2, -2]
    result = await executor.create_call(await executor.create_value(total), mapped)
    assert await result.compute() == -6


async def test_a_proto_that_is_not_a_function_is_evaluated():
    call = fl.framework.Call(tff.jax_computation(lambda: 10).to_building_block())
    assert await (await XlaExecutor().create_value(call.to_proto())).compute() == 10


async def test_mistakes_are_refused():
    executor = XlaExecutor()
    function = await executor.create_value(subtract)
    number = await executor.create_value(1.0)
    with pytest.raises(
        TypeError, match="Expected an argument of type <x=int32,y=int32>, got float32"
    ):
        await executor.create_call(function, number)
    with pytest.raises(TypeError, match="got None"):
        await executor.create_call(function)
    with pytest.raises(TypeError, match="only a function"):
        await executor.create_call(number)
    with pytest.raises(TypeError, match="only from a struct"):
        await executor.create_selection(number, 0)
    with pytest.raises(IndexError):
        await executor.create_selection(await executor.create_struct([number]), 1)
    with pytest.raises(TypeError, match="Expected an XlaValue"):
        await executor.create_struct([1])
    with pytest.raises(TypeError, match="Expected a value of type"):
        await executor.create_value(subtract, tff.FunctionType(F32, F32))


@pytest.fixture
def before_run(monkeypatch):
    """Calls the functions in the returned list on the thread that is about to compile and run."""
    hooks = []
    run = runtime.Runtime.run

    def hooked(*args):
        for hook in hooks:
            hook()
        return run(*args)

    monkeypatch.setattr(runtime.Runtime, "run", hooked)
    return hooks


@pytest.fixture(params=["executor", "context"])
def call(request):
    executor = XlaExecutor()
    context = tff.create_async_local_execution_context()

    async def through_executor(computation, argument):
        function = await executor.create_value(computation)
        value = await executor.create_value(argument, computation.type_signature.parameter)
        return await (await executor.create_call(function, value)).compute()

    return through_executor if request.param == "executor" else context.invoke


async def test_calls_overlap(call, before_run):
    meeting = threading.Barrier(3, timeout=60)  # Breaks unless all three run at once.
    before_run.append(meeting.wait)
    assert await asyncio.gather(*(call(total, [n, 1]) for n in range(3))) == [1, 2, 3]


async def test_the_loop_runs_during_a_call_and_cancelling_leaves_it_usable(call, before_run):
    started = threading.Event()
    release = threading.Event()
    before_run += [started.set, lambda: release.wait(60)]
    task = asyncio.create_task(call(total, [1, 2]))
    while not started.is_set():
        await asyncio.sleep(0.001)
    assert not task.done()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    release.set()
    assert await call(total, [3, 4]) == 7


async def test_a_failed_call_leaves_it_usable(call):
    secure = tff.federated_computation(lambda x: tff.federated_secure_sum(x, 5), clients(I32))
    failed, passed = await asyncio.gather(
        call(secure, [9]), call(secure, [4]), return_exceptions=True
    )
    assert isinstance(failed, ValueError)
    assert passed == await call(secure, [2, 2]) == 4


async def test_the_async_context_returns_awaitables():
    with tff.create_async_local_execution_context():
        pending = [subtract(5, 3), total([1, 2])]
        assert jax.jit(subtract)(5, 3) == 2
    assert await asyncio.gather(*pending) == [2, 3]


async def test_the_sync_context_works_inside_a_running_loop():
    assert total([1, 2, 3]) == 6


def test_the_languages_own_sync_context():
    class Factory(fl.framework.ExecutorFactory):
        create_executor = staticmethod(lambda cardinalities: XlaExecutor())
        clean_up_executor = staticmethod(lambda cardinalities: None)

    keyed = tff.jax_computation(lambda x, y: {1: x - y, 2: None}, I32, I32)
    with fl.framework.get_context_stack().install(fl.framework.SyncExecutionContext(Factory())):
        assert keyed(5, 3) == keyed(y=3, x=5) == {1: 2, 2: None}


def test_calls_from_many_threads():
    fresh = tff.jax_computation(lambda x: x * np.int64(3))
    program = tff.federated_computation(
        lambda xs: tff.federated_sum(tff.federated_map(fresh, xs)), clients(np.int64)
    )
    with futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: (program([n, 2**40, 1]), fresh(n)), range(200)))
    assert results == [(3 * (n + 2**40 + 1), 3 * n) for n in range(200)]


def test_the_default_context_reaches_every_thread():
    count = tff.federated_computation(
        lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS))
    )
    tff.set_local_execution_context(default_num_clients=4)
    try:
        with futures.ThreadPoolExecutor(1) as pool:
            assert count() == pool.submit(count).result() == 4
    finally:
        tff.set_local_execution_context()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "tpu"}, "no 'tpu' device"),
        ({"devices": "gpuu"}, "no 'gpuu' device"),
        ({"devices": []}, "a jax.Device or a list"),
        ({"devices": 0}, "a jax.Device or a list"),
        ({"engine": "fast"}, "'compiled' or 'reference'"),
        ({"default_num_clients": -1}, "at least 0"),
        ({"group_size": 0}, "at least 1"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tff.create_local_execution_context(**options)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_a_missing_gpu_is_an_error():
    with pytest.raises(ValueError, match="no 'gpu' device"):
        XlaExecutor("gpu")


@pytest.mark.parametrize("engine", ["compiled", "reference"])
def test_results_land_on_the_contexts_device(engine):
    @tff.jax_computation(F32)
    def make(x):
        return x, jnp.zeros(2), jax.random.normal(jax.random.key(0)), jax.random.key(1)

    device = jax.devices("cpu")[2]
    with tff.create_local_execution_context(devices=device, engine=engine, keep_on_device=True):
        results = make(jax.device_put(1.0, jax.devices("cpu")[1]))
    assert [result.devices() for result in results] == [{device}] * 4


def test_executables_are_cached_by_content():
    def define():
        cube = tff.jax_computation(lambda x: x**3, I32)
        return tff.federated_computation(
            lambda xs: tff.federated_sum(tff.federated_map(cube, xs)), clients(I32)
        )

    assert define()([1, 2]) == 9
    with count_compiles() as compiles, tff.create_local_execution_context():
        assert define()([2, 3]) == 35
    assert not compiles


def test_the_cache_is_bounded():
    first = weakref.ref(programs.from_computation(tff.federated_computation(lambda: -1)))
    for n in range(programs.MAX_PROGRAMS):
        assert tff.federated_computation(constant(n))() == n
    gc.collect()
    assert first() is None


def constant(n):
    return lambda: n


def test_importing_starts_no_backend_and_changes_no_setting():
    code = """
        import jax
        before = dict(jax.config.values)
        import tff_jax
        assert {name: jax.config.values[name] for name in before} == before
        jax.config.update("jax_num_cpu_devices", 5)  # Refused once a backend has started.
        import federated_language as fl
        print(len(jax.devices("cpu")), fl.federated_computation(lambda: 7)())
    """
    assert run_python(code) == "5 7"


def test_importing_keeps_a_context_that_is_set():
    code = """
        import federated_language as fl
        class Mine(fl.framework.SyncContext):
            invoke = lambda self, comp, arg: "mine"
        fl.framework.set_default_context(Mine())
        import tff_jax
        print(tff_jax.federated_computation(lambda: 7)())
    """
    assert run_python(code) == "mine"
