"""Choosing the weights of a Keras model that may be sparse, and warning of those that are not."""

import warnings
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax

from jaxops._jax.pytrees import PyTree
from jaxops.autodiff.traced import advised_reports, trace_loss
from jaxops.lookups.survey import survey

Wish: TypeAlias = bool | str


def wishes_for(model: PyTree, sparse: Wish | Mapping[str, Wish]) -> list[Wish]:
    """What the user's ``sparse`` says of each trainable weight."""
    paths = [v.path for v in model.trainable_variables]
    by_path = sparse if isinstance(sparse, Mapping) else dict.fromkeys(paths, sparse)
    if unknown := by_path.keys() - {v.path for v in model.variables}:
        raise ValueError(f"keras.compile: sparse names {sorted(unknown)}, not among {paths}")
    wishes = []
    for variable in model.trainable_variables:
        wish = by_path.get(variable.path, "auto")
        if variable.constraint is not None and wish is True:
            raise ValueError(
                f"keras.compile: sparse is True for {variable.path}, but its constraint is applied "
                "to every row after every step"
            )
        if variable.overwrite_with_gradient:
            raise ValueError(
                f"keras.compile cannot train {variable.path}, which has overwrite_with_gradient, "
                "as float8 layers do. Use model.compile."
            )
        wishes.append(wish)
    return wishes


def without_constrained(model: PyTree, wishes: list[Wish]) -> list[Wish]:
    """A constraint changes every row after every step, so no row of its weight may lag."""
    return [v.constraint is None and x for v, x in zip(model.trainable_variables, wishes)]


def warn_of_dense_tables(
    model: PyTree, loss: Callable[[PyTree], PyTree], params: list[jax.Array], wishes: list[Wish]
) -> None:
    """Warn of each table that gets a dense gradient, unless ``sparse`` is False for it."""
    traced = trace_loss(loss, 0, True, wishes, [params], {})
    variables, reports = model.trainable_variables, advised_reports(traced)
    _, uses = survey(traced.jaxpr, [i for i, v in enumerate(variables) if v.ndim])
    for i, (variable, report) in enumerate(zip(variables, reports)):
        could_be_sparse = report != traced.reports[i]
        if wishes[i] != "auto" or not (i in uses.looked_up or could_be_sparse):
            continue
        if variable.constraint is not None:
            remedy = "It has a constraint. Normalize the layer's output in place of that"
        elif report.sparse:
            continue
        elif variable.regularizer is not None:
            remedy = (
                "Its regularizer reads every row. Use the optimizer's weight_decay, or an "
                "activity_regularizer, in place of that"
            )
        elif could_be_sparse:
            remedy = f"Pass sparse={{{variable.path!r}: True}}, which can make it sparse"
        else:
            remedy = f"The operation {report.operation} reads every row. Only look rows up"
        layer, name = [model.name, *variable.path.split("/")][-2:]
        warnings.warn(
            f"The weight {name!r} of the layer {layer!r} gets a dense gradient, so each step costs "
            f"the whole table. {remedy}. To keep the gradient dense with no warning, pass "
            f"sparse={{{variable.path!r}: False}} to jaxops.keras.compile.",
            stacklevel=2,
        )
