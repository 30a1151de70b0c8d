import jax
import jax.numpy as jnp
import numpy as np

from jaxops import DenseTensor, LogQuantized, SelectedRows


def values():
    return (
        SelectedRows(np.arange(200_000) * 7, 2_000_000_000, jnp.ones((200_000, 2))),
        DenseTensor.from_array(jnp.ones((100_000, 3)), [np.arange(100_001)])[:, ::-2],
        LogQuantized(jnp.ones((1000, 1000), jnp.int8), jnp.arange(128.0)),
    )


def test_displays_are_short_and_informative():
    rows, tensor, quantized = (repr(x) + x._repr_html_() for x in values())
    assert "200,000 in all" in rows
    assert "65,536 rows" in rows
    assert "strides=(3, -2), offset=2" in tensor
    assert "1 MB, against 4 MB" in quantized
    assert max(map(len, (rows, tensor, quantized))) < 12_000


def test_tracers_and_shapes_are_shown_by_their_types():
    def show(*xs):
        for x, leaf in zip(xs, ["int32[200000]", "int32[100001]", "float32[128]"], strict=True):
            assert leaf in repr(x)
            assert leaf in x._repr_html_()
        return xs

    show(*jax.eval_shape(show, *values()))


def test_text_is_escaped():
    for x in jax.tree.map(lambda _: "<script>", values()):
        assert "&lt;script&gt;" in x._repr_html_()
        assert "<script>" not in x._repr_html_()
