"""An optimizer state that records which id each row of a table was trained for."""

import contextvars
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, SupportsIndex, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.tree_util import keystr
from jax.typing import ArrayLike

from jaxops._base.rows import scatter_set
from jaxops._frontend.arguments import as_int
from jaxops._jax import sharding
from jaxops._jax.pytrees import KeyPath, PyTree, SameTree
from jaxops.optim._initial_rows import draw_rows
from jaxops.optim._trees import entries_by_path, filled_like_rows, is_placeholder, states_within
from jaxops.tables.ids.vocabulary import Vocabulary, with_trained_ids

# `(tags, table) -> rows`: draws the initial vector of each tag's id.
Draw = Callable[[jax.Array, jax.Array], jax.Array]
Given = TypeVar("Given")

# `reset_rows` needs the initializers, but optax's wrappers hide the optimizer that they wrap, and a
# state cannot hold functions, because it is checkpointed. So `draws_of` traces `init`, and each
# `with_owners` records its initializers in this variable.
_REPORTED: contextvars.ContextVar[dict[str, Draw]] = contextvars.ContextVar("initializers")


class OwnersState(NamedTuple):
    """The state of `with_owners`.

    Attributes:
        inner_state: The state of the optimizer that it wraps.
        tags: For each table, by name, the tag (a 64-bit hash) of the id that owns each row. A row
            without an owner has zeros.
    """

    inner_state: PyTree
    tags: dict[str, jax.Array]


