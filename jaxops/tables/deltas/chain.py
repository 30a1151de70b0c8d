"""A chain of checkpoints: a base, and then only the rows that changed."""

import collections
from typing import Literal, overload

import jax
import numpy as np

from jaxops._jax.pytrees import PyTree, SameTree
from jaxops.tables.deltas import shards, stored
from jaxops.tables.deltas.leaves import (
    Contents,
    Leaf,
    as_weak_as,
    check_placeable,
    contents_of,
    rebuilt,
    sealed_like,
    with_int_rows,
)
from jaxops.tables.deltas.stored import Change, Loaded, Stored, Summary, Unpacked


def fingerprint(tree: PyTree) -> Stored:
    """Hash each row of each array in a tree, so that `changed_rows` can tell later what changed.

    The result depends only on the names, shapes, dtypes and bits of the leaves. It is the same for
    any sharding, for NumPy and JAX arrays, with x64 on or off, and in every release.

    This reads the tree once, using a few megabytes of working memory. It keeps no reference to the
    tree, so the tree can still be donated afterwards. A large array is copied only if it has been
    offloaded to host memory, or has a dtype narrower than a byte, such as int4.

    A row is an entry of an array's first axis, so in a stack of tables it is a whole table. A
    scalar is one row. A row's hash has 64 bits. Changing one element of up to 32 bits always
    changes the hash, and any other change is almost certain to. The hash is not cryptographic, so a
    collision can be forged.

    Args:
        tree: Parameters, optimizer state, or any pytree of JAX arrays, NumPy arrays, PRNG keys and
            Python numbers. Leaves that are strings must not change later. Functions, and the static
            fields of other libraries' classes, are not compared. With several hosts, each host
            passes the shards that it holds, and keeps its own chain of deltas.

    Returns:
        A dict of NumPy arrays, with 8 bytes for each row. Store it with ``np.savez`` or Orbax.

    Raises:
        TypeError: If a leaf is traced, is a masked array, or is an object of another kind.
        ValueError: If an array has been donated, or is spread over several hosts.

    Example:
        >>> since = jaxops.fingerprint({"table": jnp.zeros((1000, 64))})
        >>> since["data"].nbytes
        8000
    """
    contents = contents_of("fingerprint", tree)
    data, parts = stored.allocate(8 * leaf.type.height for leaf in contents.leaves.values())
    with shards.on_single_devices():
        summaries = {
            name: _scan(leaf, hashes=part.view(np.uint64))[0]
            for (name, leaf), part in zip(contents.leaves.items(), parts)
        }
    return stored.pack(stored.FINGERPRINT, Unpacked(summaries, contents.constants, data))


