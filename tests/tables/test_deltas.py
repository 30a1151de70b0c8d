"""A base and its deltas rebuild a tree bit for bit, and anything else is refused."""

import tracemalloc
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType

import jaxops
from harness import normal, same_bits
from jaxops import apply_delta, changed_rows, fingerprint, optim
from jaxops._base.row_hash import RowPart
from jaxops.tables.deltas import hashing, shards
from steps import regression, step_of

# Format version 1: `pinned_trees()`'s first fingerprint, and its delta. Never rewrite it.
STORED = Path(__file__).parents[1] / "data" / "delta_format1.npz"


@pytest.fixture
def chunked(monkeypatch):
    """Arrays of a few rows go the way of large ones: on their devices, in several chunks."""
    monkeypatch.setattr(shards, "_MOST_SMALL_ELEMENTS", 8)
    monkeypatch.setattr(shards, "_MOST_HASHED_ROWS", 5)


def random_bits(rng, dtype, *shape):
    """Any bits at all, so that floats include subnormals and NaNs with payloads."""
    dtype = np.dtype(dtype)
    bits = 1 if dtype.kind == "b" else min(8, jax.dtypes.itemsize_bits(dtype))
    x = rng.integers(0, 2**bits, (*shape, dtype.itemsize), np.uint8)
    if bits == 8:
        x[..., ::2, -2:] |= np.uint8(0x7F)
        x[..., ::2, -2:-1] |= np.uint8(0x80)
    return x.view(dtype).reshape(shape)


