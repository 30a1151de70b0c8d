"""Letting an unchanged model look rows up in tables that an explicit mesh splits."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.sharding import auto_axes

from jaxops._frontend.frameworks import nnx_of
from jaxops._jax import sharding
from jaxops._jax.pytrees import PyTree, TreeDef
from jaxops.lookups import driver, rewrite

Arguments = ParamSpec("Arguments")
Model = TypeVar("Model")
Result = TypeVar("Result")


def sharded_lookups(
    fun: Callable[Concatenate[Model, Arguments], Result],
) -> Callable[Concatenate[Model, Arguments], Result]:
    """``fun``, in which ``table[ids]`` and the layers of any framework can read a sharded table.

    On an explicit mesh, JAX's own lookups need an ``out_sharding``, which an existing model does
    not give. So ``fun`` runs as on an automatic mesh, but its lookups become `embedding`, and each
    id goes to the device that owns its row. Wrap the loss to train, and the call to evaluate.

    Args:
        fun: A function that ``jax.jit`` could trace. Its first argument holds the tables: a tree of
            parameters, a ``TrainState``, or an Equinox or NNX model. The others are the batch.
            It must take every array that is on the mesh as an argument, and name no mesh axis.

    Returns:
        A function with the arguments and the results of ``fun``. A result whose first axis is as
        long as that of a split array of the batch is split like it. Any other is on every device.

    Raises:
        TypeError: If ``fun`` is not callable.
        ValueError: From the returned function, if ``fun`` closes over an array on the mesh.

    Example:
        >>> look_up = jax.jit(jaxops.sharded_lookups(lambda table, ids: table[ids]))
        >>> with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))):
        ...     table, ids = jax.device_put((jnp.arange(8.0), jnp.array([7, 1])), jax.P("x"))
        ...     print(look_up(table, ids))
        [7. 1.]
    """
    if not callable(fun):
        raise TypeError(f"sharded_lookups: fun must be callable, got {type(fun).__name__}")

    @functools.wraps(fun, updated=())
    def wrapped(model: Model, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        def call(model: PyTree, batch: PyTree) -> PyTree:
            return fun(model, *batch[0], **batch[1])

        if (nnx := nnx_of(model)) is None:
            return _with_automatic_axes(call, model, (args, kwargs))
        graph, params, others = nnx.split(model, nnx.Param, ...)

        def pure(state: PyTree, batch: PyTree) -> PyTree:
            copy = nnx.merge(graph, *state, copy=True)
            return call(copy, batch), nnx.state(copy, nnx.Not(nnx.Param))

        result, changed = _with_automatic_axes(pure, (params, others), (args, kwargs))
        nnx.update(model, changed)
        return result

    return wrapped


def _with_automatic_axes(fun: Callable[..., PyTree], model: PyTree, batch: PyTree) -> PyTree:
    """``fun(model, batch)``, with XLA placing all but the lookups in tables of split rows."""
    tree: TreeDef
    leaves, tree = jax.tree.flatten((model, batch))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
    mesh, model_size = sharding.mesh_of(list(arrays.values())), len(jax.tree.leaves(model))
    if not mesh.explicit_axes:
        return fun(model, batch)
    tables, batch_axes = {}, {}
    for number, (i, x) in enumerate(arrays.items()):
        if any(axes := sharding.spec(x)[:1]):
            if i >= model_size:
                batch_axes[x.shape[:1]] = P(*axes)
            elif jnp.issubdtype(x.dtype, jnp.inexact):
                tables[number] = jax.typeof(x).sharding

    def flat(*given: jax.Array) -> PyTree:
        by_leaf = dict(zip(arrays, given))
        return fun(*tree.unflatten(by_leaf.get(i, x) for i, x in enumerate(leaves)))

    def automatic(fun: Callable[..., PyTree], out_sharding: PyTree) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh):
            return auto_axes(fun, axes=mesh.explicit_axes, out_sharding=out_sharding)(
                *arrays.values()
            )

    try:
        results = jax.eval_shape(lambda: automatic(flat, P()))
    except ValueError as error:
        if "mesh" in str(error) or "PartitionSpec" in str(error):
            error.add_note(
                "sharded_lookups runs its function as on an automatic mesh. Pass it every array "
                "that is on the mesh, such as the ids, as an argument, and give no out_sharding."
            )
        raise
    placements = jax.tree.map(lambda x: batch_axes.get(x.shape[:1], P()), results)
    return automatic(functools.partial(_reading_from_owners, flat, tables), placements)


def _reading_from_owners(
    fun: Callable[..., PyTree], tables: dict[int, jax.NamedSharding], *arrays: jax.Array
) -> PyTree:
    """``fun(*arrays)``, given how the tables among those were split, by their positions."""
    call = driver.trace(lambda arrays: fun(*arrays), arrays, dict(enumerate(arrays)))
    inputs = [
        rewrite.DeferredTable(x, split=tables[i]) if i in tables else x
        for i, x in enumerate(arrays)
    ]
    outputs = driver.run_on_stored_tables(call.jaxpr, inputs)
    return call.result_from(list(map(rewrite.materialize, outputs)))
