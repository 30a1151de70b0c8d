"""Refusing the Flax NNX models that would train wrongly as plain pytrees."""

import functools
from collections.abc import Callable, Sequence

import jax

from jaxops._frontend.frameworks import instances, loaded_classes
from jaxops._jax.pytrees import PyTree

_USE_NNX = (
    "Use jaxops.nnx.make_step, jaxops.nnx.grad or jaxops.nnx.value_and_grad on the model. Or pass "
    "only the nnx.Param state from nnx.split, and return the rest as aux."
)


def refuse_changing_nnx_model(op: str, tree: PyTree) -> None:
    """Raise for a model with state, such as a norm's statistics, whose changes would be lost."""
    for model in instances(tree, loaded_classes("flax.nnx", "Module")):
        for variable in instances(model, loaded_classes("flax.nnx", "Variable")):
            if not isinstance(variable, loaded_classes("flax.nnx", "Param")):
                raise TypeError(
                    f"{op}: this Flax NNX model holds a {type(variable).__name__}, and what the "
                    f"loss did to it would be lost. {_USE_NNX}"
                )
    refuse_nnx_state(op, tree)


def refuse_nnx_state(op: str, trained: PyTree) -> None:
    """Raise for NNX variables that cannot be trained as the leaves of a pytree."""
    refuse_hijax_variables(op, trained)
    if statistics := instances(trained, loaded_classes("flax.nnx", "BatchStat")):
        raise TypeError(
            f"{op}: this Flax NNX model holds a {type(statistics[0]).__name__}. It would be taken "
            f"for a weight, and what the loss did to it would be lost. {_USE_NNX}"
        )
    refuse_shared_nnx_variables(op, trained)


def refuse_shared_nnx_variables(op: str, trained: PyTree) -> None:
    variables = _nnx_variables(trained)
    if len(set(map(id, variables))) < len(variables):
        raise TypeError(
            f"{op}: this Flax NNX model holds one variable under two names, which would be trained "
            f"as two. {_USE_NNX}"
        )


def refuse_hijax_variables(op: str, tree: PyTree) -> None:
    """Such a variable is one opaque value in a jaxpr, so no lookup in it can be followed."""
    if any(getattr(x, "hijax", False) for x in _nnx_variables(tree)):
        raise TypeError(
            f"{op}: Flax NNX's hijax variables are not supported. Make plain ones, or convert the "
            "model with nnx.with_vars(model, hijax=False)."
        )


def refusing_lost_changes(
    op: str, fun: Callable[..., PyTree], positions: Sequence[int]
) -> Callable[..., PyTree]:
    """``fun``, which must return what it writes to the NNX variables of some of its arguments."""

    @functools.wraps(fun, updated=())
    def watched(*args: PyTree, **kwargs: PyTree) -> PyTree:
        variables = _nnx_variables([args[n] for n in positions])
        before = jax.tree.leaves(variables)
        out = fun(*args, **kwargs)
        kept = set(map(id, jax.tree.leaves((before, out)))) if variables else set()
        for variable in variables:
            if not kept.issuperset(map(id, jax.tree.leaves(variable))):
                raise TypeError(
                    f"{op}: the loss changes a {type(variable).__name__} of this Flax NNX model, "
                    f"and the change would be lost. {_USE_NNX}"
                )
        return out

    return watched


def _nnx_variables(tree: PyTree) -> list[PyTree]:
    return instances(tree, loaded_classes("flax.nnx", "Variable"))