@overload
def changed_rows(
    tree: PyTree, since: Loaded, *, return_fingerprint: Literal[False] = False
) -> Stored: ...
@overload
def changed_rows(
    tree: PyTree, since: Loaded, *, return_fingerprint: Literal[True]
) -> tuple[Stored, Stored]: ...
def changed_rows(
    tree: PyTree, since: Loaded, *, return_fingerprint: bool = False
) -> Stored | tuple[Stored, Stored]:
    """Collect the rows of a tree whose bits have changed since a `fingerprint` was taken.

    The result is a *delta*. A full checkpoint followed by successive deltas is a *chain*, which
    `apply_delta` replays in order.

    This compares contents, so it does not matter what changed a row. It reads the tree once, each
    shard on its own device, and copies only the changed rows to the host.

    An array may have gained or lost rows, and its new rows count as changed. If its dtype or the
    shape of its rows has changed, the delta contains the whole array.

    Args:
        tree: A tree with the same leaves as the one that ``since`` was taken of.
        since: A fingerprint.
        return_fingerprint: Whether to also return ``fingerprint(tree)``, computed in the same pass.
            Use it as the ``since`` of the next delta.

    Returns:
        A delta for `apply_delta`, or ``(delta, fingerprint)``. A delta is a dict of four NumPy
        arrays, which ``np.savez(file, **delta)`` and Orbax store without loss, whatever the tree's
        dtypes. Its size is that of the changed rows, plus at most 4 bytes for the index of each.

    Raises:
        TypeError: If ``since`` is not a fingerprint, or as in `fingerprint`.
        ValueError: If ``since`` is damaged, a leaf has been added or removed, or what a delta
            cannot carry has changed: a string, the height of a `SelectedRows`, the layout of a
            `DenseTensor`, or the format of a `RowQuantized`. Also as in `fingerprint`.

    Example:
        >>> base = {"table": jnp.zeros((1000, 64)), "step": 0}
        >>> since = jaxops.fingerprint(base)
        >>> tree = {"table": base["table"].at[7].set(1.0), "step": 1}
        >>> delta, since = jaxops.changed_rows(tree, since, return_fingerprint=True)
        >>> delta["data"].nbytes
        288
    """
    op = "changed_rows"
    contents, old = contents_of(op, tree), stored.unpack(op, "since", stored.FINGERPRINT, since)
    _check_same_tree(op, "since", contents, old, " Start a new chain, with this tree as its base.")
    before = {name: Summary.from_json(record) for name, record in old.records.items()}
    old_parts = dict(zip(before, stored.parts_of(old.data, (x.nbytes for x in before.values()))))
    leaves = contents.leaves
    new_data, new_parts = stored.allocate(
        8 * leaf.type.height if return_fingerprint else 0 for leaf in leaves.values()
    )

    changes, rows = {}, {}
    with shards.on_single_devices():
        for (name, leaf), new_part in zip(leaves.items(), new_parts):
            known = old_parts[name].view(np.uint64)[: leaf.type.shared_rows(before[name].type)]
            hashes = new_part.view(np.uint64) if return_fingerprint else None
            after, rows[name] = _scan(leaf, known=known, hashes=hashes)
            changes[name] = Change(before[name], after, leaf.kind, len(rows[name]))
        data, parts = stored.allocate(change.nbytes for change in changes.values())
        for (name, change), part in zip(changes.items(), parts):
            change.write_index(part, rows[name])
            if change.rows:
                array = shards.as_rows(leaves[name].array)
                shards.read_rows(array, rows[name], change.values(part))

    delta = stored.pack(stored.DELTA, Unpacked(changes, contents.constants, data))
    if not return_fingerprint:
        return delta
    summaries = {name: change.after for name, change in changes.items()}
    return delta, stored.pack(stored.FINGERPRINT, Unpacked(summaries, contents.constants, new_data))


def apply_delta(tree: SameTree, delta: Loaded, *, donate: bool = False) -> SameTree:
    """Apply a delta to the previous tree, to rebuild the tree that it was made from, bit for bit.

    The delta and the whole of ``tree`` are checked before anything is written, so an error leaves
    ``tree`` unchanged, even with ``donate``.

    Args:
        tree: The previous tree, whose fingerprint was the ``since`` of the delta. Only its contents
            must match: it may be sharded differently, and may have NumPy arrays in place of JAX
            arrays, or the reverse.
        delta: The result of `changed_rows`, also after a round trip through ``np.savez`` or Orbax.
        donate: Whether to donate the JAX arrays in ``tree``, which must then not be used again.
            Large arrays that keep their shape are then written in place, unless XLA:CPU cannot do
            that for their dtype: float8, and bfloat16 before JAX 0.12. Without ``donate``, the
            result is a copy that shares no memory with ``tree``.

    Returns:
        A tree with the structure of ``tree``. Each leaf keeps its sharding, and stays a JAX array,
        a NumPy array or a Python number, unless its dtype or the shape of its rows changes.

    Raises:
        TypeError: If ``delta`` is not a delta, or as in `fingerprint`.
        ValueError: If the delta is damaged, is for another tree, has been applied already, or is
            not the next in the chain. If an array takes a shape that its sharding cannot split.
            Also as in `fingerprint`.

    Example:
        >>> base = jnp.zeros((3, 2))
        >>> delta = jaxops.changed_rows(base.at[1].set(5.0), jaxops.fingerprint(base))
        >>> tree = jaxops.apply_delta(base, delta)
        >>> tree
        Array([[0., 0.],
               [5., 5.],
               [0., 0.]], dtype=float32)
        >>> jaxops.apply_delta(tree, delta)
        Traceback (most recent call last):
        ValueError: apply_delta: the delta has been applied already: the tree is its result
    """
    op = "apply_delta"
    given, tree = tree, with_int_rows(tree)
    contents, new = contents_of(op, tree), stored.unpack(op, "delta", stored.DELTA, delta)
    _check_same_tree(op, "delta", contents, new)
    changes = {name: Change.from_json(record) for name, record in new.records.items()}
    parts = stored.parts_of(new.data, (change.nbytes for change in changes.values()))
    flat, structure = jax.tree.flatten(tree)
    uses = collections.Counter(map(id, flat))

    with shards.on_single_devices():
        _check_base({name: _scan(leaf)[0] for name, leaf in contents.leaves.items()}, changes)
        for name, change in changes.items():
            check_placeable(op, name, contents.leaves[name], change.after.type)
        for (name, change), part in zip(changes.items(), parts):
            leaf = contents.leaves[name]
            may_donate = donate and uses[id(flat[leaf.position])] == 1
            if not (may_donate and change.before == change.after and not change.rows):
                flat[leaf.position] = _changed(leaf, change, part, may_donate)
            flat[leaf.position] = as_weak_as(change.kind, flat[leaf.position])
    return sealed_like(given, jax.tree.unflatten(structure, flat))


