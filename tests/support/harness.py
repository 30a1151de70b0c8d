"""Puts an operator through every transformation, against a NumPy oracle.

A new operator needs only rows in the table of `cases.py`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxops.sparse.selected_rows import is_sparse

# The real kernels where they can run, and the interpreter elsewhere.
KERNELS = "auto" if jax.default_backend() == "gpu" else "interpret"


@dataclass(frozen=True)
class Case:
    """One call of an operator.

    Attributes:
        primitive: What its jaxpr must show, less the prefix.
        fun: The operator, from arrays to an array.
        oracle: The same in NumPy, which must also take float64.
        make: From a random generator to the arguments, with the same shapes every time.
        linear: The arguments in which it is jointly linear.
        differentiable: False if the gradient is stopped.
        batch_axes: For export, the arguments whose first axis may be symbolic.
    """

    name: str
    primitive: str
    fun: Callable
    oracle: Callable
    make: Callable
    linear: tuple = ()
    differentiable: bool = True
    batch_axes: tuple = ()

    def args(self, seed=0):
        return [jnp.asarray(x) for x in self.make(np.random.default_rng(seed))]

    def expect(self, *args):
        return self.oracle(*map(np.array, args))

    def floats(self):
        return [i for i, x in enumerate(self.args()) if jnp.issubdtype(x.dtype, jnp.floating)]

    def of(self, positions, args):
        """The operator as a function of some arguments."""
        return lambda *some: self.fun(*replaced(args, positions, some))


def replaced(args, positions, values):
    given = dict(zip(positions, values))
    return [given.get(i, x) for i, x in enumerate(args)]


def close(actual, expected, tolerance=2e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes(), f"{actual} is not {expected}"


def with_int_rows(tree):
    return jax.tree.map(lambda x: x.with_int_rows() if is_sparse(x) else x, tree, is_leaf=is_sparse)


def plain_leaves(tree):
    return jax.tree.leaves(with_int_rows(tree))


def trees_close(actual, expected, tolerance=2e-5):
    jax.tree.map(lambda a, b: close(a, b, tolerance), *with_int_rows((actual, expected)))


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def kernels_in(fun, *args):
    return jax.jit(fun).lower(*args).as_text().count("custom_call @jaxops_")


def stacked(case, count):
    """Several sets of arguments, stacked, and the result of each."""
    examples = [case.args(seed) for seed in range(count)]
    results = np.stack([case.expect(*args) for args in examples])
    return [np.stack(column) for column in zip(*examples)], results


def slope(case, args, positions, directions, step=1e-6):
    """The oracle's directional derivative, by central differences in float64."""
    if not case.differentiable:
        return np.zeros_like(case.expect(*args))

    args = [np.float64(x) if x.dtype.kind == "f" else x for x in args]

    def at(t):
        moved = [np.float64(args[i]) + t * np.float64(d) for i, d in zip(positions, directions)]
        return case.expect(*replaced(args, positions, moved))

    return (at(step) - at(-step)) / (2 * step)


def _dot(xs, ys):
    return sum(np.vdot(np.float64(x), np.float64(y)) for x, y in zip(xs, ys))


def _probe(case, positions):
    """Arguments, a direction for some of them, and a cotangent."""
    args, rng = case.args(), np.random.default_rng(7)
    directions = [normal(rng, *args[i].shape) for i in positions]
    return args, directions, normal(rng, *np.shape(case.expect(*args)))


def check_eager(case):
    args = case.args()
    close(case.fun(*args), case.expect(*args))
    close(case.fun(*map(np.asarray, args)), case.expect(*args))


def check_jit(case):
    args = case.args()
    result, inferred = jax.jit(case.fun)(*args), jax.eval_shape(case.fun, *args)
    close(result, case.expect(*args))
    assert (inferred.shape, inferred.dtype) == (result.shape, result.dtype)
    assert result.dtype == args[case.floats()[0]].dtype
    assert re.search(rf"\bjaxops_{case.primitive}\b", str(jax.make_jaxpr(case.fun)(*args)))


def check_vmap(case):
    base, (columns, _) = case.args(), stacked(case, 3)
    everything = range(len(base))
    for subset in {tuple(everything), *((i,) for i in everything)}:
        axes = [(-1 if i % 2 else 0) if i in subset else None for i in everything]
        args = replaced(base, subset, [np.moveaxis(columns[i], 0, axes[i]) for i in subset])
        expected = [
            case.expect(*replaced(base, subset, [columns[i][n] for i in subset])) for n in range(3)
        ]
        close(jax.jit(jax.vmap(case.fun, axes))(*args), np.stack(expected))


def check_nested_vmap(case):
    columns, expected = stacked(case, 4)
    grid = [x.reshape(2, 2, *x.shape[1:]) for x in columns]
    close(jax.jit(jax.vmap(jax.vmap(case.fun)))(*grid).reshape(expected.shape), expected)


