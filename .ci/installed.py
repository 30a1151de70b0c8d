"""Check an installed jaxops: what it ships, and that it trains."""

from importlib import metadata

import jax.numpy as jnp
import optax

import jaxops

files = {str(path) for path in metadata.files("jaxops")}
assert {name.split("/")[0] for name in files if ".dist-info" not in name} == {"jaxops"}
deepest = ["py.typed", "kernels_gpu/runtime/routes.py", "lowering/native/runtime/bridge.py"]
assert {f"jaxops/{name}" for name in deepest} <= files
assert "site-packages" in jaxops.__file__

opt, table = jaxops.optim.adam(0.1), jnp.ones(4)
for backend in ("interpret", "native"):
    with jaxops.backend(backend):
        grads = jaxops.grad(lambda table: jaxops.embedding([2], table).sum())(table)
        trained = optax.apply_updates(table, opt.update(grads, opt.init(table))[0])
    assert jnp.allclose(trained, jnp.array([1, 1, 0.9, 1]))
print("the installed package trains")
