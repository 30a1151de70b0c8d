"""A JAX that has changed cannot break the import, and cannot make a result wrong."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.ad_checkpoint import checkpoint_name

import jaxops
from jaxops._jax import kinds, primitives

TABLE = np.linspace(-1, 1, 18, dtype=np.float32).reshape(6, 3)
IDS = np.array([4, 1, 4])


def run_in_new_process(program):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_import_traces_nothing_and_the_first_use_may_be_on_a_mesh():
    run_in_new_process("""
        import jax, optax
        from jax.extend.core import Primitive

        jax.config.update("jax_num_cpu_devices", 4)
        bound, bind = [], Primitive.bind
        Primitive.bind = lambda self, *xs, **params: bound.append(self) or bind(self, *xs, **params)
        import jaxops
        assert not bound, bound

        @jax.jit
        @jax.shard_map(mesh=jax.make_mesh((4,), ("d",)), in_specs=(), out_specs=jax.P())
        def gradient():
            def loss(table):
                return table[jax.lax.axis_index("d")[None]].sum()
            return jaxops.grad(loss, sparse=True)(jax.numpy.ones(5)).to_dense()

        assert gradient().tolist() == [1, 1, 1, 1, 0]
        assert bound
    """)


def test_the_import_needs_none_of_the_primitives_and_gradients_are_then_dense():
    run_in_new_process("""
        import jax, optax
        from jax.extend.core import primitives

        for module in (primitives, jax.lax):
            for name in [name for name in vars(module) if name.endswith("_p")]:
                delattr(module, name)
        del jax.lax.pcast, jax.debug.print
        import jaxops

        def loss(table):
            return (table[jax.numpy.array([2, 0, 2])] ** 2).sum()

        assert jaxops.grad(loss)(jax.numpy.ones(4)).tolist() == [2, 0, 4, 0]
    """)


def test_this_jax_has_every_primitive_that_the_source_names():
    root = Path(jaxops.__file__).parent
    folders = (root, root / "kernels_gpu", root / "lowering")
    source = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    names = set(re.findall(r"\bprimitives\.(\w+_p)\b", source))
    listed = re.findall(r'\bnamed\(\s*"+([\w\s]+)"', source)
    names |= {f"{name}_p" for words in listed for name in words.split()}
    assert {"gather_p", "pvary_p", "cumsum_p"} < names
    assert [x for x in names if isinstance(getattr(primitives, x), primitives.Missing)] == []
    assert isinstance(primitives.no_such_p, primitives.Missing)


def test_the_probes_find_what_they_are_after():
    found = [*kinds.OBSERVERS, primitives.pvary_p]
    found += [primitives.reshard_p, primitives.shard_map_p]
    expected = "debug_callback debug_print pvary reshard shard_map"
    assert sorted(x.name for x in found) == expected.split()


@pytest.fixture
def upgrade_flags():
    """They replace the primitives of checkpoints and custom derivatives with a generic one."""
    names = {"jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"}.intersection(jax.config.values)
    before = {name: jax.config.values[name] for name in names}
    for name in names:
        jax.config.update(name, True)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.parametrize("sparse", ["auto", True])
@pytest.mark.parametrize(
    "read",
    [
        lambda table: jax.checkpoint(jax.nn.softplus)(table[IDS]),
        lambda table: jax.checkpoint(lambda x: x[IDS])(table),
        lambda table: checkpoint_name(table, "table")[IDS],
        lambda table: jax.nn.relu(table)[IDS],
    ],
    ids=["after the lookup", "around it", "name", "activation"],
)
def test_under_upgrade_flags_a_gradient_is_right_or_refused(upgrade_flags, read, sparse):
    def loss(table):
        return jnp.sin(read(table)).sum()

    try:
        found = jaxops.grad(loss, sparse=sparse)(jnp.asarray(TABLE))
    except ValueError as error:
        assert sparse is True and "it is used by" in str(error)
    else:
        found = found.to_dense() if isinstance(found, jaxops.SelectedRows) else found
        np.testing.assert_allclose(found, jax.grad(loss)(jnp.asarray(TABLE)), atol=1e-6)


def test_under_upgrade_flags_lazy_refuses_what_it_cannot_see_into(upgrade_flags):
    centred = jax.checkpoint(lambda g: g - g.mean(0))
    opt = jaxops.optim.lazy(optax.stateless(lambda g, _: centred(g)))
    with pytest.raises(ValueError, match="not row-local"):
        opt.update(jaxops.SelectedRows([1], 6, TABLE[:1]), opt.init(TABLE))