def _scan(
    leaf: Leaf, *, known: np.ndarray | None = None, hashes: np.ndarray | None = None
) -> tuple[Summary, np.ndarray]:
    """Hash a leaf in one pass, and write the hash of each row into ``hashes`` if that is given.

    Returns:
        The leaf's summary, and the rows to put in a delta. ``known`` has the earlier hashes of the
        leaf's first rows. If it is None, no rows are returned.
    """
    digest, changed = np.zeros(2, np.uint32), {0: np.zeros(0, np.int32)}
    for first, pairs, term in shards.hash_rows(shards.as_rows(leaf.array)):
        digest += term
        found = pairs.view(np.uint64).ravel()
        if hashes is not None:
            hashes[first : first + len(found)] = found
        if known is not None:
            expected = known[first : first + len(found)]
            differs = found[: len(expected)] != expected
            changed[first] = np.flatnonzero(differs).astype(np.int32) + first
    summary = Summary(leaf.type, int(digest.view(np.uint64)[0]))
    if known is None:
        return summary, changed[0]
    height, row_bytes = leaf.type.height, leaf.type.row_bytes
    added = np.arange(len(known), height, dtype=np.int32)
    rows = np.concatenate([*(changed[first] for first in sorted(changed)), added])
    if stored.index_bytes(len(rows), height) > (height - len(rows)) * row_bytes:
        # The indices would take more space than the unchanged rows, so store every row.
        rows = np.arange(height, dtype=np.int32)
    return summary, rows


def _changed(leaf: Leaf, change: Change, part: np.ndarray, donate: bool) -> object:
    new, values = change.after.type, change.values(part)
    if not new.shared_rows(leaf.type):
        kind = leaf.kind if new.has_rows_like(leaf.type) else change.kind
        return rebuilt(values.copy(), kind, new.shape, leaf)
    old = shards.as_rows(leaf.array)
    rows = shards.with_rows(old, new.height, change.read_index(part), values, donate)
    return rebuilt(rows, leaf.kind, new.shape, leaf)


def _check_same_tree(
    op: str, name: str, contents: Contents, other: Unpacked, remedy: str = ""
) -> None:
    ours, theirs = [*contents.leaves, *contents.constants], [*other.records, *other.constants]
    problems = [f"the tree has no {x}" for x in sorted(set(theirs) - set(ours))]
    problems += [f"only the tree has {x}" for x in sorted(set(ours) - set(theirs))]
    for key in sorted(set(ours) & set(theirs)):
        now, then = (x.constants.get(key, "an array") for x in (contents, other))
        if now != then:
            problems.append(f"{key} is {now} in the tree, and was {then}")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ValueError(
            f"{op}: {name} is for another tree: {'; '.join(problems[:3])}{more}.{remedy}"
        )


def _check_base(found: dict[str, Summary], changes: dict[str, Change]) -> None:
    wrong = [name for name, change in changes.items() if found[name] != change.before]
    if not wrong:
        return
    if all(found[name] == change.after for name, change in changes.items()):
        raise ValueError("apply_delta: the delta has been applied already: the tree is its result")
    name = next((x for x in wrong if found[x].type != changes[x].before.type), wrong[0])
    actual, expected = found[name].type, changes[name].before.type
    how = "has other contents" if actual == expected else f"is {actual}, and should be {expected}"
    raise ValueError(
        f"apply_delta: the tree is not the base of this delta: {name} {how} ({len(wrong)} of "
        f"{len(changes)} leaves differ). A delta is missing from the chain or out of order, or the "
        "tree is from another run or has been changed."
    )
