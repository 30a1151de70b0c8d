"""Mapping over sparse gradients: `jaxops.tree` is right, and ``jax.tree.map`` is right or loud."""

import inspect
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import jaxops
from harness import close, same_bits, trees_close
from jaxops import SelectedRows, optim
from samples import example

eagerly_and_under_jit = pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
IDS, OTHER_IDS = np.array([40, 70, 40]), np.array([3, 70, 99])


def gradient(ids, grad=jaxops.grad):
    return grad(lambda t: -5 * (t[ids] * jnp.arange(1.0, 4)).sum())(jnp.zeros(100))


def mapped(f):
    return lambda g, h: jax.tree.map(f, g)


def transformed(tx):
    return lambda g, h: tx.update(g, tx.init(jnp.zeros(100)), jnp.zeros(100))[0]


ARITHMETIC = {
    "clip": mapped(lambda x: jnp.clip(x, -1, 1)),
    "clip with paths": lambda g, h: jax.tree.map_with_path(lambda _, x: x.clip(-1, 1), g),
    "relu, which keeps the rows": mapped(jax.nn.relu),
    "clip each example": lambda g, h: jax.vmap(
        lambda ids: jax.tree.map(lambda x: x.clip(-1, 40), gradient(ids))
    )(g.rows[None]),
    "threshold": mapped(lambda x: jnp.where(abs(x) > 30, 0, x)),
    "scale": mapped(lambda x: 2 * x),
    "scale and cast back": mapped(lambda x: (x / 2).astype(x.dtype)),
    "cast": mapped(lambda x: x.astype(jnp.bfloat16)),
    "sum": mapped(jnp.sum),
    "add": lambda g, h: jax.tree.map(jnp.add, g, h),
    "add to dense": lambda g, h: jax.tree.map(jnp.add, g, jnp.zeros(100)),
    "psum": lambda g, h: jax.vmap(lambda i: lax.psum(gradient(i), "i"), axis_name="i")(
        jnp.stack([g.rows, h.rows])
    ),
    "norm over the leaves": lambda g, h: sum(jnp.sum(x**2) for x in jax.tree.leaves(g)),
    "methods of the leaves": lambda g, h: [x.astype("float32").sum() for x in jax.tree.leaves(g)],
    "ravel_pytree": lambda g, h: ravel_pytree(g),
    "in a loop": mapped(lambda x: lax.fori_loop(0, 2, lambda _, y: y + y, x)),
    "equinox.apply_updates": lambda g, h: eqx.apply_updates(jnp.zeros(100), g),
    "optax.clip_by_global_norm": transformed(optax.clip_by_global_norm(1.0)),
    "optax.sgd": transformed(optax.sgd(0.1)),
    "optax.stateless": transformed(optax.stateless_with_tree_map(lambda x, _: 2 * x)),
    "optax schedule": transformed(optax.scale_by_schedule(lambda _: 0.5)),
    "optax.adam": transformed(optax.adam(0.1)),
    "optax.add_noise": transformed(optax.add_noise(1.0, 1.0, key=0)),
    "optax.MultiSteps": transformed(optax.MultiSteps(optim.sgd(0.1), 2)),
    "optax.tree.add": lambda g, h: optax.tree.add(g, h),
    "optax.tree.norm": lambda g, h: optax.tree.norm(g),
    "optax.incremental_update": lambda g, h: optax.incremental_update(g, h, 0.5),
}


@eagerly_and_under_jit
@pytest.mark.parametrize("name", ARITHMETIC)
def test_computing_on_the_rows_names_the_remedy(name, jit):
    with pytest.raises((TypeError, ValueError), match=r"jaxops\.tree\.map.*jaxops\.optim"):
        jit(lambda i, j: ARITHMETIC[name](gradient(i), gradient(j)))(IDS, OTHER_IDS)


def test_rows_that_were_filled_with_a_number_are_refused_or_give_nan():
    def ones(g):
        return jax.tree.map(jnp.ones_like, g).to_dense()

    with pytest.raises(TypeError, match="overwritten"):
        ones(gradient(IDS))
    assert np.isnan(jax.jit(ones)(gradient(IDS))).any()


