"""A whole training step for Flax NNX, and its gradient functions with sparse gradients for tables.

Use them with a `jaxops.optim` optimizer, which ``nnx.Optimizer`` takes. A step of your own must
donate the model and the optimizer. Flax is imported at first use.
"""

import functools
import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax

from jaxops._jax.pytrees import PyTree
from jaxops.autodiff.traced import Sparsity
from jaxops.training.shared import check_loss

if TYPE_CHECKING:
    from jaxops.training.nnx_transform import ArgNums

__all__ = ["catch_up", "grad", "grow", "make_step", "reset_rows", "value_and_grad"]

_Function: TypeAlias = Callable[..., PyTree]


def _require_nnx() -> None:
    """NNX uses JAX's internals, so a new JAX can break its import until Flax follows."""
    try:
        flax = importlib.import_module("flax")
    except ModuleNotFoundError as error:
        raise ImportError("jaxops.nnx needs Flax: pip install flax") from error
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"jaxops.nnx needs flax.nnx, which Flax {flax.__version__} cannot import on JAX "
            f"{jax.__version__}: {error}. Flax 0.12.12's NNX works on JAX 0.12.1, not on 0.12.2. "
            'Upgrade Flax, or pip install "flax==0.12.12" "jax==0.12.1".'
        ) from error


def make_step(loss_fn: _Function, *, has_aux: bool = False, sparse: Sparsity = "auto") -> _Function:
    """`jaxops.make_step` for a model and its ``nnx.Optimizer``, which it changes in place.

    If the optimizer has ``catch_up=True``, the rows that the loss reads are caught up first. What
    the loss changes, such as batch statistics and random streams, is kept, also in NNX objects
    that come with the batch. A table may have several names.

    Args:
        loss_fn: A function of the model, and then of the batch. It is differentiated in the
            variables that the optimizer's ``wrt`` chooses.
        has_aux: Whether ``loss_fn`` returns ``(loss, aux)``.
        sparse: As for `grad`.

    Returns:
        ``step(model, optimizer, *batch)``, which returns what ``loss_fn`` returned. It donates the
        arrays of both objects, so a copy that is to outlive a step needs arrays of its own. An
        optimizer that takes extra arguments gets the loss as ``value``.

    Raises:
        TypeError: If ``loss_fn`` is not callable. From the step, if ``optimizer`` is not an
            ``nnx.Optimizer``, and as for `grad`.
        ValueError: From the step, as for `jaxops.make_step`.

    Example:
        >>> from flax import nnx
        >>> model = nnx.Embed(3, 1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, jaxops.optim.sgd(0.5), wrt=nnx.Param)
        >>> step = jaxops.nnx.make_step(lambda model, ids: model(ids).sum())
        >>> print(step(model, optimizer, jnp.array([2, 2])), model.embedding[:, 0])
        2.0 [1. 1. 0.]
    """
    _require_nnx()
    from jaxops.training import nnx_step

    check_loss("nnx.make_step", loss_fn)
    return nnx_step.make_step(loss_fn, has_aux, sparse)


def catch_up(model: PyTree, optimizer: PyTree, rows: PyTree = None) -> None:
    """`jaxops.optim.catch_up`, in place. Call it before evaluating or exporting.

    Args:
        model: The model. Its arrays are donated, as by a step.
        optimizer: Its ``nnx.Optimizer``. Likewise.
        rows: An ``nnx.State`` like ``nnx.state(model, optimizer.wrt)``, of integer arrays. None,
            or a variable that is left out, means every row.

    Raises:
        TypeError: If ``optimizer`` is not an ``nnx.Optimizer``, and as for `jaxops.optim.catch_up`.
        ValueError: As for `jaxops.optim.catch_up`.

    Example:
        >>> from flax import nnx
        >>> model = nnx.Embed(2, 1, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        >>> opt = jaxops.optim.sgd(1.0, momentum=0.5, catch_up=True)
        >>> optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)
        >>> step = jaxops.nnx.make_step(lambda model, ids: -model(ids).sum())
        >>> for row in (0, 1, 1):
        ...     loss = step(model, optimizer, jnp.array([row]))
        >>> jaxops.nnx.catch_up(model, optimizer)
        >>> print(model.embedding[:, 0].round(2))
        [1.75 2.5 ]
    """
    _require_nnx()
    from jaxops.training import nnx_step

    nnx_step.catch_up(model, optimizer, rows)