def with_owners(
    opt: optax.GradientTransformation, initializers: PyTree, *, seed: SupportsIndex = 0
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that its state records which id each row of some tables belongs to.

    The id that a row was trained for is the row's *owner*. Given the claims of a batch from
    `Vocabulary.claim`, `reset_rows` reinitializes every row whose owner is not the id that claims
    it. So no id trains on another id's vector, even if the data loader prefetches, batches are
    dropped, or the vocabulary was saved at another step than the table.

    A new state knows no owners, so each id that got its row from `Vocabulary.claim` is
    reinitialized in its first batch. Ids from `Vocabulary.from_ids`, `trained_vocabularies` and
    `Vocabulary.assign` instead keep the vectors that their rows already have. Use one of these
    three to continue training an existing table.

    Args:
        opt: Any optimizer. Its updates are passed on as they are.
        initializers: A tree like the parameters, with an initializer, such as one from
            ``jax.nn.initializers``, for each table that has a `Vocabulary`. Other leaves are None
            or left out. An initializer is called with the shape of one row, ``(1, width)``, so
            choose one whose scale does not depend on the number of rows.
        seed: The random seed. An id's initial vector depends only on the id, the table's path and
            this seed.

    Returns:
        An optimizer. Its state holds the state of ``opt`` as ``inner_state``, and 8 bytes for each
        row of each table that has an initializer.

    Raises:
        TypeError: If ``opt`` is not an optax transformation, or an initializer is not callable.
        ValueError: If ``initializers`` is empty. From ``init``, if the path of an initializer is
            not that of a table in the parameters.

    Example:
        >>> vocabulary = jaxops.Vocabulary(2)
        >>> initializers = {"table": jax.nn.initializers.ones}
        >>> opt = jaxops.optim.with_owners(jaxops.optim.sgd(0.1), initializers)
        >>> params = {"table": jnp.zeros(vocabulary.height)}
        >>> state = opt.init(params)
        >>> rows, claims = vocabulary.claim(["ant"])
        >>> params, state = jaxops.optim.reset_rows(opt, params, state, {"table": claims})
        >>> print(params["table"])
        [1. 0. 0.]
    """
    op, seed = "with_owners", as_int("with_owners", "seed", seed)
    if not isinstance(opt, optax.GradientTransformation):
        raise TypeError(f"{op}: opt must be an optax transformation, got {type(opt).__name__}")
    if not jax.tree.leaves(initializers):
        raise ValueError(f"{op}: initializers must name a table, got {initializers!r}")
    for path, x in jax.tree.leaves_with_path(initializers):
        if not callable(x):
            raise TypeError(
                f"{op}: initializers{keystr(path)} must be a function of a key, a shape and a "
                f"dtype, such as jax.nn.initializers.normal(0.1), got {type(x).__name__}"
            )
    inner = optax.with_extra_args_support(opt)

    def init(params: PyTree) -> OwnersState:
        if is_placeholder(params):
            return OwnersState(inner.init(params), 0)  # type: ignore[arg-type]
        tables, tags = dict(jax.tree.leaves_with_path(params)), {}
        for path, initializer in entries_by_path(op, "initializers", initializers, params).items():
            name, shown = name_of(path), f"params{keystr(path)}"
            if not np.ndim(tables[path]):
                raise ValueError(f"{op}: {shown} must be a table, got a scalar")
            tags[name] = _no_tags(tables[path])
            own_seed = zlib.crc32(f"{seed} {name}".encode())
            _REPORTED.get({})[name] = partial(draw_rows, shown, initializer, own_seed)
        return OwnersState(inner.init(params), tags)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, OwnersState]:
        if not isinstance(state, OwnersState):
            raise TypeError(f"{op}: the state must come from this optimizer's init. {TO_UPGRADE}")
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra)
        return updates, state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


TO_UPGRADE = (
    "To resume a run that did not use with_owners, call jaxops.optim.upgrade_state(params, state, "
    "opt). Restore a checkpoint with opt.init(params) as the target."
)


def trained_vocabularies(state: PyTree, vocabularies: SameTree) -> SameTree:
    """Copy vocabularies for serving, with only the ids whose rows hold their own vectors.

    A data loader that prefetches has already given rows to ids that no training step has seen.
    Those rows still hold the vectors of the evicted ids, so a server must not look the new ids up.

    Args:
        state: The state of a `with_owners` optimizer, from the same step as the tables that will be
            served. For an ``nnx.Optimizer``, pass its ``opt_state``. With several hosts, every host
            must make the call.
        vocabularies: Nested dictionaries with the `Vocabulary` of each table, in the same structure
            as the initializers of `with_owners`.

    Returns:
        A tree of new vocabularies, with the same structure. If you continue to train the tables
        with a new optimizer state, the ids of these vocabularies keep their vectors.

    Raises:
        TypeError: If a leaf is not a `Vocabulary`.
        ValueError: If ``state`` has no owners for a table, or the table has fewer rows than its
            vocabulary's ``height``.

    Example:
        >>> vocabulary = jaxops.Vocabulary(8)
        >>> opt = jaxops.optim.with_owners(jaxops.optim.sgd(0.1), jax.nn.initializers.ones)
        >>> table = jnp.zeros(vocabulary.height)
        >>> (_, trained), (_, prefetched) = vocabulary.claim(["ant"]), vocabulary.claim(["bee"])
        >>> table, state = jaxops.optim.reset_rows(opt, table, opt.init(table), trained)
        >>> jaxops.optim.trained_vocabularies(state, vocabulary).lookup(["ant", "bee"])
        array([ 0, -1], dtype=int32)
    """
    op = "trained_vocabularies"

    def copy(path: KeyPath, vocabulary: object) -> Vocabulary:
        if not isinstance(vocabulary, Vocabulary):
            raise TypeError(
                f"{op}: vocabularies{keystr(path)} must be a Vocabulary, got "
                f"{type(vocabulary).__name__}"
            )
        tags = tags_of(op, state, path)
        if isinstance(tags, jax.Array) and not tags.is_fully_addressable:
            tags = multihost_utils.process_allgather(tags, tiled=True)
        return with_trained_ids(op, f"params{keystr(path)}", vocabulary, np.asarray(tags))

    return jax.tree.map_with_path(copy, vocabularies)


def name_of(path: KeyPath) -> str:
    """The key of a table in `OwnersState.tags`, such as ``params.embed.table``.

    It is the same for attributes and for dictionary keys, and ignores the ``value`` key of a
    wrapper around the array.
    """
    names = [keystr((key,), simple=True) for key in path]
    return ".".join(["params", *(names[:-1] if names[-1:] == ["value"] else names)])


def tags_of(op: str, state: PyTree, path: KeyPath) -> PyTree:
    """The leaf of ``state`` that has the tags of the table at ``path``."""
    name, known = name_of(path), [x for own in owners_within(state) for x in own.tags.items()]
    found = jax.tree.leaves([tags for table, tags in known if table == name])
    if len(found) > 1:
        raise ValueError(f"{op}: with_owners must name {name} once, got {len(found)} wrappers")
    if not found:
        others = f"only {', '.join(dict(known))}." if known else f"no table. {TO_UPGRADE}"
        raise ValueError(
            f"{op}: the optimizer must be wrapped in jaxops.optim.with_owners, with an initializer "
            f"for {name}. The state has owners for {others}"
        )
    return found[0]


def map_tags(
    state: PyTree, given: Mapping[KeyPath, Given], fun: Callable[[jax.Array, Given], jax.Array]
) -> PyTree:
    """``state``, with ``fun(tags, given[path])`` for the tags of each table that has an entry."""
    by_name = {name_of(path): x for path, x in given.items()}

    def visit(node: PyTree) -> PyTree:
        if not _has_owners(node):
            return node
        tags = {
            name: fun(x, by_name[name]) if name in by_name else x for name, x in node.tags.items()
        }
        return OwnersState(map_tags(node.inner_state, given, fun), tags)

    return jax.tree.map(visit, state, is_leaf=_has_owners)


def set_tags(tags: jax.Array, rows: jax.Array, new: ArrayLike) -> jax.Array:
    return sharding.automatic(scatter_set, sharding.mesh_of(tags), tags)(
        tags, rows, jnp.asarray(new)
    )


def draws_of(init: Callable[[], PyTree]) -> dict[str, Draw]:
    """Trace ``init``, and return the `Draw` of each table that `with_owners` tracks, by name."""
    token = _REPORTED.set(reported := {})  # type: ignore[var-annotated]
    try:
        jax.eval_shape(lambda: init())
    finally:
        _REPORTED.reset(token)
    return reported


def with_owners_like(like: PyTree, state: PyTree, params: PyTree) -> PyTree:
    """Add an `OwnersState` with zero tags wherever ``like`` has one and ``state`` does not."""
    tables = {name_of(path): x for path, x in jax.tree.leaves_with_path(params)}

    def complete(expected: PyTree, node: PyTree) -> PyTree:
        if not _has_owners(expected):
            return node
        if not _has_owners(node):
            node = OwnersState(node, {name: _no_tags(tables[name]) for name in expected.tags})
        inner_state = with_owners_like(expected.inner_state, node.inner_state, params)
        return node._replace(inner_state=inner_state)

    if not owners_within(like):
        return state
    return jax.tree.map(complete, like, state, is_leaf=_has_owners)


def _no_tags(table: jax.Array) -> jax.Array:
    return filled_like_rows(table, 1, (2,), 0, np.uint32)


def _has_owners(node: PyTree) -> bool:
    return isinstance(node, OwnersState)


def owners_within(state: PyTree) -> list[OwnersState]:
    outer = states_within(state, OwnersState)
    return outer + [x for own in outer for x in owners_within(own.inner_state)]
