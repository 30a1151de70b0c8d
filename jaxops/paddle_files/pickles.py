"""What ``paddle.save`` makes of a dict or a list: a pickle of NumPy arrays, with conventions.

- A state dict gains a table that maps each key to its tensor's internal name.
- Any other tensor is the pair ``(name, array)``.
- bfloat16 is stored as uint16. Beside tensors that are marked in one of those ways, any other array
  is NumPy's own, and stays uint16. In a file that marks none, every array is a tensor.
- Under protocols 2 and 3, an array of 1 GiB or more in a state dict is flattened and split over
  several keys, and another table gives its shape and those keys.
"""

import pickle
from collections.abc import Mapping
from typing import Any, BinaryIO

import jax
import numpy as np

from jaxops.paddle_files.arrays import BFLOAT16, NAME_TABLE, as_storable, as_tensor
from jaxops.paddle_files.reader import Reader, UnreadableError
from jaxops.paddle_files.rebuild import rebuild
from jaxops.paddle_files.unpickler import unpickle
from jaxops.sparse.selected_rows import SelectedRows
from jaxops.tensor.dense_tensor import DenseTensor

_SPLIT_TABLE = "UnpackBigParamInfor@@"
_PROTOCOL = 4  # Paddle's default, and the first to hold 4 GiB in one piece
_PLAIN = (type(None), bool, int, float, complex, str)
# What `pickle` and NumPy raise for opcodes or arguments that make no sense.
_SYMPTOMS = (
    pickle.UnpicklingError,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
)


def read_pickle(reader: Reader, *, keep_name_table: bool) -> object:
    try:
        found = rebuild(unpickle(reader), with_name_tables=keep_name_table)
        if isinstance(found, dict):
            _join_split_arrays(found)
            for key in found.keys() & found.get(NAME_TABLE, ()):
                found[key] = as_tensor(found[key])
            if not keep_name_table:
                found.pop(NAME_TABLE, None)
    except UnreadableError:
        raise
    except RecursionError as error:
        raise UnreadableError("its pickle nests too deeply") from error
    except _SYMPTOMS as error:
        raise UnreadableError(f"its pickle is damaged: {error!r}") from error
    return found


def write_pickle(file: BinaryIO, obj: object) -> None:
    stored = _as_stored("obj", obj)
    if isinstance(stored, dict) and NAME_TABLE in stored:
        # Paddle fails on a name whose tensor has been removed.
        names = {key: name for key, name in stored[NAME_TABLE].items() if key in stored}
        for key, item in stored.items():
            if isinstance(item, np.ndarray) and item.dtype == np.uint16:
                names.setdefault(key, str(key))
            elif any(getattr(x, "dtype", None) == np.uint16 for x in jax.tree.leaves(item)):
                raise ValueError(
                    f"save_paddle: obj[{key!r}] holds bfloat16, which Paddle would read as uint16 "
                    f"beside {NAME_TABLE!r}. Move it to the top level, or remove that key."
                )
        stored[NAME_TABLE] = names
    pickle.dump(stored, file, _PROTOCOL)


def _join_split_arrays(state: dict[Any, Any]) -> None:
    for key, split in state.pop(_SPLIT_TABLE, {}).items():
        parts = [state.pop(part) for part in split["slices"]]
        state[key] = np.concatenate(parts).reshape(split["OriginShape"])


def _as_stored(name: str, x: object) -> object:
    """``x`` in plain containers and NumPy arrays. ``name`` is its place in the saved object."""
    if type(x) in _PLAIN:
        return x
    if isinstance(x, np.generic) and type(x.item()) in _PLAIN:
        return x.item()
    if isinstance(x, Mapping):
        return {
            _as_stored(f"a key of {name}", key): _as_stored(f"{name}[{key!r}]", item)
            for key, item in x.items()
        }
    if isinstance(x, list | tuple):
        items = [_as_stored(f"{name}[{i}]", item) for i, item in enumerate(x)]
        is_pair = isinstance(x, tuple) and len(x) == 2
        if is_pair and isinstance(items[0], str) and isinstance(items[1], np.ndarray):
            raise ValueError(
                f"save_paddle: {name} is a string and an array, which Paddle would read as the "
                "array alone. Make the tuple a list."
            )
        return items if isinstance(x, list) else tuple(items)
    return _as_stored_array(name, x)


def _as_stored_array(name: str, x: object) -> np.ndarray:
    in_a_stream = "Save it alone, or in a list with use_binary_format=True."
    if isinstance(x, SelectedRows):
        raise TypeError(
            f"save_paddle: {name} is a SelectedRows, and a pickle has none. {in_a_stream}"
        )
    if isinstance(x, DenseTensor) and x.lod:
        raise ValueError(f"save_paddle: {name} has a LoD, which a pickle would lose. {in_a_stream}")
    array = as_storable(name, x)
    if array.dtype.name.startswith("float8"):
        raise TypeError(
            f"save_paddle: {name} is {array.dtype}, and a pickle has none. {in_a_stream}"
        )
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array