def reset_rows(model: PyTree, optimizer: PyTree, new: PyTree) -> None:
    """`jaxops.optim.reset_rows`, in place and at the cost of those rows.

    Args:
        model: The model. Its arrays are donated, as by a step.
        optimizer: Its ``nnx.Optimizer``. Likewise.
        new: Nested dictionaries that lead to the `Claims` or a `SelectedRows` for each variable to
            change.

    Raises:
        TypeError: If ``optimizer`` is not an ``nnx.Optimizer``, and as for `optim.reset_rows`.
        ValueError: As for `optim.reset_rows`.

    Example:
        >>> from flax import nnx
        >>> model = nnx.Embed(2, 1, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, jaxops.optim.adam(0.1), wrt=nnx.Param)
        >>> new = {"embedding": jaxops.SelectedRows([1], 2, [[5.0]])}
        >>> jaxops.nnx.reset_rows(model, optimizer, new)
        >>> print(model.embedding[:, 0])
        [0. 5.]
    """
    _require_nnx()
    from jaxops.training import nnx_step

    nnx_step.reset_rows(model, optimizer, new)


def grow(model: PyTree, optimizer: PyTree, new_rows: PyTree) -> None:
    """`jaxops.optim.grow`, in place. An ``nnx.Embed`` also gets its new ``num_embeddings``.

    Args:
        model: The model.
        optimizer: Its ``nnx.Optimizer``.
        new_rows: Nested dictionaries that lead to the rows to append to each variable.

    Raises:
        TypeError: If ``optimizer`` is not an ``nnx.Optimizer``.
        ValueError: As for `optim.grow`.

    Example:
        >>> from flax import nnx
        >>> model = nnx.Embed(2, 1, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, jaxops.optim.adam(0.1), wrt=nnx.Param)
        >>> jaxops.nnx.grow(model, optimizer, {"embedding": jnp.ones((1, 1))})
        >>> print(model.embedding[:, 0])
        [0. 0. 1.]
    """
    _require_nnx()
    from jaxops.training import nnx_step

    nnx_step.grow(model, optimizer, new_rows)


