"""Without x64, a 64-bit integer that does not fit is refused, and never wrapped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import DenseTensor, DenseTensorMeta, SelectedRows, setitem

tensor = DenseTensor.from_array


def zeros():
    return jnp.zeros(2, int)


def rows():
    return SelectedRows([0, 1], 2, [1, 0])


def restored(x):
    """A tensor as a checkpoint gives it back: around NumPy's array, unchecked."""
    return DenseTensor.tree_unflatten(DenseTensorMeta((2,), x.dtype), (x, ()))


# Each takes [n, 0], and gives a result that starts with n.
ENTRANCES = {
    "destination": lambda x: jaxops.set_value(x, 1, starts=[1], ends=[2]),
    "value": lambda x: setitem(zeros(), ..., x),
    "value at an array": lambda x: setitem(zeros(), [0, 1], x),
    "value beside a JAX array": lambda x: setitem(zeros(), ..., [x[0], zeros()[0]]),
    "Python value": lambda x: setitem(zeros(), 0, int(x[0])),
    "share_data": jaxops.share_data,
    "table": lambda x: jaxops.embedding([0], x),
    "table of bags": lambda x: jaxops.embedding_bag([[0, 1]], x),
    "pad_value": lambda x: jaxops.sequence_pool(tensor([1], [[0, 0, 1]]), "SUM", pad_value=x[0]),
    "SelectedRows": lambda x: SelectedRows([0, 1], 2, x).value,
    "from_dense": lambda x: SelectedRows.from_dense(x, [0]).value,
    "sum with rows": lambda x: x + rows() * 0,
    "scale of rows": lambda x: (rows() * x[0]).value,
    "parameter": lambda x: jaxops.apply_updates(x, zeros()),
    "update": lambda x: jaxops.apply_updates(zeros(), x),
    "tree.map": lambda x: jaxops.tree.map(lambda _: x, rows()).value,
    "holder": lambda x: DenseTensor(x, DenseTensorMeta((2,), x.dtype)),
    "list": lambda x: tensor(x.tolist()),
    "list of arrays": lambda x: tensor([x, x])[0],
    "operand": lambda x: tensor(zeros()) + x,
    "restored and read": lambda x: restored(x).to_array(),
    "restored and written": lambda x: restored(x).set(1, 1).holder,
    "written to restored": lambda x: restored(0 * x).set(..., x).holder,
    "restored and moved": lambda x: restored(x).set_storage_properties(jax.devices()[0]).holder,
}


@pytest.mark.parametrize("name", ENTRANCES)
def test_an_integer_arrives_whole_or_is_refused(name):
    enter = ENTRANCES[name]
    for number in (2**31 - 1, -(2**31)):
        assert enter(np.array([number, 0])).tolist()[0] == number
    for number in (2**31, -(2**31) - 1):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            enter(np.array([number, 0]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ENTRANCES)
def test_with_x64_every_integer_arrives(name, x64):
    assert ENTRANCES[name](np.array([2**40 + 5, 0])).tolist()[0] == 2**40 + 5


def test_unsigned_integers_have_their_own_range():
    assert tensor(np.uint64([2**32 - 1])).tolist() == [2**32 - 1]
    assert setitem(jnp.zeros(1, "uint32"), ..., np.int64([2**31])).tolist() == [2**31]
    with pytest.raises(ValueError, match="4294967296, which does not fit uint32"):
        tensor(np.uint64([2**32]))


def test_an_array_made_while_x64_was_on():
    with jax.enable_x64(True):
        wide = jnp.array([2**32 + 1, 0])
        t = tensor(wide)
    calls = [lambda: setitem(wide, 1, 1), lambda: jaxops.embedding(wide, zeros()), t.to_array]
    calls += [lambda: setitem(zeros(), ..., wide), lambda: setitem(zeros(), wide, 1)]
    for call in calls:
        with pytest.raises(ValueError, match="x64"):
            call()
    with pytest.raises(TypeError, match="x64"):
        t.set_meta(DenseTensorMeta((2,), "int32"))


def test_a_large_integer_may_become_a_float():
    assert setitem(jnp.zeros(1), ..., np.array([2**40])).tolist() == [2**40]


def test_a_large_position_never_reaches_another_row():
    positions = np.array([2**32 + 1])
    assert SelectedRows(positions, 2, [1]).to_dense().tolist() == [0, 0]
    assert jaxops.set_value(zeros(), 1, starts=positions, ends=positions + 1).tolist() == [0, 0]
    with pytest.raises(IndexError, match="4294967297"):
        jaxops.embedding(positions, zeros())
    with pytest.raises(ValueError, match="4294967297"):
        tensor([1], [[0, *positions]])
