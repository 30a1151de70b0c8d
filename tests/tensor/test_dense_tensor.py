import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import oracles
import recorded
from harness import close, same_bits
from jaxops import DenseTensor, DenseTensorMeta
from samples import DTYPES, random_index


def tensor(*shape, lod=()):
    return DenseTensor.from_array(np.arange(np.prod(shape), dtype=np.float32).reshape(shape), lod)


@pytest.mark.bit_exact
def test_recorded_views(backend):
    views, cases = [], recorded.load("views")
    for case in cases:
        t = base = tensor(*case["base_shape"])
        for step in case["steps"]:
            if step["op"] == "index":
                t = t[tuple(slice(*k) if isinstance(k, list) else k for k in step["key"])]
            elif step["op"] == "transpose":
                t = t.transpose(step["perm"])
            else:
                t = t.as_strided(step["shape"], step["strides"], step["offset"])
        assert t.is_shared_with(base)
        assert list(t.shape) == case["shape"]
        if t.numel:
            assert (list(t.strides), t.offset) == (case["strides"], case["offset"])
            strides = [4 * stride for stride in t.strides]
            like = np.lib.stride_tricks.as_strided(np.float32([0]), t.shape, strides)
            assert t.is_contiguous == like.flags.c_contiguous
        views.append(t)
    for values, case in zip(jax.jit(lambda ts: [t.to_array() for t in ts])(views), cases):
        same_bits(values, recorded.array(case["values"]))


def test_random_views_read_and_write_as_numpy_does_without_a_gather():
    rng, views, expected = np.random.default_rng(0), [], []
    for _ in range(60):
        t = tensor(*rng.choice([1, 4, 6, 7], rng.integers(1, 5)))
        view = base = np.array(t.holder).reshape(t.shape)
        for _ in range(2):
            if view.size and view.ndim:
                perm = rng.permutation(view.ndim)
                t, view = t.transpose(perm), view.transpose(perm)
                index = random_index(rng, view.shape)
                t, view = t[index], view[index if ... in index else (*index, ...)]
        views.append(t)
        before = view.copy()
        view[...] = -1 - before
        expected.append((before, base.ravel()))
    with jaxops.backend("xla"):
        assert "gather" not in jax.jit(lambda ts: [t.data() for t in ts]).lower(views).as_text()
        overlapping = tensor(9).as_strided((3, 4), (2, 1))
        assert "gather" in jax.jit(DenseTensor.data).lower(overlapping).as_text()
        run = jax.jit(lambda ts: [(t.data(), t.set(..., -1 - t.data()).holder) for t in ts])
        jax.tree.map(same_bits, run(views), expected)


def test_random_strides_read_as_numpy_does_and_refuse_exactly_the_overlaps(backend):
    rng, t, refused = np.random.default_rng(1), tensor(60), 0
    for _ in range(25):
        dims, strides = rng.integers(1, 4, 3), rng.integers(-7, 8, 3)
        positions = oracles.strided(np.arange(100), dims, strides, 50) - 50
        view = t.as_strided(dims, strides, -positions.min())
        positions -= positions.min()
        close(view.to_array(), positions)
        if np.unique(positions).size < positions.size:
            refused += 1
            with pytest.raises(ValueError, match="overlap"):
                view.set(..., 0)
        else:
            close(
                view.set(..., -positions).holder,
                oracles.assign(np.arange(60), positions, -positions),
            )
    assert 0 < refused < 25


def test_overlapping_views_sum_their_gradients(backend):
    close(
        jax.grad(lambda t: t.as_strided((3, 2), (1, 1)).data().sum())(tensor(4)).data(),
        [1, 2, 2, 1],
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype, x64):
    x = np.arange(6).reshape(2, 3).astype(jnp.dtype(dtype))
    t = DenseTensor.from_array(x).transpose()[::-2]
    same_bits(t.data(dtype), x.T[::-2])
    same_bits(t.set(0, 1).holder, oracles.assign(x, np.s_[:, 2], 1).ravel())


def test_a_write_cannot_reach_a_tensor_saved_for_the_backward_pass():
    def loss(t):
        square = t.to_array() ** 2
        return square.sum() + 0 * t.set(..., 100).to_array().sum()

    t = tensor(3)
    close(jax.grad(loss)(t).to_array(), [0, 2, 4])
    close(t.to_array(), [0, 1, 2])


def test_it_passes_through_transformations():
    t = tensor(4, 2, lod=[[0, 1, 4]])
    close(jax.grad(lambda t: t[:, 1].data().sum(), allow_int=True)(t).data(), [[0, 1]] * 4)
    scanned, _ = jax.lax.scan(lambda t, i: (t.set(i, -1), None), t, jnp.array([0, 3]))
    close(scanned.data()[:, 0], [-1, 2, 4, -1])
    assert scanned.recursive_sequence_lengths() == [[1, 3]]
    batch = jax.vmap(lambda x: DenseTensor.from_array(x)[::-1])(jnp.eye(2))
    close(batch.to_array(), [[0, 1], [1, 0]])
    assert jax.jit(lambda t: t[1].is_shared_with(t) and not t.set(0, 1).is_shared_with(t))(t)