def grad(
    f: _Function | None = None,
    *,
    argnums: "ArgNums" = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Hashable] = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
    sparse: Sparsity = "auto",
) -> _Function:
    """``flax.nnx.grad``, but a table that is only looked up gets a `SelectedRows`.

    What ``f`` changes in the NNX objects among its arguments, such as batch statistics and random
    streams, is changed in the caller's. As in `jaxops.grad`, ``f`` is traced, so Python cannot
    branch on the values of its arrays.

    Args:
        f: A function that returns a scalar, or a scalar and auxiliary data. Without it, the result
            is a decorator.
        argnums: The position of the argument whose ``nnx.Param`` variables to differentiate in, an
            ``nnx.DiffState`` that chooses other variables, or a sequence of those.
        has_aux: Whether ``f`` returns auxiliary data, which is then returned after the gradient.
        holomorphic: As for `jaxops.grad`.
        allow_int: As for `jaxops.grad`.
        reduce_axes: Must be empty, as in Flax.
        graph: As in Flax, whose setting is the default. If false, every variable is
            differentiated, and an object's gradient is an object of its type.
        graph_updates: Likewise.
        sparse: ``"auto"``, ``True``, ``False`` or a prefix of the ``nnx.State`` that holds them, as
            for `jaxops.grad`. Or a callable filter, such as ``nnx.PathContains("embedding")``,
            which means ``True`` for the variables that it matches and ``"auto"`` for the others.

    Returns:
        A function with the arguments of ``f``. It returns the gradient, which has an ``nnx.State``
        for each NNX object, or ``(gradient, aux)``.

    Raises:
        TypeError: As for `jaxops.grad`, and for hijax variables.
        ValueError: As for `jaxops.grad`, and where Flax refuses the same arguments.

    Example:
        >>> from flax import nnx
        >>> model = nnx.Embed(9, 2, rngs=nnx.Rngs(0))
        >>> grads = jaxops.nnx.grad(lambda model, ids: model(ids).sum())(model, jnp.array([7, 3]))
        >>> grads["embedding"].get_value()
        SelectedRows(rows=[3, 7], height=9, value=float32[2, 2])
    """
    transform = value_and_grad(
        argnums=argnums,
        has_aux=has_aux,
        holomorphic=holomorphic,
        allow_int=allow_int,
        reduce_axes=reduce_axes,
        graph=graph,
        graph_updates=graph_updates,
        sparse=sparse,
    )

    def decorate(f: _Function) -> _Function:
        both = transform(f)

        @functools.wraps(f, updated=())
        def gradient(*args: PyTree, **kwargs: PyTree) -> PyTree:
            value, grads = both(*args, **kwargs)
            return (grads, value[1]) if has_aux else grads

        return gradient

    return decorate if f is None else decorate(f)


def value_and_grad(
    f: _Function | None = None,
    *,
    argnums: "ArgNums" = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Hashable] = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
    sparse: Sparsity = "auto",
) -> _Function:
    """`grad`, returning the value of ``f`` first, as ``flax.nnx.value_and_grad`` does.

    Args:
        f: As for `grad`.
        argnums: As for `grad`.
        has_aux: As for `grad`.
        holomorphic: As for `grad`.
        allow_int: As for `grad`.
        reduce_axes: As for `grad`.
        graph: As for `grad`.
        graph_updates: As for `grad`.
        sparse: As for `grad`.

    Returns:
        A function with the arguments of ``f``. It returns ``(loss, gradient)``, or with
        ``has_aux``, ``((loss, aux), gradient)``.

    Raises:
        TypeError: As for `grad`.
        ValueError: As for `grad`.

    Example:
        >>> from flax import nnx
        >>> model = nnx.Embed(3, 1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, jaxops.optim.sgd(0.5), wrt=nnx.Param)
        >>> loss, grads = jaxops.nnx.value_and_grad(lambda m: m(jnp.array([1])).sum())(model)
        >>> _ = optimizer.update(model, grads)
        >>> loss, model.embedding[:, 0]
        (Array(1., dtype=float32), Array([1. , 0.5, 1. ], dtype=float32))
    """
    _require_nnx()
    from flax import nnx

    from jaxops.training.nnx_transform import differentiate

    if graph is None:
        graph = nnx.set_graph_mode.current_value()
    if graph_updates is None:
        graph_updates = nnx.set_graph_updates.current_value()

    def decorate(f: _Function) -> _Function:
        if not callable(f):
            raise TypeError(f"grad: f must be callable, got {type(f).__name__}")
        # Flax refuses what it would not take, such as a bound method, whose object it cannot see.
        nnx.value_and_grad(
            f, argnums=argnums, reduce_axes=reduce_axes, graph=graph, graph_updates=graph_updates
        )

        @functools.wraps(f, updated=())
        def both(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
            return differentiate(
                f,
                args,
                kwargs,
                argnums=argnums,
                has_aux=has_aux,
                sparse=sparse,
                gives_states=bool(graph and graph_updates),
                holomorphic=holomorphic,
                allow_int=allow_int,
            )

        return both

    return decorate if f is None else decorate(f)
