"""The first use of a GPU, with the CPU and the interpreter in its place."""

import warnings

import jax
import numpy as np
import pytest

import jaxops
from jaxops.kernels_gpu import rules, self_check
from jaxops.kernels_gpu.runtime import gpu, routes
from jaxops.kernels_gpu.runtime.interpreter import interpreted
from passes import slow

TABLE, IDS = np.arange(40, dtype=np.float32).reshape(10, 4), np.int32([7, 2, 7])


@pytest.fixture
def install(monkeypatch):
    """Gives a new process these routes, and returns the names of the kernels that they get."""
    cpu, launched = jax.devices("cpu")[0], []
    monkeypatch.setattr(gpu, "candidates", lambda name: [gpu.Gpu("H100", 90, cpu)])
    monkeypatch.setattr(rules, "_target_refusal", lambda target: None)
    monkeypatch.setattr(rules, "_warned", set())

    def recorded(route):
        def call(launch, *operands):
            launched.append(launch.name.removeprefix("jaxops_"))
            return route(launch, *operands)

        return lambda capability: call

    def install(**named):
        monkeypatch.setattr(routes, "ROUTES", {name: recorded(x) for name, x in named.items()})
        return launched

    with jax.default_device(cpu):
        yield install


def wrong_in(kernel):
    """A route on which that kernel gets the first element of its last result wrong by one."""

    def route(launch, *operands):
        *others, last = interpreted(launch, *operands)
        if launch.name == f"jaxops_{kernel}":
            last = last.at[(0,) * last.ndim].add(1)
        return [*others, last]

    return route


def look_up():
    return jax.jit(lambda ids, table: jaxops.embedding(ids, table))(IDS, TABLE)


def test_right_kernels_are_checked_once_and_then_used(install):
    launched = install(right=interpreted)
    for _ in range(2):
        np.testing.assert_array_equal(look_up(), TABLE[IDS])
    checked = ["probe", "embedding", "embedding_bag", "find_runs", "sum_carries", "update_rows"]
    assert launched == [*checked, "embedding", "embedding"]


@pytest.mark.parametrize(
    ("kernel", "result"),
    [
        ("embedding", "lookup"),
        slow("embedding_bag", "bag"),
        slow("sum_carries", "update"),
        slow("update_rows", "update"),
    ],
)
def test_on_a_wrong_kernel_auto_warns_once_and_pallas_raises(kernel, result, install):
    launched = install(wrong=wrong_in(kernel))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            np.testing.assert_array_equal(look_up(), TABLE[IDS])
    (warning,) = caught
    assert f"wrong result for a small {result}" in str(warning.message)
    with jaxops.backend("pallas"), pytest.raises(NotImplementedError, match="wrong result"):
        look_up()
    assert launched.count("embedding") == 1


@pytest.mark.slow
def test_a_launch_that_fails_counts_as_a_wrong_result_does(install):
    def fail(*operands):
        raise ValueError("the launch failed")

    launched = install(failing=lambda launch, *xs: jax.pure_callback(fail, launch.results, *xs))
    with pytest.warns(RuntimeWarning, match="slower XLA lowerings.*failing: "):
        np.testing.assert_array_equal(look_up(), TABLE[IDS])
    assert launched[-1] == "update_rows"  # The check was lowered, and the user's lookup was not.


@pytest.mark.slow
def test_a_wrong_route_gives_way_to_a_right_one(install):
    launched = install(wrong=wrong_in("embedding"), right=interpreted)
    np.testing.assert_array_equal(look_up(), TABLE[IDS])
    assert launched.count("embedding") == 3


@pytest.mark.slow
def test_no_global_setting_fails_the_check():
    strict = dict(
        jax_enable_x64=True,
        jax_numpy_dtype_promotion="strict",
        jax_numpy_rank_promotion="raise",
        jax_transfer_guard="disallow",
        jax_debug_nans=True,
        jax_disable_jit=True,
    )
    stand_in = gpu.Gpu("H100", 90, jax.devices("cpu")[0])
    # Setting `jax_transfer_guard` sets the guard of each direction too.
    before = {k: v for k, v in jax.config.values.items() if k.startswith(tuple(strict))}
    try:
        for name, value in strict.items():
            jax.config.update(name, value)
        assert routes.try_route(lambda _: interpreted, stand_in, self_check.check) is None
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