def test_resize_meta_and_storage():
    t = tensor(2, 3, lod=[[0, 2]])
    smaller, larger = t.resize((2, 2)), t[1].resize((4,))
    assert smaller.is_shared_with(t)
    close(smaller.data(), [[0, 1], [2, 3]])
    assert (len(smaller.lod), t.resize((6,)).lod, larger.offset) == (1, (), 0)
    close(larger.data(), np.zeros(4))
    close(t.set_meta(DenseTensorMeta((2,), "float32", strides=(-2,), offset=5)).data(), [5, 3])
    assert t.contiguous() is t
    assert t.transpose().contiguous().strides == (2, 1)
    assert t[0, 0].meta.is_scalar
    assert t[:0].data().shape == (0, 3)
    assert len({t.meta, DenseTensorMeta([np.int64(2), 3], np.float32)}) == 1
    assert t.storage_properties.devices == t.holder.devices()
    assert jax.jit(lambda t: t.storage_properties.nbytes)(t) == 24


def test_resize_keeps_a_strided_view_of_those_dims_and_a_lod_that_still_fits():
    t = tensor(2, 3, lod=[[0, 1, 2]])
    strided = t[:, ::-2]
    close(strided.resize((2, 2)).data(), [[2, 0], [5, 3]])
    for kept in (strided.resize((2, 2)), t.resize((2, 9)), t.resize((2,))):
        assert kept.recursive_sequence_lengths() == [[1, 1]]


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float16", "complex64"])
def test_another_dtype_in_the_meta_reads_the_same_bytes(dtype):
    t = tensor(7)
    expected = np.frombuffer(np.asarray(t).tobytes(), dtype, count=3)[1:]
    meta = DenseTensorMeta((2,), dtype, offset=1)
    same_bits(t.set_meta(meta).data(), expected)
    same_bits(jax.jit(lambda t: t.set_meta(meta))(t).data(), expected)


def test_set_meta_takes_a_lod():
    t = tensor(2, 3, lod=[[0, 2]])
    flat = t.set_meta(DenseTensorMeta((6,), "float32"), [[0, 1, 6]])
    assert (flat.recursive_sequence_lengths(), flat.is_shared_with(t)) == ([[1, 5]], True)
    assert t.set_meta(t.meta, []).lod == ()


def test_allocate_keeps_a_holder_that_will_do():
    t = tensor(2, 3, lod=[[0, 2]])
    assert t.allocate() is t.allocate("float32", 6) is t
    roomy, other = t[:, 1:].allocate(requested_size=6), t.allocate("int8")
    assert (roomy.holder.size, roomy.offset, roomy.recursive_sequence_lengths()) == (6, 0, [[2]])
    assert roomy.resize((6,)).is_shared_with(roomy)
    same_bits(other.data(), np.zeros((2, 3), np.int8))


def test_storage_properties_are_set_by_moving_the_holder():
    devices, t = jax.devices("cpu"), tensor(4, 2, lod=[[0, 1, 4]]).transpose([0, 1])
    mesh = jax.sharding.Mesh(devices, "x")
    for placement, where in [
        (devices[1], devices[1:2]),
        (jax.NamedSharding(mesh, jax.P("x")), devices),
    ]:
        moved = t.set_storage_properties(placement)
        assert moved.storage_properties.devices == moved.lod[0].devices() == set(where)
        close(jaxops.sequence_pool(moved, "SUM").data(), [[0, 1], [12, 15]])


def test_from_array_keeps_the_lod_of_a_tensor():
    t = tensor(3, lod=[[0, 1, 3]])
    assert DenseTensor.from_array(t).recursive_sequence_lengths() == [[1, 2]]
    assert DenseTensor.from_array(t, []).lod == ()


@pytest.mark.exhaustive
def test_the_tensors_of_a_running_paddle(paddle):
    ids = paddle.to_tensor([[0], [1], [3]])
    ids.get_tensor().set_lod([[0, 2, 3]])
    for source in (ids, ids.get_tensor()):
        t = DenseTensor.from_array(source)
        assert (t.tolist(), t.recursive_sequence_lengths()) == ([[0], [1], [3]], [[2, 1]])
    halves = paddle.to_tensor([1.5, -2.0]).astype("bfloat16")
    same_bits(DenseTensor.from_array(halves).data(), jnp.bfloat16([1.5, -2]))
    start, ends = paddle.to_tensor([1]), paddle.to_tensor([3])
    close(jaxops.set_value(jnp.zeros(4), halves, starts=[start], ends=ends), [0, 1.5, -2, 0])
    close(jaxops.setitem(jnp.zeros(2), halves < 0, 1), [0, 1])
    close(DenseTensor.from_array(paddle.arange(4).reshape([2, 2]).T).data(), [[0, 2], [1, 3]])
    with pytest.raises(ValueError, match="x64"):
        DenseTensor.from_array(paddle.to_tensor([2**40]))


