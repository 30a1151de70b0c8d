"""Equinox's gradient functions, with sparse gradients for embedding tables.

Use them with a `jaxops.optim` optimizer and `jaxops.apply_updates`, in a step that donates the
model and the optimizer's state. Equinox is imported at first use.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax

from jaxops._jax.pytrees import PyTree
from jaxops.autodiff.grad import value_and_grad
from jaxops.autodiff.traced import Sparsity

__all__ = ["filter_grad", "filter_value_and_grad"]

_Function: TypeAlias = Callable[..., PyTree]


def filter_grad(
    fun: _Function | None = None,
    *,
    has_aux: bool = False,
    sparse: Sparsity = "auto",
    **gradkwargs: bool,
) -> _Function:
    """``equinox.filter_grad``, but a table that is only looked up gets a `SelectedRows`.

    It differentiates in the floating arrays of the first argument, and gives ``None`` for its
    other leaves. As in `jaxops.grad`, ``fun`` is traced, so Python cannot branch on the values of
    its arrays.

    Args:
        fun: A function that returns a scalar, or a scalar and auxiliary data. Without it, the
            result is a decorator.
        has_aux: Whether ``fun`` returns auxiliary data, such as an ``equinox.nn.State``.
        sparse: As for `jaxops.grad`. A tree of choices has the structure of the model; make one
            with ``jax.tree.map`` and ``equinox.tree_at``.
        **gradkwargs: ``holomorphic`` and ``allow_int``, as for `jaxops.grad`.

    Returns:
        A function with the arguments of ``fun``. It returns the gradient, which has the structure
        of the first argument, or ``(gradient, aux)``.

    Raises:
        TypeError: As for `jaxops.grad`.
        ValueError: If ``argnums`` is given, and as for `jaxops.grad`.

    Example:
        >>> import equinox as eqx
        >>> model = [eqx.nn.Embedding(9, 2, key=jax.random.key(0)), jax.nn.relu]
        >>> grads = jaxops.eqx.filter_grad(lambda m, i: m[1](m[0](i)).sum())(model, jnp.array(7))
        >>> grads[0].weight, grads[1]
        (SelectedRows(rows=[7], height=9, value=float32[1, 2]), None)
    """
    return _transform(fun, has_aux, sparse, gradkwargs, returns_value=False)


def filter_value_and_grad(
    fun: _Function | None = None,
    *,
    has_aux: bool = False,
    sparse: Sparsity = "auto",
    **gradkwargs: bool,
) -> _Function:
    """`filter_grad`, returning the value of ``fun`` first, as Equinox's function does.

    Args:
        fun: As for `filter_grad`.
        has_aux: As for `filter_grad`.
        sparse: As for `filter_grad`.
        **gradkwargs: As for `filter_grad`.

    Returns:
        A function with the arguments of ``fun``. It returns ``(loss, gradient)``, or with
        ``has_aux``, ``((loss, aux), gradient)``.

    Raises:
        TypeError: As for `filter_grad`.
        ValueError: As for `filter_grad`.

    Example:
        >>> import equinox as eqx
        >>> @jaxops.eqx.filter_value_and_grad
        ... def loss(model, ids):
        ...     return jax.vmap(model)(ids).sum()
        >>> value, grads = loss(eqx.nn.Embedding(weight=jnp.ones((9, 2))), jnp.array([7, 3]))
        >>> value, grads.weight
        (Array(4., dtype=float32), SelectedRows(rows=[3, 7], height=9, value=float32[2, 2]))
    """
    return _transform(fun, has_aux, sparse, gradkwargs, returns_value=True)


def _transform(
    fun: _Function | None,
    has_aux: bool,
    sparse: Sparsity,
    gradkwargs: dict[str, bool],
    *,
    returns_value: bool,
) -> _Function:
    if "argnums" in gradkwargs:
        raise ValueError(
            "filter_grad: argnums is not taken, since the first argument is the one that is "
            "differentiated. To differentiate in several objects, pass them there as a tuple."
        )

    def decorate(fun: _Function) -> _Function:
        if not callable(fun):
            raise TypeError(f"filter_grad: fun must be callable, got {type(fun).__name__}")
        return _FilteredGradient(fun, has_aux, sparse, gradkwargs, returns_value)

    return decorate if fun is None else decorate(fun)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class _FilteredGradient:
    """A pytree, like Equinox's, so that ``filter_jit`` traces a ``fun`` that holds arrays."""

    fun: _Function
    has_aux: bool = dataclasses.field(metadata={"static": True})
    sparse: Sparsity
    gradkwargs: dict[str, bool]
    returns_value: bool = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.fun, updated=())

    def __get__(self, instance: object, owner: type | None = None) -> _Function:
        import equinox

        return self if instance is None else equinox.Partial(self, instance)

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        import equinox

        if not args:
            raise TypeError("filter_grad: the argument to differentiate in must come by position")
        floats, others = equinox.partition(args[0], equinox.is_inexact_array)

        def loss(floats: PyTree) -> PyTree:
            return self.fun(equinox.combine(floats, others), *args[1:], **kwargs)

        both = value_and_grad(loss, 0, self.has_aux, sparse=self.sparse, **self.gradkwargs)
        value, grads = both(floats)
        if self.returns_value:
            return value, grads
        return (grads, value[1]) if self.has_aux else grads
