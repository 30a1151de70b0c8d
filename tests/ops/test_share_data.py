import jax
import jax.numpy as jnp
import pytest

from jaxops import DenseTensor, SelectedRows, share_data


@pytest.mark.parametrize("dtype", ["bool", "int16", "bfloat16", "float8_e5m2", "complex64"])
def test_eagerly_it_is_the_same_buffer(dtype):
    x = jnp.ones(4, dtype)
    assert share_data(x).unsafe_buffer_pointer() == x.unsafe_buffer_pointer()


def test_under_jit_nothing_is_copied():
    compiled = jax.jit(share_data, donate_argnums=0).lower(jnp.ones(64)).compile()
    assert compiled.memory_analysis().alias_size_in_bytes == 256
    assert "copy(" not in compiled.as_text()
    assert "copy(" in jax.jit(share_data).lower(jnp.ones(64)).compile().as_text()  # not donated


def test_selected_rows_keep_rows_and_height_and_lose_the_gradient():
    a = SelectedRows([2, 0], 5, [1.0, 2.0])
    shared = share_data(a)
    assert (shared.rows.tolist(), shared.height) == ([2, 0], 5)
    assert shared.value.unsafe_buffer_pointer() == a.value.unsafe_buffer_pointer()
    assert not jax.grad(lambda v: share_data(SelectedRows([2, 0], 5, v)).value.sum())(a.value).any()


def test_a_dense_tensor_keeps_its_view_and_loses_its_lod():
    t = DenseTensor.from_array(jnp.ones((2, 4)), [[0, 2]])[:, ::2]
    shared = share_data(t)
    assert shared.is_shared_with(t)
    assert (shared.meta, shared.lod, len(t.lod)) == (t.meta, (), 1)
