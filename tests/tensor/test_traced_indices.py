"""Assignment through arrays, masks and slices whose positions may be traced."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import oracles
from harness import close, normal, same_bits
from jaxops import DenseTensor, set_value, setitem

s_ = np.s_


def random_array_index(rng, shape):
    """An index with an array or a mask in it. No element is picked twice."""
    count, index = int(rng.integers(1, min(shape) + 1)), []
    arrays = {int(rng.integers(len(shape))), *np.flatnonzero(rng.random(len(shape)) < 0.3)}
    for axis, n in enumerate(shape):
        picked = rng.permutation(n)[:count]
        if axis in arrays:
            forms = [picked, picked - n, np.isin(np.arange(n), picked), picked[None]]
        else:
            forms = [int(picked[0]) - n, s_[:], s_[1:], s_[::-2], s_[1::2]]
        index.append(forms[rng.integers(len(forms))])
    for extra in (None, ..., True):
        if rng.random() < 0.25:
            index.insert(rng.integers(len(index) + 1), extra)
    return tuple(index)


def on_device(index):
    is_position = [np.asarray(item).dtype.kind == "i" for item in index]
    return tuple(jnp.asarray(x) if moves else x for x, moves in zip(index, is_position))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (1, 2))]
)
def test_random_array_indices_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    xs = [normal(rng, *rng.integers(2, 6, rng.integers(1, 5))) for _ in range(40)]
    indices = [random_array_index(rng, x.shape) for x in xs]
    shapes = [[n if rng.random() < 0.8 else 1 for n in x[i].shape] for x, i in zip(xs, indices)]
    values = [normal(rng, *shape) for shape in shapes]

    @jax.jit
    def run(xs, values):
        at = [on_device(index) if i % 2 else index for i, index in enumerate(indices)]
        return list(map(setitem, xs, at, values))

    for result, *arguments in zip(run(xs, values), xs, indices, values):
        same_bits(result, oracles.assign(*arguments))


@pytest.mark.parametrize(
    ("index", "mask_shape", "value_shape"),
    [
        (lambda m: m, (3, 4, 2), ()),
        (lambda m: m, (3,), (4, 2)),
        (lambda m: m, (3, 4), (1, 2)),
        (lambda m: m, (), (4, 1)),
        (lambda m: s_[..., m], (2,), (3, 4, 1)),
        (lambda m: s_[::-2, m, None], (4,), (2, 1, 1, 2)),
        (lambda m: s_[1, 1:, m], (2,), (1, 3)),
    ],
)
def test_a_traced_mask_takes_a_value_that_broadcasts(index, mask_shape, value_shape):
    rng = np.random.default_rng(0)
    x, value = normal(rng, 3, 4, 2), normal(rng, *value_shape)
    masks = np.stack([rng.random(mask_shape) < share for share in (0, 0.5, 0.5, 1)])
    results = jax.jit(jax.vmap(lambda m: setitem(x, index(m), value)))(masks)
    same_bits(results, [oracles.assign(x, index(mask), value) for mask in masks])


def test_an_empty_array_selects_nothing_whatever_else_is_wrong():
    def write(x, mask):
        return [setitem(x, at, 1) for at in (mask, np.zeros(0, bool), ([], [9]))]

    same_bits(jax.jit(write)(jnp.zeros((2, 3)), jnp.zeros(0, bool)), np.zeros((3, 2, 3), "f"))


def test_a_masked_write_has_derivatives_and_hides_a_nan():
    def loss(x, v):
        return (setitem(x, jnp.isnan(x), v) ** 2).sum()

    dx, dv = jax.jit(jax.grad(loss, (0, 1)))(jnp.array([np.nan, 2, np.nan]), 3.0)
    close(dx, [0, 4, 0])
    close(dv, 12)


def test_traced_writes_go_through_a_view_and_keep_the_lod():
    t = DenseTensor.from_array(np.arange(6).reshape(3, 2), [[0, 1, 3]])[:, 1]
    masked = jax.jit(lambda t: setitem(t, t > 1, 9))(t)
    sliced = jax.jit(lambda t, i: set_value(t, 9, starts=[i], ends=[3]))(t, 1)
    for result in (masked, sliced):
        assert result.holder.tolist() == [0, 1, 2, 9, 4, 9]
        assert result.recursive_sequence_lengths() == [[1, 2]]


@pytest.mark.parametrize("step", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "rows", [s_[:], np.arange(2), np.ones(2, bool), "traced array", "traced mask"], ids=str
)
def test_a_window_drops_what_is_outside_whatever_stands_beside_it(rows, step):
    x, value = np.zeros((2, 5), np.float32), np.float32([1, 2])
    starts = np.int32([-(2**31), -2, -1, 0, 3, 4, 5, 2**31 - 1])
    expected = [[oracles.assign_window(x[0], int(at), step, value)] * 2 for at in starts]

    def write(at, array, mask):
        item = {"traced array": array, "traced mask": mask}.get(str(rows), rows)
        return setitem(x, (item, jax.ds(at, 2, step)), value)

    write = jax.jit(jax.vmap(write, (0, None, None)))
    same_bits(write(starts, np.arange(2), np.ones(2, bool)), expected)


def test_a_traced_position_wraps_once_and_is_then_dropped():
    x, positions = jnp.zeros((3, 2)), np.int32([-(2**31), -4, -3, -1, 1, 3, 2**31 - 1])
    expected = [[0, 0, 0]] * 2 + [[1, 0, 0], [0, 0, 1], [0, 1, 0]] + [[0, 0, 0]] * 2

    def write(i):
        return [setitem(x, at, 1)[:, 0] for at in (i, i[None], (i, [0]), (i[None], s_[::-1]))]

    for result in jax.jit(jax.vmap(write))(positions):
        close(result, expected)
    close(setitem(x, jnp.uint32([2**32 - 1, 1]), 1)[:, 0], [0, 1, 0])
    close(setitem(jnp.zeros(200), jnp.int8([-1]), 1)[-2:], [0, 1])


def assign_in_order(x, start, end, step, value):
    """One value fills the slice. Several are written until they or the slice run out."""
    positions = np.arange(len(x))[start:end:step] if step else np.arange(0)
    count = len(positions) if len(value) == 1 else min(len(positions), len(value))
    return oracles.assign(x, positions[:count], value[: max(count, len(value) == 1)])


@pytest.mark.parametrize(
    ("step", "size"),
    [(1, 1), (1, 2), (1, 7), (2, 2), (-3, 1), (-1, 2), (-2, 3), ("traced", 1), ("traced", 2)],
)
def test_traced_bounds_select_what_a_slice_does(step, size, backend):
    rng = np.random.default_rng(0)
    x, value = normal(rng, 5, 2), normal(rng, size, 2)
    bounds = [-(2**31), -6, -5, -2, -1, 0, 1, 4, 5, 2**31 - 1]
    steps = [-(2**31), -2, -1, 0, 1, 3, 2**31 - 1] if step == "traced" else [step]
    cases = list(itertools.product(bounds, bounds, steps))

    def write(case):
        steps = case[2:] if step == "traced" else [step]
        return set_value(x, value, starts=case[:1], ends=[case[1]], steps=steps)

    results = jax.jit(jax.vmap(write))(np.int32(cases))
    same_bits(results, [assign_in_order(x, *case, value) for case in cases])


def test_traced_bounds_beside_the_other_attributes():
    rng = np.random.default_rng(0)
    x, value = normal(rng, 3, 4, 5), normal(rng, 2, 1, 3)

    def write(value, row, start):
        attributes = dict(starts=[start, row, 0], ends=[5, row + 1, 4], steps=[1, 1, 2])
        return jaxops.set_value_with_tensor(
            x, value, axes=[2, 0, 1], decrease_axes=[0], none_axes=[2], **attributes
        )

    expected = oracles.assign(x, s_[1, ::2, None, 2:], value)
    same_bits(jax.jit(write)(value, 1, jnp.array([2])), expected)
    same_bits(write(value, jnp.array(1), jnp.array([2])), expected)
    close(jax.jit(jax.grad(lambda *args: (write(*args) ** 2).sum()))(value, 1, 2), 2 * value)


def test_bounds_that_jit_closes_over_are_still_checked():
    one = jnp.array([1])
    with pytest.raises(ValueError, match=r"shape \(0,\), got \(2,\)"):
        jax.jit(lambda x: set_value(x, [1, 2], starts=one, ends=[one]))(jnp.zeros(4))


def test_a_value_at_traced_bounds_costs_no_copy_of_a_donated_array():
    def write(x, value, start):
        return set_value(x, value, starts=[start], ends=[start + 4])

    x, value = (jax.ShapeDtypeStruct((n, 64), jnp.float32) for n in (100_000, 4))
    memory = jax.jit(write, donate_argnums=0).lower(x, value, 1).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 100


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: setitem(x, x > 0, [1, 2]), ValueError, "traced mask takes one value"),
        (lambda x: setitem(x, (x[:, 0] > 0, [0]), 1), TypeError, "only array"),
        (lambda x: setitem(x, x[0] > 0, 1), IndexError, r"shape \(2,\) of its axes, got \(3,\)"),
        (lambda x: setitem(x, ([0, 1], [0, 1, 2]), 1), IndexError, "must broadcast"),
        (lambda x: setitem(x, (x[0], 3), 1), IndexError, "index 3 is out of range for axis 1"),
        (lambda x: setitem(x, ([0], jax.ds(2, 2)), 1), IndexError, "index 3 is out of range"),
        (lambda x: setitem(x, ([-3], x[0, 0]), 1), IndexError, "index -3 is out of range"),
        (lambda x: setitem(x, [0.5], 1), TypeError, "must be integers"),
        (lambda x: set_value(x, [1, 2], starts=x[0, :1], ends=[1]), ValueError, "must broadcast"),
        (lambda x: set_value(x, 1, starts=[x[0]], ends=[1]), ValueError, "must be a scalar"),
        (lambda x: set_value(x, 1, starts=[0], ends=[1], axes=x[0, :1]), TypeError, "static"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, jnp.zeros((2, 3), int))
