"""The ``rows`` leaf of a `SelectedRows`, in a dtype that JAX cannot compute on.

``jax.tree.map`` and plain optax pass every leaf to the same function. Arithmetic on int32 rows
would silently send a gradient to other rows, so the rows are *sealed*: stored in a PRNG key dtype.

A sealed slot is four 32-bit words:

- The row plus one, so that ``zeros_like`` gives the empty slots of a plain gradient.
- The `Role`. It cannot be in the treedef, because ``optax.apply_if_finite`` returns zeros like the
  gradient from one branch of a ``cond`` and an update from the other, and both need one treedef.
- The optimizer's step count, which seeds stochastic rounding.
- A *measure*, which is a checksum of the slot's value. It reveals whether the values of a
  `Role.FINAL` update were changed while the update was flattened.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._jax import keys, sharding, tracers
from jaxops.sparse.parts import Parts
from jaxops.sparse.roles import Role, refuse_change_of_final_update

# This is part of the dtype's name, which JAX prints when it refuses to compute on the rows.
SHORT_REMEDY = (
    "use jaxops.tree.map or jaxops.tree.leaves; for optax, use a jaxops.optim optimizer, "
    "jaxops.optim.lazy(tx) or jaxops.optim.densify()"
)
_IMPL = keys.opaque_key_impl(f"row numbers of a jaxops.SelectedRows: {SHORT_REMEDY}")

# Added to the role, so that a leaf that was filled with some number, as by `ones_like`, is invalid.
_ROLE_OFFSET = 0x5EA10000
# XLA may sum a row in another order each time, so measures are compared with a tolerance.
_TOLERANCE = 1e-4
# Scaling a row changes its first columns too, and reading all columns would slow down any step that
# flattens its updates, as under `optax.apply_if_finite`.
_MEASURED_COLUMNS = 8


def seal(x: Parts) -> jax.Array:
    may_be_final = not isinstance(x.role, Role) or x.role is Role.FINAL
    role = int(x.role) if isinstance(x.role, Role) else x.role
    return _seal(x.rows, role, x.step, x.value if may_be_final else None)


@jax.jit
def _seal(rows: jax.Array, role: jax.Array, step: jax.Array, value: jax.Array | None) -> jax.Array:
    zeros = jnp.zeros_like(rows)
    measures = zeros if value is None else lax.bitcast_convert_type(_measure(rows, value), "int32")
    words = jnp.stack([rows + 1, zeros + (role + _ROLE_OFFSET), zeros + step, measures], -1)
    # `zeros_like` of a key array drops an explicit sharding. The leaf must be unsharded too, so
    # that its type matches that of such zeros.
    words = sharding.unsplit(words, rows.ndim)
    return jax.random.wrap_key_data(lax.bitcast_convert_type(words, "uint32"), impl=_IMPL)


def in_our_dtype(leaf: jax.Array) -> jax.Array:
    """Convert sealed rows back from JAX's "rbg" key dtype, in which Orbax restores them."""
    if leaf.dtype != jax.random.key_dtype("rbg"):
        return leaf
    return jax.random.wrap_key_data(jax.random.key_data(leaf), impl=_IMPL)


@jax.jit
def rows_of(leaf: jax.Array, value: jax.Array | None) -> jax.Array:
    """The int32 rows in a sealed leaf, split over a mesh as the slots of ``value`` are."""
    rows = _words(leaf)[0] - 1
    axes = () if value is None else sharding.spec(value)[: rows.ndim]
    return sharding.split_like(rows, value, axes) if value is not None and any(axes) else rows


def unseal(op: str, leaf: jax.Array, height: int, value: jax.Array) -> Parts:
    """Rebuild `Parts` from a sealed leaf and its values.

    If the rows were overwritten, or the values of a `Role.FINAL` update were changed, this raises a
    TypeError. Under a trace it cannot raise, so every value becomes NaN.
    """
    rows, role, step, is_filled = _read(leaf, value)
    if not tracers.is_readable(role):
        is_changed = (role == Role.FINAL.value) & _is_changed(leaf, value)
        return Parts(rows, height, value, role, step).nan_if(is_filled | is_changed)
    if is_filled:
        raise TypeError(f"{op}: the rows of this SelectedRows were overwritten; {SHORT_REMEDY}")
    x = Parts(rows, height, value, Role(int(role)), step)
    if x.role is not Role.FINAL:
        return x
    if not tracers.is_readable(is_changed := _is_changed(leaf, value)):
        return x.nan_if(is_changed)
    if is_changed:
        refuse_change_of_final_update(op)
    return x


@jax.jit
def _read(leaf: jax.Array, value: jax.Array) -> tuple[jax.Array, ...]:
    """The rows, the role, the step count, and whether some slot is neither sealed nor zero."""
    _, roles, steps, _ = _words(leaf)
    is_sealed = (roles >= _ROLE_OFFSET) & (roles <= _ROLE_OFFSET + Role.FINAL.value)
    role = jnp.max(roles, where=is_sealed, initial=_ROLE_OFFSET) - _ROLE_OFFSET
    return rows_of(leaf, value), role, jnp.max(steps, initial=0), (~is_sealed & (roles != 0)).any()


@jax.jit
def _is_changed(leaf: jax.Array, value: jax.Array) -> jax.Array:
    """Whether any value of a `Role.FINAL` update differs from the one that it was sealed with."""
    rows, roles, _, measures = _words(leaf)
    then, now = lax.bitcast_convert_type(measures, "float32"), _measure(rows, value)
    is_same = jnp.isclose(now, then, _TOLERANCE, jnp.finfo("float32").tiny, equal_nan=True)
    return ((roles == _ROLE_OFFSET + Role.FINAL.value) & ~is_same).any()


def _words(leaf: jax.Array) -> tuple[jax.Array, ...]:
    words = lax.bitcast_convert_type(jax.random.key_data(leaf), "int32")
    return tuple(words[..., i] for i in range(4))


def _measure(rows: jax.Array, value: jax.Array) -> jax.Array:
    """A checksum of each slot's value: a sum of magnitudes, in which negative values count half.

    Elements cannot cancel each other, and a change of sign changes the sum.
    """
    if value.ndim > rows.ndim and sharding.spec(value)[-1] is None:
        value = value[..., :_MEASURED_COLUMNS]
    real = jnp.real(lax.stop_gradient(value)).astype("float32")
    total = jnp.where(real < 0, -real / 2, real).sum(tuple(range(rows.ndim, value.ndim)))
    return sharding.reshard(total, sharding.spec(rows))