def same_trees(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert type(x) is type(y)
        if isinstance(y, jax.Array) and jnp.issubdtype(y.dtype, jax.dtypes.prng_key):
            assert x.dtype == y.dtype
            x, y = jax.random.key_data(x), jax.random.key_data(y)
        if not callable(y):
            same_bits(x, y)


def replay(trees, **options):
    """Rebuild each tree from the first and the deltas, and return the deltas."""
    rebuilt, since, deltas = trees[0], fingerprint(trees[0]), []
    for tree in trees[1:]:
        delta, since = changed_rows(tree, since, return_fingerprint=True)
        same_trees(since, fingerprint(tree))
        rebuilt = apply_delta(rebuilt, delta, **options)
        same_trees(rebuilt, tree)
        deltas.append(delta)
    return deltas


def history(rng, dtype, heights, row_shape):
    """Tables of these heights. Each has about a third of the rows of the last one changed."""
    tables = [random_bits(rng, dtype, heights[0], *row_shape)]
    for height in heights[1:]:
        table = random_bits(rng, dtype, height, *row_shape)
        kept = np.flatnonzero(rng.random(min(height, len(tables[-1]))) < 0.7)
        table[kept] = tables[-1][kept]
        tables.append(table)
    return tables


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


DTYPES = [
    *("float32", "bfloat16", "int4", "bool", "float64"),
    *slow("float16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "complex64", "complex128"),
    *slow("int8", "int64"),
]


@pytest.mark.bit_exact
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_of_every_dtype_survives(dtype, chunked, monkeypatch):
    tables = history(np.random.default_rng(0), dtype, [12, 12, 14, 12], (3,))
    with jax.enable_x64(True):
        on_device = [jax.device_put(table) for table in tables]
    deltas = [replay(on_device), replay(tables)]
    same_bits(on_device[0], tables[0])
    assert not any(apply_delta(x, delta).committed for x, delta in zip(on_device, deltas[0]))
    replay(on_device[:2], donate=True)
    monkeypatch.undo()
    for found in deltas:
        same_trees([x["data"] for x in found], [x["data"] for x in replay(tables)])
    same_bits(fingerprint(on_device[1])["data"], fingerprint(tables[1])["data"])
    same_bits(apply_delta(tables[0], deltas[0][0]), tables[1])


def pinned_trees():
    def tree(n):
        table = np.arange(80 * 3, dtype=np.float32).reshape(80, 3)
        table[5, 1] = -0.0 if n else 0.0
        return {
            "table": jnp.asarray(table),
            "half": jnp.arange(40 + 2 * n, dtype=jnp.bfloat16).at[::4].add(n),
            "ids": np.array([2**63 + n, 7, 2**40][: 3 - n], np.uint64),
            "names": np.array(["a", "bc", "def"][: 2 + n]),
            "keys": [jax.random.key(n), jax.random.split(jax.random.key(n, impl="rbg"))],
            "numbers": (2**40 + n, 0.1 * n, bool(n), 1j * n, np.float64(n / 3), jnp.int32(n)),
            "empty": [jnp.zeros((0, 3)), np.zeros((2 + n, 0)), np.ones(n), np.ones(1 - n), None],
            "retyped": [jnp.int32(3), jnp.ones((2, 3)), np.ones(2)] if n else [0, jnp.ones(2), 1.0],
            "quantized": jaxops.LogQuantized(jnp.int8([[1, n], [2, 3]]), jnp.arange(4.0)),
            "gradient": jaxops.SelectedRows([n, 3], 4, [1.0, 2.0]),
            "tensor": jaxops.DenseTensor.from_array([[1.0, n]], [[0, 1]]),
            "others": ("text", jax.nn.relu, jnp.tanh, jnp.add),
        }

    return [tree(0), tree(1)]


def test_leaves_of_every_kind_go_there_and_back():
    first, second = pinned_trees()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        replay([first, second, second, first])
    replay([{}, {}])


def test_the_committed_delta_and_fingerprint_are_still_valid():
    first, second = pinned_trees()
    with np.load(STORED) as file:
        since, delta = (
            {key: file[f"{what} {key}"] for key in ("version", "header", "data", "checksum")}
            for what in ("fingerprint", "delta")
        )
    same_trees(apply_delta(first, delta), second)
    same_bits(changed_rows(second, since)["data"], delta["data"])
    with jax.enable_x64(True):
        same_bits(fingerprint(first)["data"], since["data"])


@pytest.mark.parametrize("store", ["npz", "orbax"])
def test_deltas_and_fingerprints_are_stored_without_loss(store, tmp_path):
    def stored(arrays, name):
        if store == "npz":
            np.savez(tmp_path / name, **arrays)
            with np.load(tmp_path / f"{name}.npz") as file:
                same_trees(dict(file), arrays)
            return np.load(tmp_path / f"{name}.npz")
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, arrays)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / name)

    first, second = pinned_trees()
    since = stored(fingerprint(first), "since")
    for name, tree in {"changed": second, "unchanged": first}.items():
        same_trees(apply_delta(first, stored(changed_rows(tree, since), name)), tree)


def test_a_delta_applies_to_a_base_in_other_containers():
    base = jaxops.LogQuantized(jnp.int8([[1], [2]]), jnp.ones(3))
    delta = changed_rows(base._replace(codes=jnp.int8([[1], [0]])), fingerprint(base))
    restored = jax.tree.map(np.asarray, base._asdict())
    same_trees(apply_delta(restored, delta), restored | {"codes": np.int8([[1], [0]])})


def test_numpy_arrays_of_any_layout(chunked):
    tables = history(np.random.default_rng(0), "int64", [12, 13], (3, 2))
    since = fingerprint(tables[0])
    for layout in (np.asfortranarray, lambda x: x.astype(">i8"), lambda x: x.repeat(2, 0)[::2]):
        same_bits(apply_delta(layout(tables[0]), changed_rows(layout(tables[1]), since)), tables[1])


@pytest.mark.parametrize("backend_name", ["auto", "xla"])
def test_short_rows_hash_alike_with_a_kernel_and_without(backend_name):
    table = random_bits(np.random.default_rng(0), "bfloat16", 2**16 + 3, 12)
    with jaxops.backend(backend_name):
        found = fingerprint(jnp.array(table))["data"].view(np.uint32)
    same_bits(found[: 2 * len(table)], hashing.hash_on_host(table)[0].ravel())


