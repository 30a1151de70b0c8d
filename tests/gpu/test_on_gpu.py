"""What only a real GPU can show: that each route launches, and that sums repeat exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from compile_for_gpu import only_route, route_params
from jaxops.kernels_gpu import self_check
from jaxops.kernels_gpu.runtime import gpu, routes
from kernel_calls import CALLS, arguments, check

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.real_gpu,
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU"),
]


@pytest.fixture(params=route_params())
def route(request):
    jax.clear_caches()
    with only_route(request.param), jaxops.backend("pallas"):
        yield
    jax.clear_caches()


@pytest.mark.parametrize("name", route_params())
def test_each_route_passes_the_check_of_first_use(name):
    assert routes.try_route(routes.ROUTES[name], gpu.candidates(None)[0], self_check.check) is None


@pytest.mark.parametrize("name", CALLS)
def test_each_route_agrees_with_numpy(name, route):
    examples = [arguments(300, 100, seed=seed) for seed in range(2)]
    results = jax.jit(jax.vmap(CALLS[name].run))(*map(np.stack, zip(*examples)))
    for i, args in enumerate(examples):
        check(name, jax.tree.map(lambda x, i=i: x[i], results), *args)


def test_positions_past_two_to_the_31(route):
    height, ids = 2**24 + 3, np.array([2**24 + 2, 1], np.int32)
    if jax.devices()[0].memory_stats()["bytes_limit"] < 2**35:
        pytest.skip("several processes may each need 4 GiB at once")

    @jax.jit
    def rows_after_writes():
        table = jaxops.setitem(jnp.zeros((height, 128), jnp.bfloat16), np.s_[::2], 1)
        table += jaxops.SelectedRows(ids, height, jnp.full((2, 128), 2, jnp.bfloat16))
        return jaxops.embedding(ids, table)

    np.testing.assert_array_equal(np.float32(rows_after_writes()), [[3] * 128, [2] * 128])


@pytest.mark.parametrize("backend", ["pallas", "xla"])
def test_duplicates_are_summed_in_a_fixed_order(backend):
    rng = np.random.default_rng(0)
    ids, value = rng.zipf(1.3, 50_000) % 1000, rng.standard_normal((50_000, 64), np.float32)
    with jaxops.backend(backend):
        total = jax.jit(lambda ids, value: jaxops.SelectedRows(ids, 1000, value).to_dense())
        first, *others = (np.asarray(total(ids, value)) for _ in range(10))
    assert all(np.array_equal(first, other) for other in others)
