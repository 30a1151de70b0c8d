"""Arrays of a PRNG key dtype, which JAX can move, select and store, but cannot compute on."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeGuard

import jax
import jax.extend.random
import jax.numpy as jnp


def is_key_array(x: object) -> TypeGuard[jax.Array]:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def opaque_key_impl(description: str) -> Any:
    """A key implementation of four words that draws no numbers. Errors print ``description``."""
    return jax.extend.random.define_prng_impl(
        key_shape=(4,),
        seed=_refuse_to_draw,
        split=_refuse_to_draw,
        random_bits=_refuse_to_draw,
        fold_in=_refuse_to_draw,
        # Orbax stores this name, and can restore only a name that JAX knows.
        name="rbg",
        tag=description,
    )


def _refuse_to_draw(*_: object) -> NoReturn:
    raise TypeError("The row numbers of a jaxops.SelectedRows are not a random key")


def name_the_dtype_in_errors(x: object) -> None:
    """Add the dtype to the errors of the methods that JAX's class of concrete keys leaves out.

    Outside ``jit``, ``optax.clip_by_global_norm`` reads ``leaf.real``, for which JAX says only
    "Cannot call abstract method real". Every call that this changes raises either way.
    """
    if is_key_array(x) and not isinstance(x, jax.core.Tracer):
        _note_dtypes(type(x))  # type: ignore[arg-type]


@functools.cache
def _note_dtypes(key_class: type) -> None:
    for name in ("real", "imag"):
        setattr(key_class, name, property(_noting_dtype(getattr(key_class, name).fget)))
    for name in ("astype", "clip", "conj", "max", "mean", "min", "std", "sum", "var"):
        setattr(key_class, name, _noting_dtype(getattr(key_class, name)))


def _noting_dtype(method: Callable[..., object]) -> Callable[..., object]:
    def call(key: jax.Array, *args: object, **kwargs: object) -> object:
        try:
            return method(key, *args, **kwargs)
        except NotImplementedError as error:
            raise _NotForKeysError(f"{error} on an array of dtype {key.dtype}") from None

    return call


class _NotForKeysError(NotImplementedError, TypeError):
    """What JAX raises for a concrete key, and what it raises for a traced key."""