def test_the_source_of_every_public_class_can_be_shown():
    classes = [x for x in vars(jaxops).values() if isinstance(x, type)]
    for cls in [*classes, optim.states.CatchUpState]:
        assert f"class {cls.__name__}" in inspect.getsource(cls)


def test_passing_zeros_to_a_jitted_function_changes_no_later_result():
    table, opt = jnp.ones(4096, jnp.bfloat16), optim.sgd(1.0)
    grads = jaxops.grad(lambda t: (t[jnp.arange(4096)] * 1e-3).sum())(table)
    update, norm = opt.update(grads, opt.init(table), table)[0], jax.jit(optim.global_norm)
    zeros = jax.tree.map(jnp.zeros_like, grads)
    norm(update), norm(zeros)
    same_bits(table + (zeros + grads), table)


def test_a_gradient_is_still_sealed_after_it_crosses_a_jit():
    g = jax.jit(gradient)(IDS)
    for clip in (ARITHMETIC["clip"], jax.jit(ARITHMETIC["clip"])):
        with pytest.raises(TypeError, match=r"jaxops\.tree\.map"):
            clip(g, g)
    with pytest.raises(TypeError, match=r"jaxops\.tree\.map"):
        jax.jit(lambda: ARITHMETIC["clip"](g, g))()


def stacked(*gs):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *gs)


def select(flag, g, h):
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), g, h)


def reordered(g, h):
    if not isinstance(g, SelectedRows):
        return g
    return jax.tree.map(lambda x: x[jnp.argsort(g.rows)][::-1], g)


MOVES = {
    "copy": mapped(jnp.copy),
    "device_put": mapped(jax.device_put),
    "stop_gradient": lambda g, h: lax.stop_gradient(g),
    "the floats alone": mapped(lambda x: x / 2 if eqx.is_inexact_array(x) else x),
    "stack": stacked,
    "unstack": lambda g, h: jax.tree.map(lambda x: x[1], stacked(g, h)),
    "write into a stack": lambda g, h: jax.tree.map(lambda a, b: a.at[0].set(b), stacked(g, g), h),
    "reorder": reordered,
    "select": lambda g, h: select(jnp.array(False), g, h),
    "select for each example": lambda g, h: jax.vmap(select, (0, None, None))(
        jnp.array([True, False]), g, h
    ),
    "cond": lambda g, h: lax.cond(jnp.array(False), lambda: g, lambda: h),
    "cond in the map": lambda g, h: jax.tree.map(
        lambda a, b: lax.cond(jnp.array(False), lambda: a, lambda: b), g, h
    ),
    "loop": lambda g, h: lax.fori_loop(0, jnp.array(2), lambda *_: h, g),
    "equinox filter": lambda g, h: eqx.combine(*eqx.partition(g, eqx.is_inexact_array)),
}


@pytest.mark.slow
@eagerly_and_under_jit
@pytest.mark.parametrize("name", MOVES)
def test_moving_the_leaves_gives_the_dense_result(name, jit):
    ours = jit(lambda i, j: MOVES[name](gradient(i), gradient(j)))(IDS, OTHER_IDS)
    close(ours.to_dense(), MOVES[name](gradient(IDS, jax.grad), gradient(OTHER_IDS, jax.grad)))


def test_the_host_and_pickles_take_a_gradient_and_its_structure():
    g = gradient(IDS)
    on_host = jax.tree.map(np.array, g.with_int_rows())
    for moved in (jax.device_get(g), on_host, *pickle.loads(pickle.dumps((g, on_host)))):
        same_bits(moved.to_dense(), g.to_dense())
    assert jax.tree.structure(jax.tree.map(jnp.copy, g)).node_data() == (SelectedRows, 100)
    assert jax.tree.leaves(jax.tree.map(np.size, g)) == [3, 3]