def test_another_module_named_paddle(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", types.ModuleType("paddle"))
    monkeypatch.delitem(sys.modules, "paddle.base", raising=False)
    assert DenseTensor.from_array([1, 2]).tolist() == [1, 2]


def test_operators_keep_the_lod():
    lod = [[0, 1, 3]]
    codes = DenseTensor.from_array(np.int8([1, 0, 1]), lod)
    results = [
        (jaxops.set_value(codes, 5, starts=[2], ends=[3]), [1, 0, 5]),
        (jaxops.setitem(codes, [0], 5), [5, 0, 1]),
        (jaxops.dequantize_log(codes, [2.0, 3.0]), [3, 2, 3]),
        (jaxops.embedding(codes, [[2.0], [3.0]]), [[3], [2], [3]]),
    ]
    for result, expected in results:
        close(np.asarray(result), expected)
        assert [level.tolist() for level in result.lod] == lod


def test_a_view_keeps_the_lod_only_if_axis_0_is_as_it_was():
    t = tensor(3, 3, lod=[[0, 1, 3]])
    kept = [t[:], t[0:3, ::-1], t[..., None], t[:, 1], t.transpose([0, 1]), t[:, ::2].contiguous()]
    lost = [t[1:], t[::-1], t[None], t[0], t.transpose(), t.as_strided((3, 3), (3, 1))]
    assert [len(view.lod) for view in kept] == [1] * 6
    assert [len(view.lod) for view in lost] == [0] * 6


def test_the_layout_survives_views_and_operators():
    t = DenseTensor(np.int8([1, 0, 1]), DenseTensorMeta((3,), "int8", layout="NHWC"), [[0, 3]])
    results = [t[::2].contiguous(), t.resize((9,)), t.set(0, 1), jaxops.embedding(t, [2.0, 3.0])]
    results += [jaxops.dequantize_log(t, [2.0, 3.0]), jaxops.sequence_pool(t, "SUM")]
    assert {result.meta.layout for result in results} == {"NHWC"}


def test_sharing_is_of_buffers_and_not_of_array_objects():
    t = tensor(4)
    alias = jax.make_array_from_single_device_arrays((4,), t.holder.sharding, [t.holder])
    assert alias is not t.holder
    assert t.is_shared_with(DenseTensor(alias, t.meta))
    assert not t.is_shared_with(tensor(4))
    assert not tensor(0).is_shared_with(tensor(0))


def test_dlpack():
    t = tensor(2, 3).transpose()
    close(jnp.from_dlpack(t), [[0, 3], [1, 4], [2, 5]])


def test_dlpack_with_pytorch(torch):
    t = tensor(2, 3).transpose()
    assert torch.from_dlpack(t).tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: DenseTensorMeta((-1,), "float32"), ValueError, "dims must not be negative"),
        (lambda t: DenseTensorMeta((1,), "float32", strides=(1, 1)), ValueError, "strides must"),
        (lambda t: DenseTensorMeta((1,), "float32", offset=-1), ValueError, "offset must"),
        (lambda t: DenseTensorMeta((1,), "float32", layout="X"), ValueError, "layout must"),
        (lambda t: DenseTensorMeta((1,), str), TypeError, "dtype must"),
        (lambda t: DenseTensor(t.data(), t.meta), ValueError, "holder must be flat"),
        (lambda t: DenseTensor([1], t.meta), TypeError, "holder's dtype"),
        (lambda t: t.set_meta(DenseTensorMeta((1,), "int64")), TypeError, "x64"),
        (lambda t: t.set_meta(DenseTensorMeta((3,), "complex64")), ValueError, "leaves its holder"),
        (lambda t: t.set_meta(t.meta, [[0, 3]]), ValueError, "must end at 2"),
        (lambda t: t.allocate(requested_size=3), ValueError, "at least 4, got 3"),
        (lambda t: t.reset_lod([[0]]), ValueError, "must end at 2"),
        (lambda t: t.as_strided((4, 2), (1, 1)), ValueError, "leaves its holder"),
        (lambda t: t.as_strided((2,), (-1,)), ValueError, "leaves its holder"),
        (lambda t: t.transpose().resize((4,)), ValueError, "must be contiguous"),
        (lambda t: jax.vmap(t.from_array)(t.data()).resize((9,)), ValueError, "inside vmap"),
        (lambda t: jax.vmap(t.from_array)(t.data()).set(0, 1), ValueError, "set: .* inside vmap"),
        (lambda t: t.transpose([0, 0]), ValueError, "repeat"),
        (lambda t: t.data("int32"), TypeError, "holds float32, not int32"),
        (lambda t: t[[0]], TypeError, "array or mask"),
        (lambda t: t.reset_lod([[1, 2]]), ValueError, "must start at 0"),
        (lambda t: t.reset_lod([[0, 3, 2]]), ValueError, "must not decrease"),
        (lambda t: t.reset_lod([jnp.array([0, 1])]), ValueError, "must end at 2"),
        (lambda t: t.reset_lod([[0, 1], [0, 1, 2]]), ValueError, "level 0 must end at 2"),
        (lambda t: t.reset_lod([0, 2]), TypeError, "list of levels"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(tensor(2, 2))
