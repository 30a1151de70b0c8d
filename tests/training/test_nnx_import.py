"""Where `flax.nnx` does not import, `jaxops.nnx` says which JAX to use."""

import re
import sys

import jax
import pytest

import jaxops


@pytest.mark.parametrize("name", jaxops.nnx.__all__)
@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ("flax.nnx", rf"cannot import on JAX {re.escape(jax.__version__)}.*works on JAX 0\.12\.1"),
        ("flax", "needs Flax: pip install flax"),
    ],
    ids=["broken", "absent"],
)
def test_each_function_names_the_remedy(name, broken, message, monkeypatch):
    monkeypatch.setitem(sys.modules, broken, None)
    counts = {"catch_up": 2, "grow": 3, "reset_rows": 3}
    arguments = [lambda model: 0.0] * counts.get(name, 1)
    with pytest.raises(ImportError, match=message):
        getattr(jaxops.nnx, name)(*arguments)