def check_first_derivatives(case):
    positions = case.floats()
    args, directions, ct = _probe(case, positions)
    fun, primals = case.of(positions, args), [args[i] for i in positions]
    expected = slope(case, args, positions, directions)
    close(jax.jit(lambda *xs: jax.jvp(fun, xs, tuple(directions))[1])(*primals), expected, 1e-4)
    pulled = jax.jit(lambda *xs: jax.vjp(jax.checkpoint(fun), *xs)[1](ct))(*primals)
    close(_dot(pulled, directions), _dot([ct], [expected]), 1e-3)


def check_second_derivative(case):
    positions = case.floats()
    args, directions, _ = _probe(case, positions)

    def energy(t):
        moved = [args[i] + t * d for i, d in zip(positions, directions)]
        return jnp.sum(case.of(positions, args)(*moved) ** 2)

    def oracle(t):
        moved = [np.float64(args[i]) + t * np.float64(d) for i, d in zip(positions, directions)]
        return np.sum(case.expect(*replaced(args, positions, moved)) ** 2)

    h = 1e-4
    expected = (oracle(h) - 2 * oracle(0) + oracle(-h)) / h**2 if case.differentiable else 0.0
    close(jax.jit(jax.grad(jax.grad(energy)))(np.float32(0)), expected, 2e-3)


def check_gradient_of_vmap(case):
    """The first floating argument is shared by all examples, so its gradient is summed."""
    shared = case.floats()[:1]
    args, directions, ct = _probe(case, shared)
    columns, _ = stacked(case, 2)
    if len(args) == 1:
        shared, directions = [], [np.stack(directions * 2)]
    axes = [None if i in shared else 0 for i in range(len(args))]
    given = replaced(columns, shared, [args[i] for i in shared])
    position = case.floats()[0]

    def loss(*xs):
        return jnp.sum(jax.vmap(case.fun, axes)(*xs) * ct[None])

    examples = [replaced(case.args(n), shared, [args[i] for i in shared]) for n in range(2)]
    one = directions if shared else [directions[0][0]]
    expected = sum(_dot([ct], [slope(case, x, [position], one)]) for x in examples)
    close(_dot([jax.jit(jax.grad(loss, position))(*given)], directions), expected, 1e-3)


def check_linear_transpose(case):
    """Of the operator itself where it is linear, and otherwise of its linearization."""
    positions = case.linear or case.floats()
    args, directions, ct = _probe(case, positions)
    if case.linear:
        linear = case.of(positions, args)
        image = case.expect(*replaced(args, positions, directions))
    else:
        _, linear = jax.linearize(jax.jit(case.of(positions, args)), *(args[i] for i in positions))
        image = slope(case, args, positions, directions)
    transposed = jax.linear_transpose(linear, *directions)
    close(_dot(jax.jit(transposed)(ct), directions), _dot([ct], [image]), 1e-3)


def check_scan(case):
    columns, expected = stacked(case, 3)
    close(jax.lax.scan(lambda _, args: (None, case.fun(*args)), None, columns)[1], expected)


def check_shard_map(case):
    """Only the first argument varies between devices, in the forward and the backward pass."""
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("x",))
    args, (columns, _) = case.args(), stacked(case, 2)
    args = [np.asarray(x) for x in args]
    specs = (P("x"), *[P()] * (len(args) - 1))
    fun = jax.shard_map(
        lambda first, *rest: case.fun(first[0], *rest)[None],
        mesh=mesh,
        in_specs=specs,
        out_specs=P("x"),
    )
    given, position = [columns[0], *args[1:]], case.floats()[-1]
    direction = normal(np.random.default_rng(1), *given[position].shape)
    loss = jax.value_and_grad(lambda *xs: (lambda y: (y.sum(), y))(fun(*xs)), position, True)
    (_, result), gradient = jax.jit(loss)(*given)
    close(result, np.stack([case.expect(first, *args[1:]) for first in columns[0]]))
    expected = sum(
        slope(case, [x, *args[1:]], [position], [direction if position else direction[n]]).sum()
        for n, x in enumerate(columns[0])
    )
    close(_dot([gradient], [direction]), expected, 1e-3)


def check_export(case):
    args = case.args()
    (batch,) = jax.export.symbolic_shape("batch")
    specs = [
        jax.ShapeDtypeStruct((batch, *x.shape[1:]) if i in case.batch_axes else x.shape, x.dtype)
        for i, x in enumerate(args)
    ]
    close(jax.export.export(jax.jit(case.fun))(*specs).call(*args), case.expect(*args))


def check_strict_settings(case):
    """With x64, strict promotion, and the checks for leaks and NaN, all at once."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
        jax.debug_nans(True),
    ):
        check_jit(case)
        check_first_derivatives(case)
        wide = [x.astype(f"{x.dtype.kind}8") if x.itemsize > 1 else x for x in case.args()]
        close(case.fun(*wide), case.expect(*wide), 1e-12)


def check_disable_jit(case):
    with jax.disable_jit():
        check_eager(case)


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]
