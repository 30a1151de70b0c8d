"""Bytes exchanged and memory held on four CPU devices, read from the compiled reference step."""

import math
import re

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks import measure
from benchmarks.workload import COUNT, HEIGHT, WIDTH, squared_error, training_step

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-done)?\("
)


def collective_bytes(compiled):
    """The size of the results of a program's collectives, on one device."""
    return sum(
        math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) // 8
        for types in _COLLECTIVE.findall(compiled.as_text())
        for bits, dims in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    )


def cost(module, value_and_grad, kind, table_spec):
    mesh, opt = Mesh(jax.devices("cpu")[:4], "x", (kind,)), module.adam(0.01)

    def like(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def loss(table, ids, y):
        return squared_error(table[ids] if module is optax else jaxops.embedding(ids, table), y)

    table = jax.ShapeDtypeStruct((HEIGHT, WIDTH), jnp.float32)
    carry = (table, jax.eval_shape(opt.init, table), jax.ShapeDtypeStruct((), jnp.float32))
    carry = jax.tree.map(lambda x: like(x.shape, x.dtype, table_spec if x.ndim else P()), carry)
    batch = (
        like((COUNT,), jnp.int32, P("x")),
        like((COUNT, WIDTH), "float32", P("x")),
    )
    with jax.set_mesh(mesh):
        fun = jax.jit(training_step(opt, loss, value_and_grad), donate_argnums=0)
        compiled = fun.lower(carry, *batch).compile()
    memory = compiled.memory_analysis()
    sizes = collective_bytes(compiled), memory.argument_size_in_bytes, memory.temp_size_in_bytes
    return [size / 1e6 for size in sizes]


def main():
    costs = {"dense optax, replicated": cost(optax, jax.value_and_grad, AxisType.Auto, P())}
    for layout, spec in {"replicated": P(), "row-sharded": P("x")}.items():
        for kind in (AxisType.Auto, AxisType.Explicit):
            label = f"jaxops, {layout}, {kind.name.lower()} mesh"
            costs[label] = cost(jaxops.optim, jaxops.value_and_grad, kind, spec)
    header = ["", "Exchanged", "Table, state and batch", "Temporaries"]
    rows = [[label, *sizes] for label, sizes in costs.items()]
    measure.table("Adam on four devices (MB for each device)", header, rows)
    dense, *ours = rows
    measure.targets(
        [measure.target(f"{x[0]}, fewer bytes", dense[1] / x[1], at_least=20) for x in ours]
    )