def test_long_rows_hash_as_short_ones_do():
    rng = np.random.default_rng(0)
    table = rng.integers(0, 256, (2, 3, 2**15), np.uint8)
    same_bits(
        fingerprint(jnp.asarray(table))["data"].view(np.uint32),
        hashing.hash_on_host(table)[0].ravel(),
    )


@pytest.mark.parametrize(
    ("opt", "dtype"),
    [
        (optim.adamw(0.1, catch_up=True), jnp.float32),
        (
            optax.chain(
                optim.accumulate(optim.adam(0.1), 2), optim.stochastic_round(jax.random.key(1))
            ),
            jnp.bfloat16,
        ),
    ],
    ids=["catch_up", "accumulate"],
)
def test_training_goes_on_from_a_base_and_its_deltas(opt, dtype):
    def start():
        params = {"table": jnp.asarray(normal(np.random.default_rng(0), 2048, 40), dtype)}
        params["w"] = jnp.ones(40, dtype)
        return params, opt.init(params)

    step = jaxops.make_step(regression, opt)
    batches = np.random.default_rng(0).integers(0, 2048, (4, 8))
    carry, rebuilt = start(), start()
    since = fingerprint(carry)
    for ids in batches[:3]:
        carry = step(*carry, ids)[:2]
        delta, since = changed_rows(carry, since, return_fingerprint=True)
        assert delta["data"].nbytes < carry[0]["table"].nbytes / 10
        rebuilt = apply_delta(rebuilt, delta)
    same_trees(step(*rebuilt, batches[3]), step(*carry, batches[3]))


@pytest.mark.slow
def test_a_table_that_grew_in_training_is_rebuilt_with_its_state_and_its_quantized_copy():
    opt = optim.accumulate(optim.adamw(0.1), 2)
    step = jax.jit(step_of(opt, regression))
    params = {"table": jnp.asarray(normal(np.random.default_rng(0), 6, 4)), "w": jnp.ones(4)}
    carries = [(params, opt.init(params))]
    carries.append(step(*carries[-1], np.array([0, 5]))[:2])
    carries.append(optim.grow(opt, *carries[-1], {"table": jnp.ones((2, 4)), "w": None}))
    carries.append(step(*carries[-1], np.array([7, 5]))[:2])
    replay([(carry, jaxops.quantize_rows(carry[0]["table"], bits=4)) for carry in carries])


@pytest.mark.parametrize("spell", [lambda ids: ids * 2**40, lambda ids: ids.astype(str)])
def test_a_vocabulary_is_rebuilt_from_its_deltas(spell):
    vocabulary, rng = jaxops.Vocabulary(64, min_count=2), np.random.default_rng(0)
    rebuilt = vocabulary.to_arrays()
    since = fingerprint(rebuilt)
    for step in range(8):
        vocabulary.assign(spell(rng.integers(20 * step, 20 * step + 30, 48)))
        vocabulary.evict(2)
        delta, since = changed_rows(vocabulary.to_arrays(), since, return_fingerprint=True)
        rebuilt = apply_delta(rebuilt, delta)
        same_trees(rebuilt, vocabulary.to_arrays())
    ids = spell(np.arange(200))
    same_bits(jaxops.Vocabulary.from_arrays(rebuilt).lookup(ids), vocabulary.lookup(ids))


def test_the_unused_bits_of_a_numpy_int4_are_no_change():
    same_trees(*(fingerprint(np.uint8([byte]).view(jnp.int4)) for byte in (0x0F, 0xFF)))


