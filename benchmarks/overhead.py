"""The cost of an eager call, and whether a long run leaks memory or recompiles."""

import resource

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.measure import target
from benchmarks.sizes import sized
from benchmarks.workload import lookup_loss, optimizer, training_step, workload


def eager():
    x, ids, value = jnp.arange(256.0).reshape(32, 8), jnp.array([3, 1, 3, 7]), jnp.ones((4, 8))
    codes, levels, bags = jnp.arange(-8, 8, dtype=jnp.int8), jnp.arange(128.0), ids.reshape(2, 2)
    sparse, t = jaxops.SelectedRows(ids, 32, value), jaxops.DenseTensor.from_array(x, [[0, 8, 32]])
    segments = jnp.repeat(jnp.arange(2), np.array([8, 24]))
    pairs = {
        "embedding": (lambda: jaxops.embedding(ids, x), lambda: x[ids]),
        "embedding_bag": (lambda: jaxops.embedding_bag(bags, x), lambda: x[bags].sum(1)),
        "setitem": (lambda: jaxops.setitem(x, np.s_[::8], value), lambda: x.at[::8].set(value)),
        "dense + sparse": (lambda: x + sparse, lambda: x.at[ids].add(value)),
        "to_dense": (sparse.to_dense, lambda: jnp.zeros((32, 8)).at[ids].add(value)),
        "dequantize_log": (
            lambda: jaxops.dequantize_log(codes, levels),
            lambda: jnp.where(codes < 0, -levels[jnp.int32(codes) + 128], levels[jnp.int32(codes)]),
        ),
        "a view": (lambda: t[::2, 1].to_array(), lambda: x[::2, 1]),
        "sequence_pool": (
            lambda: jaxops.sequence_pool(t, "SUM").holder,
            lambda: jax.ops.segment_sum(x, segments, 2).ravel(),
        ),
        "share_data": (lambda: jaxops.share_data(x), lambda: jax.lax.stop_gradient(x)),
    }
    for name, pair in pairs.items():
        np.testing.assert_array_equal(*(call() for call in pair))
        times = measure.race(
            {i: lambda f=f: f().block_until_ready() for i, f in enumerate(pair)}, 0.05
        )
        name = f"eager {name} ({1000 * times[0]:.0f} us), time over jnp"
        yield target(name, times[0] / times[1], at_most=1)


def eager_maps():
    """What the guard on ``jax.tree.map`` adds, on two gradients of the reference step."""
    table, batches, y, _ = workload()
    grad = jax.jit(jaxops.grad(lookup_loss))
    sparse = [grad(table, ids, y) for ids in batches[:2]]
    plain = [(g.rows, g.value) for g in sparse]
    maps = {"stack": lambda *xs: jnp.stack(xs), "choose": lambda x, y: jnp.where(False, x, y)}
    for name, f in maps.items():
        calls = [
            lambda f=f, trees=trees: jax.block_until_ready(jax.tree.map(f, *trees))
            for trees in (sparse, plain)
        ]
        times = measure.race(dict(enumerate(calls)), 0.05)
        yield target(f"eager map, {name}, time over plain arrays", times[0] / times[1], at_most=2)


def long_run():
    table, batches, y, _ = workload(height=100_000, count=1024)
    opt, compiles = optimizer("adam"), []
    fun = jax.jit(training_step(opt), donate_argnums=0)
    carry, y = (jnp.array(table), opt.init(table), jnp.zeros((), jnp.float32)), jnp.asarray(y)

    def train(carry, steps):
        for i in range(steps):
            carry = jax.block_until_ready(fun(carry, batches[i % len(batches)], y))
        return carry, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append(event)
    )
    carry, before = train(carry, sized(500, tiny=5))
    assert compiles, "the listener must see the first compilation"
    compiles.clear()
    _, after = train(carry, sized(10_000, tiny=10))
    yield target("10,000 steps, growth of peak memory (MB)", after - before, at_most=1)
    yield target("10,000 steps, traces and compilations", len(compiles), at_most=0)


def main():
    measure.targets([*long_run(), *eager(), *eager_maps()])