@pytest.mark.parametrize("form", [lambda g: g, SelectedRows.with_int_rows])
def test_stored_leaves_may_replace_those_of_any_target(form):
    g = gradient(IDS)
    stored = dict(jax.tree.leaves_with_path(form(g)))
    for target in (gradient(OTHER_IDS), jax.tree.map(jnp.zeros_like, g), jax.eval_shape(lambda: g)):
        restored = jax.tree.map_with_path(lambda path, _: stored[path], target)
        assert restored.rows.dtype == jnp.int32
        same_bits(restored.to_dense(), g.to_dense())


@eagerly_and_under_jit
@pytest.mark.parametrize("zero", [jnp.zeros_like, lambda x: jnp.where(False, x, jnp.zeros_like(x))])
def test_a_zeroed_gradient_does_not_visit_row_0(zero, jit):
    table, opt = jnp.ones(100), optim.adamw(0.1, weight_decay=0.5)
    g = jit(lambda ids: jax.tree.map(zero, gradient(ids)))(IDS)
    close(g.value, np.zeros(3))
    close(optax.apply_updates(table, opt.update(g, opt.init(table), table)[0]), table)


@eagerly_and_under_jit
def test_map_gives_the_dense_result(jit, backend):
    (a, x), (b, y) = example(0), example(1)
    b, y = b + SelectedRows([2], 5, np.ones((1, 3), "f")), y + np.float32(np.c_[[0, 0, 1, 0, 0]])

    def combine(u, v):
        return jnp.clip(u, -0.5, 0.5) * 2 + jnp.maximum(u, v)

    ours = jit(lambda *trees: jaxops.tree.map(combine, *trees))([a, x], [b, y])
    trees_close([ours[0].to_dense(), ours[1]], [combine(x, y)] * 2)
    close(jaxops.tree.map(jnp.add, a, a).to_dense(), 2 * x)


@pytest.mark.exhaustive
def test_map_keeps_empty_slots_empty_and_carries_batch_axes():
    (a, x), (b, y) = example(0), example(1)
    shifted = jaxops.tree.map(lambda v: v + 1, a)
    assert shifted.rows.tolist() == [0, 4, 5, 5, 5, 5]
    assert not shifted.value[2:].any()
    close(jaxops.tree.map(jnp.tanh, stacked(a, b)).to_dense(), np.tanh([x, y]))
    g = jax.grad(lambda s: jaxops.tree.map(lambda v: jnp.sqrt(abs(v)), a * s).value.sum())(1.0)
    close(g, np.sqrt(abs(x)).sum() / 2)


def test_leaves_give_norms_and_finite_checks():
    a, x = example()
    close(optax.tree.norm(jaxops.tree.leaves({"a": a, "x": x})), np.sqrt(2 * (x**2).sum()))
    overflows = SelectedRows([1, 1], 2, np.float16([4e4, 4e4]))
    assert not np.isfinite(*jaxops.tree.leaves(overflows)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a, x: jaxops.tree.map(jnp.add, a, x), TypeError, "sparse in the same places"),
        (lambda a, x: jaxops.tree.map(jnp.add, x, a), TypeError, "sparse in the same places"),
        (lambda a, x: jaxops.tree.map(jnp.sum, a), ValueError, r"jaxops\.tree\.leaves"),
        (lambda a, x: jaxops.tree.map(jnp.add, a, example(0, ())[0]), ValueError, "one shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(*example())


def test_a_map_over_parameters_and_gradients_gets_whole_gradients():
    params, grads = {"table": jnp.ones(3)}, {"table": SelectedRows([2, 2], 3, [1.0, 2.0])}
    close(jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)["table"], [1, 1, 0.7])
    with pytest.raises(TypeError, match="sign requires ndarray"):
        jax.tree.map(lambda p, g: p - jnp.sign(g), params, grads)
    signs = jaxops.tree.map(lambda g: -jnp.sign(g), grads)
    close(jaxops.apply_updates(params, signs)["table"], [1, 1, 0])


def test_joining_the_leaves_adds_gradients():
    g, h = gradient(IDS), gradient(OTHER_IDS)
    close(jax.tree.map(lambda *xs: jnp.concatenate(xs), g, h).to_dense(), (g + h).to_dense())
