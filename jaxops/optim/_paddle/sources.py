"""Matching each parameter with the Paddle weight that it was loaded from."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.paddle_files.arrays import NAME_TABLE
from jaxops.paddle_files.optimizer_state import SavedWeight, trained_weights

# How far a 16-bit weight may be from its master weight: one unit in the last place of bfloat16, or
# the smallest subnormal float16.
_RELATIVE, _ABSOLUTE = 2.0**-7, 2.0**-24


class PaddleWeight(NamedTuple):
    """A weight that Paddle saved, and the permutation of its axes that gives the parameter."""

    weight: SavedWeight
    axes: tuple[int, ...]

    def accumulator(self, name: str, like: jax.Array) -> jax.Array:
        array, key = np.asarray(self.weight.accumulators[name]), self.weight.key
        if array.shape != self.weight.value.shape:
            raise ValueError(
                f"from_paddle: weights[{key!r}] has the shape {self.weight.value.shape}, but its "
                f"{name} in saved has {array.shape}. They must come from the same model."
            )
        array = array.transpose(self.axes)
        if array.shape != like.shape:
            raise ValueError(
                f"from_paddle: Paddle's {name} for {key!r} has the shape {array.shape}, but opt "
                f"keeps one of shape {like.shape}. It must be the same kind of optimizer."
            )
        return _placed(array, like)

    def precise(self, param: jax.Array) -> jax.Array:
        """The master weight in place of ``param``, if one exists and the dtype is wide enough."""
        master = self.weight.master
        if master is None or param.dtype.itemsize < master.dtype.itemsize:
            return param
        return _placed(master.transpose(self.axes), jnp.asarray(param))


def name_of(path: KeyPath) -> str:
    """A key path joined by dots, as in Paddle, without the ``value`` key of an NNX variable."""
    is_variable = len(path) > 1 and path[-1] == GetAttrKey("value")
    return keystr(path[:-1] if is_variable else path, simple=True, separator=".")


def find_sources(
    params: PyTree,
    weights: Mapping[str, Any],
    saved: Mapping[str, Any],
    rename: Mapping[str, str | None],
) -> dict[KeyPath, PaddleWeight | None]:
    """The source of each parameter, or None where ``rename`` says that it has none."""
    trained = trained_weights(weights, saved)
    if not trained:
        hint = "" if NAME_TABLE in weights else " Load weights with keep_name_table=True."
        raise ValueError(
            "from_paddle: saved has no state for any of weights. They must be the state dicts of a "
            f"model and of its optimizer, after a step; SGD has no state to resume. Its keys start "
            f"{list(saved)[:2]}.{hint}"
        )
    leaves = dict(jax.tree.leaves_with_path(params))
    names = list(map(name_of, leaves))
    if unknown := [name for name in rename if name not in names]:
        raise ValueError(f"from_paddle: rename has {unknown[0]!r}, but params has only {names}")

    sources: dict[KeyPath, PaddleWeight | None] = {}
    for name, (path, param) in zip(names, leaves.items()):
        key = rename.get(name, name)
        if key is not None and key not in trained:
            raise ValueError(
                f"from_paddle: Paddle's optimizer has no state for {key!r}, but for "
                f"{list(trained)}. Give the parameter's key in weights with rename={{{name!r}: "
                "...}}, or map it to None if it takes no state from Paddle."
            )
        sources[path] = None if key is None else _source(name, jnp.asarray(param), trained[key])

    keys = (rename.get(name) or name for name in names)
    taken = {trained[key].name for key in keys if key in trained}
    if left := [key for key, weight in trained.items() if weight.name not in taken]:
        raise ValueError(
            f"from_paddle: Paddle trained {left}, which no parameter takes. To go on without a "
            "weight, remove it from weights."
        )
    return sources


def _source(name: str, param: jax.Array, weight: SavedWeight) -> PaddleWeight:
    """Match ``param`` with ``weight`` by comparing their values.

    This finds the order of the axes even for a square matrix, and detects swapped names.
    """
    value, master = weight.value, weight.master
    if master is not None and not _is_master_of(value, master):
        raise ValueError(
            f"from_paddle: weights[{weight.key!r}] is not its master weight in saved, even "
            "allowing for rounding. They must come from the same step."
        )
    orders = [
        axes
        for axes in itertools.permutations(range(value.ndim))
        if value.transpose(axes).shape == param.shape
    ]
    if not orders:
        raise ValueError(
            f"from_paddle: the parameter {name!r} has the shape {param.shape}, but "
            f"weights[{weight.key!r}] has {value.shape}"
        )
    for axes, array in itertools.product(orders, [value] if master is None else [value, master]):
        if jnp.array_equal(param, _placed(array.transpose(axes), param), equal_nan=True):
            return PaddleWeight(weight, axes)
    raise ValueError(
        f"from_paddle: the parameter {name!r} does not hold weights[{weight.key!r}], in any order "
        "of its axes. Check its key, and change its values only after resuming."
    )


def _is_master_of(value: np.ndarray, master: np.ndarray) -> bool:
    return value.shape == master.shape and np.allclose(
        value.astype(master.dtype), master, _RELATIVE, _ABSOLUTE, equal_nan=True
    )


def _placed(array: np.ndarray, like: jax.Array) -> jax.Array:
    """A copy in the dtype of ``like``, and on its devices."""
    return jax.device_put(array.astype(like.dtype), like.sharding if like.committed else None)