def test_an_equinox_module_keeps_its_other_leaves():
    def model(seed):
        key = jax.random.key(seed)
        layers = [eqx.nn.Embedding(6, 4, key=key), eqx.nn.Dropout(0.1 * seed), eqx.nn.LayerNorm(4)]
        return eqx.nn.Sequential([*layers, eqx.nn.Lambda(jax.nn.gelu)])

    replay([model(1), eqx.nn.inference_mode(model(2))])


def test_an_nnx_model_is_updated_from_a_delta(nnx):
    def model():
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Embed(6, 4, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
        )
        return nnx.Sequential(*layers, nnx.relu)

    trained, copy, ids = model(), model(), jnp.array([1, 2])
    since = fingerprint(nnx.state(trained))
    trained.layers[0].embedding[2] = 5.0
    trained(ids)
    nnx.update(copy, apply_delta(nnx.state(copy), changed_rows(nnx.state(trained), since)))
    same_trees(nnx.state(copy), nnx.state(trained))
    same_bits(copy(ids), trained(ids))


@pytest.mark.parametrize(
    ("spec", "axis_type", "dtype"),
    [
        (jax.P(("y", "x")), AxisType.Explicit, "float32"),
        pytest.param(jax.P("x", "y"), AxisType.Auto, "bfloat16", marks=pytest.mark.slow),
        pytest.param(jax.P(None, "x", "y"), AxisType.Explicit, "complex64", marks=pytest.mark.slow),
        pytest.param(jax.P(), AxisType.Explicit, "int8", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_sharded_tables_keep_their_sharding(spec, axis_type, dtype, chunked):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))
    tables = history(np.random.default_rng(0), dtype, [24, 24, 52, 24], (2, 4))
    sharding = jax.NamedSharding(mesh, spec)
    with jax.set_mesh(mesh):
        trees = [[jax.device_put(x, sharding), jnp.int32(len(x))] for x in tables]
        rebuilt = trees[0]
        for after, tree, delta in zip(tables[1:], trees[1:], replay(trees)):
            rebuilt = apply_delta(rebuilt, delta, donate=True)
            assert [x.sharding for x in rebuilt] == [x.sharding for x in tree]
            for shard in rebuilt[0].addressable_shards:
                same_bits(shard.data, after[shard.index])
    same_bits(fingerprint(rebuilt[0])["data"], fingerprint(tables[-1])["data"])
    same_bits(apply_delta(tables[1], changed_rows(rebuilt[0], fingerprint(trees[1][0]))), tables[3])


@pytest.mark.slow
def test_sharded_keys_and_tables_in_host_memory_stay_where_they_are(chunked):
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    split = jax.NamedSharding(mesh, jax.P("x"))
    places = [split, split.with_memory_kind("pinned_host")]
    trees = [
        jax.device_put([jax.random.split(jax.random.key(n), n), jnp.eye(n, 3, -n // 2)], places)
        for n in (8, 8, 12)
    ]
    for base, tree, delta in zip(trees, trees[1:], replay(trees)):
        assert [x.sharding for x in apply_delta(base, delta)] == [x.sharding for x in tree]


def test_a_height_that_the_sharding_cannot_split_is_refused_until_it_has_another():
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    base = jax.device_put(np.ones((8, 2), np.float32), jax.NamedSharding(mesh, jax.P("x")))
    delta = changed_rows(jnp.ones((9, 2)), fingerprint(base))
    with pytest.raises(ValueError, match=r"becomes float32\[9, 2\], which its sharding cannot"):
        apply_delta(base, delta, donate=True)
    same_bits(
        apply_delta(jax.device_put(base, jax.NamedSharding(mesh, jax.P())), delta), jnp.ones((9, 2))
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_base_is_copied_unless_it_is_donated(dtype, chunked):
    tables = history(np.random.default_rng(0), dtype, [12, 12], (3,))
    base = [jnp.array(tables[0]), jnp.array(tables[0]), tables[0].copy(), jnp.ones(())]
    delta = changed_rows([tables[1], tables[0], tables[1], jnp.ones(())], fingerprint(base))
    for x in apply_delta(base, delta):
        x.delete() if isinstance(x, jax.Array) else x.fill(0)
    same_trees(fingerprint(base)["data"], fingerprint([tables[0]] * 3 + [np.float32(1)])["data"])

    address = base[0].unsafe_buffer_pointer()
    result = apply_delta(base, delta, donate=True)
    assert result[0].unsafe_buffer_pointer() == address and result[1] is base[1]
    with pytest.raises(ValueError, match="'0' has been deleted"):
        fingerprint(base)

    twice = [jnp.array(tables[0])] * 2
    result = apply_delta(twice, changed_rows(tables, fingerprint(twice)), donate=True)
    same_trees(jax.tree.map(np.asarray, result), tables)


@pytest.mark.parametrize("height", [4, 2048])
def test_a_tree_that_was_read_can_still_be_updated_in_place(height):
    table = jnp.ones((height, 40)) + 1
    changed_rows(table, fingerprint(table + 1))
    address = table.unsafe_buffer_pointer()
    assert jax.jit(jnp.negative, donate_argnums=0)(table).unsafe_buffer_pointer() == address


def test_another_number_of_changed_rows_compiles_nothing(chunked, caplog):
    def ship(count):
        table = np.zeros((12, 3), np.float32)
        table[:count] = 1
        replay([jax.device_put(np.zeros_like(table)), jax.device_put(table)])

    ship(1)
    with jax.log_compiles():
        for count in (0, 2, 7, 12):
            ship(count)
    assert not caplog.records


@pytest.mark.parametrize("shape", [(4000,), (4000, 16)])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("count", [0, 1, 125, 2000, 3990, 4000])
def test_a_delta_is_about_the_size_of_its_rows(shape, dtype, count):
    base = np.zeros(shape, dtype)
    table = base.copy()
    table[np.random.default_rng(0).permutation(4000)[:count]] = 1
    size = sum(x.nbytes for x in replay([base, table])[0].values())
    assert size <= min(count * (table[0].nbytes + 4), table.nbytes) + 160


def test_a_pass_takes_little_memory_on_the_host():
    table = np.zeros((2**20, 16), np.float32)
    since = fingerprint(table)
    table[::1000] = 1
    changed_rows(table, since)
    tracemalloc.start()
    changed_rows(table, since)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 20


@pytest.mark.parametrize("dtype", ["float32", *slow("bfloat16", "float8_e5m2", "complex64")])
def test_no_program_copies_the_table(dtype):
    table = jax.ShapeDtypeStruct((2**22, 128), jnp.dtype(dtype))
    bits, rows = jax.eval_shape(shards.to_bits, table), np.zeros(64, np.int32)
    for program in [
        hashing.hash_on_device.lower(table, np.zeros(3, np.uint32), 2**16, RowPart((128,), (0,))),
        shards._gather.lower(table, rows),
        shards._scatter.lower(bits, rows, jax.ShapeDtypeStruct((64, 128), bits.dtype)),
    ]:
        assert program.compile().memory_analysis().temp_size_in_bytes < table.size / 20


def test_a_delta_out_of_its_place_is_refused(chunked):
    trees = [{"t": jnp.array(x)} for x in history(np.random.default_rng(0), "f4", [12] * 3, (3,))]
    first, second = replay(trees)
    since = fingerprint(trees)
    for tree, delta, message in [
        (trees[0], second, "'t' has other contents .* missing from the chain or out of order"),
        (trees[2], first, "missing from the chain or out of order"),
        (trees[1], first, "applied already"),
        ({"t": trees[0]["t"].at[11, 2].set(0)}, first, "has been changed"),
        ({"t": jnp.zeros((12, 4))}, first, r"is float32\[12, 4\], and should be float32\[12, 3\]"),
        ({"u": trees[0]["t"]}, first, "another tree: the tree has no 't'; only the tree has 'u'"),
    ]:
        with pytest.raises(ValueError, match=message):
            apply_delta(tree, delta, donate=True)
    same_trees(fingerprint(trees), since)


def test_a_damaged_delta_is_refused():
    base = np.zeros((9, 2), np.float32)
    delta = changed_rows(np.eye(9, 2, dtype=np.float32), fingerprint(base))
    for key, x in delta.items():
        damaged = [x[:-1], x.astype(np.float32) + 0.5, np.append(x, x[:1])]
        for i in range(len(x)):
            damaged.append(x.copy())
            damaged[-1][i] ^= 1 << i % 8
        for y in damaged:
            with pytest.raises(ValueError, match="is damaged"):
                apply_delta(base, delta | {key: y})
    with pytest.raises(ValueError, match="is damaged: it must have a vector of uint8 named 'data'"):
        apply_delta(base, {key: x for key, x in delta.items() if key != "data"})
    with pytest.raises(ValueError, match="has format version 2, and this release"):
        apply_delta(base, delta | {"version": np.uint32([2])})


def test_a_damaged_hash_only_ships_a_row_more():
    base = np.ones((9, 2), np.float32)
    since = fingerprint(base)
    since["data"][17] ^= 1
    same_bits(apply_delta(base, changed_rows(base, since)), base)


def test_what_a_delta_cannot_carry_is_refused_until_a_new_chain_starts():
    tensor = jaxops.DenseTensor.from_array(np.ones((2, 2), np.float32))
    for before, after, message in [
        ({"a": 1}, {"a": 1, "b": 2}, "only the tree has 'b'"),
        ({"a": 1, "b": 2}, {"a": 1, "b": None}, "the tree has no 'b'"),
        (["sum"], ["mean"], "'0' is 'mean' in the tree, and was 'sum'"),
        (*(jaxops.SelectedRows([1], n, [1.0]) for n in (2, 3)), "height of .* is 3 in the tree"),
        (*(jaxops.quantize_rows(np.ones((1, 64 // n), "f4"), bits=n) for n in (8, 4)), "bits of"),
        (tensor, tensor[::-1], "dims, strides and offset"),
    ]:
        with pytest.raises(ValueError, match=f"since is for another tree: .*{message}.* new chain"):
            changed_rows(after, fingerprint(before))
        replay([after, after])


def test_bad_arguments_are_named():
    x = np.ones(2)
    since = fingerprint(x)
    for call, message in [
        (lambda: apply_delta(x, since), "delta must be a delta, got a fingerprint"),
        (lambda: changed_rows(x, changed_rows(x, since)), "must be a fingerprint, got a delta"),
        (lambda: changed_rows(x, x), "since must be a fingerprint, .* got ndarray"),
        (lambda: apply_delta(x, (since, since)), "got tuple"),
        (lambda: fingerprint({"a": {1}}), "'a' must be an array, .* got set"),
        (lambda: fingerprint(type("Model", (), {"__call__": print})()), "got Model"),
        (lambda: fingerprint([2**64]), "up to 64 bits"),
        (lambda: fingerprint(np.array([None])), "got dtype object"),
        (lambda: jax.jit(fingerprint)(x), "outside jit"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="two leaves are named 'a/b'"):
        fingerprint({"a/b": 1, "a": {"b": 2}})


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("shape", [(), (3, 4)])
def test_a_delta_carries_weak_types(shape, donate, chunked):
    def leaves(*values):
        return [jnp.full(shape, x) for x in values]

    base, tree = leaves(1.0, 1.0, np.float32(1), 1.0), leaves(2.0, np.float32(1), 1.0, 1.0)
    rebuilt = apply_delta(base, changed_rows(tree, fingerprint(base)), donate=donate)
    assert [x.weak_type for x in rebuilt] == [True, False, True, True]


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="masked array"):
        fingerprint(np.ma.array([1.0, 2.0], mask=[0, 1]))
