"""Claims: the rows of a batch, each with a tag that says which id the row is meant for.

A tag is a 64-bit hash of an id, stored as two uint32 with the low word first. Checkpoints hold
tags, so the hash must never change. The lowest bit of a tag is a flag:

- In an optimizer's state, the bit is 1 for a row that has an owner. Other rows have a tag of 0.
- In a claim, the bit says that the id *inherits* its row: the row already holds the id's vector, as
  after `Vocabulary.from_ids`. That vector is kept if the state records no owner for the row.
"""

import dataclasses

import jax
import numpy as np

from jaxops._base.row_hash import Words
from jaxops._frontend import exports

_FLAG = np.uint32(1)
_ALL_BUT_THE_FLAG, _HALF = np.array(2**64 - 2, np.uint64), np.array(32, np.uint64)
_FACTORS = np.array(0xBF58476D1CE4E5B9, np.uint64), np.array(0x94D049BB133111EB, np.uint64)
# Tells a negative id from the unsigned id that has the same bits.
_NEGATIVE = np.array(0x9E3779B97F4A7C15, np.uint64)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Claims:
    """The rows of a batch, each with a hash of the id that it is meant for.

    `Vocabulary.claim` returns this, and `optim.reset_rows` takes it. It is a pytree whose shapes
    depend only on the size of the batch, so a step that takes it compiles once.

    It lists all rows of the batch, and `optim.reset_rows` works out which are new. So it is safe to
    drop a batch together with its claims.

    Attributes:
        rows: An int32 vector of the batch's rows, padded with -1.
        tags: For each entry of ``rows``, a 64-bit hash of its id, as two uint32.
        height: The `Vocabulary.height`. It is static.
    """

    rows: np.ndarray | jax.Array
    tags: np.ndarray | jax.Array
    height: int = dataclasses.field(metadata=dict(static=True))


def make_tags(codes: np.ndarray, is_negative: np.ndarray, inherits: np.ndarray) -> np.ndarray:
    """The tags of claims, from the low bits of integers or the digests of texts."""
    tags = codes + is_negative * _NEGATIVE
    for factor in _FACTORS:
        tags *= factor
        tags ^= tags >> _HALF
    tags &= _ALL_BUT_THE_FLAG
    tags |= inherits
    return tags.astype("<u8", copy=False).view("<u4").reshape(-1, 2)


def as_stored(tags: Words) -> Words:
    """Convert the tags of claims to the form in an optimizer's state, by setting the flag."""
    return tags | np.array([[_FLAG, 0]], np.uint32)


def owns(claimed: Words, stored: Words) -> Words:
    """For each claim, whether its row holds the vector of its id."""
    low, high = stored[:, 0], stored[:, 1]
    is_owner = (low == claimed[:, 0] | _FLAG) & (high == claimed[:, 1])
    return is_owner | (low == 0) & (claimed[:, 0] & _FLAG != 0)


def too_few_rows(op: str, table: str, rows: int, height: int) -> ValueError:
    return ValueError(
        f"{op}: {table} has {rows} rows, but its vocabulary needs {height}. Make the table with "
        "vocabulary.height rows, which is more than the capacity, or add rows with optim.grow."
    )


exports.serialize_structure(Claims, lambda static: dict(height=static[0]), lambda height: (height,))
