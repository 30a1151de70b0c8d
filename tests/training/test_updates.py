import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import same_bits
from jaxops import SelectedRows

UPDATE = SelectedRows([2, 0, 2, 9], 4, [1.0, 2.0, 3.0, np.nan])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_it_equals_optax_on_the_dense_update(dtype):
    params = {"table": jnp.ones(4, dtype), "w": jnp.ones(2, dtype), "absent": None}
    updates = {"table": UPDATE, "w": jnp.array([0.5, 1.0]), "absent": jnp.ones(1)}
    expected = optax.apply_updates(params, updates | {"table": np.float32([2, 0, 4, 0])})
    jax.tree.map(same_bits, jax.jit(jaxops.apply_updates)(params, updates), expected)


def test_none_leaves_a_leaf_or_a_subtree_as_it_is():
    params = [jnp.ones(4), jnp.ones(2), jax.nn.relu, {"frozen": jnp.ones(3), "name": "head"}]
    new = jaxops.apply_updates(params, [UPDATE, None, None, None])
    assert new[0].tolist() == [3, 1, 5, 1]
    assert all(a is b for a, b in zip(new[1:], params[1:], strict=True))


def test_updates_of_another_model_are_refused():
    with pytest.raises(ValueError, match="tabel"):
        jaxops.apply_updates({"table": jnp.ones(4)}, {"tabel": UPDATE})
    with pytest.raises(ValueError, match=r"must have its shape \(4,\), got \(5,\)"):
        jaxops.apply_updates(jnp.ones(5), UPDATE)
