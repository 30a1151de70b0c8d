"""What a user's type checker must know about jaxops. It is checked, never run:

    mypy --warn-unused-ignores --follow-imports=silent .ci/typed_usage.py

If a result decays to ``Any``, its ``assert_type`` fails. If an argument does, the error that its
``type: ignore`` expects goes missing, and the unused comment fails.
"""

from typing import Any, NamedTuple, assert_type

import jax
import jax.numpy as jnp
import numpy as np
from flax.training.train_state import TrainState

import jaxops
from jaxops import DenseTensor, DenseTensorMeta, LogQuantized, SelectedRows


def lookups(array: jax.Array, host: np.ndarray, tensor: DenseTensor, codes: LogQuantized) -> None:
    assert_type(jaxops.embedding(array, array), jax.Array)
    assert_type(jaxops.embedding(host, host, padding_idx=np.int64(0)), jax.Array)
    assert_type(jaxops.embedding([[0, 1], [2, 3]], [[0.5], [1]], padding_idx=None), jax.Array)
    assert_type(jaxops.embedding(3, tensor), jax.Array)
    assert_type(jaxops.embedding(tensor, codes), DenseTensor)
    assert_type(jaxops.embedding_bag(tensor, array, mode="max"), jax.Array)
    assert_type(jaxops.embedding_bag(array, array, tensor), jax.Array)
    assert_type(jaxops.embedding_bag(range(3), codes, [0, 3], per_sample_weights=host), jax.Array)
    table_type = jax.ShapeDtypeStruct((4, 2), jnp.float32)
    assert_type(jaxops.embedding_grad_sparse(host, table_type, array), SelectedRows)

    jaxops.embedding(1.5, array)  # type: ignore[call-overload]
    jaxops.embedding(array, {"table": array})  # type: ignore[call-overload]
    jaxops.embedding(array, array, padding_idx=1.0)  # type: ignore[call-overload]
    jaxops.embedding_bag([0.5], array)  # type: ignore[list-item]
    jaxops.embedding_grad_sparse(array, array, None)  # type: ignore[arg-type]


def row_sparse(array: jax.Array, tensor: DenseTensor, rows: SelectedRows) -> None:
    assert_type(jaxops.merge_selected_rows(rows), SelectedRows)
    assert_type(jaxops.get_tensor_from_selected_rows(rows), jax.Array)
    assert_type(jaxops.share_data(array), jax.Array)
    assert_type(jaxops.share_data(1.0), jax.Array)
    assert_type(jaxops.share_data(rows), SelectedRows)
    assert_type(jaxops.share_data(tensor), DenseTensor)

    jaxops.merge_selected_rows(array)  # type: ignore[arg-type]
    jaxops.share_data(None)  # type: ignore[call-overload]
    jaxops.embedding(array, rows)  # type: ignore[call-overload]


def assignments(array: jax.Array, host: np.ndarray, tensor: DenseTensor) -> None:
    assert_type(jaxops.setitem(array, (slice(None, None, -2), None, 3, ...), 1), jax.Array)
    assert_type(jaxops.setitem(array, np.s_[1:, ::2], [[1], [2]]), jax.Array)
    assert_type(jaxops.setitem(host, jax.ds(array, 3), tensor), jax.Array)
    assert_type(jaxops.setitem(tensor, ([0, 2], array > 0), host), DenseTensor)
    assert_type(jaxops.set_value(array, [1.0], starts=[np.int32(0)], ends=host), jax.Array)
    assert_type(jaxops.set_value(tensor, [1, 2], shape=(2, 1)), DenseTensor)
    assert_type(jaxops.set_value_with_tensor(array, tensor, axes=range(2)), jax.Array)
    assert_type(jaxops.set_value_with_tensor(tensor, array), DenseTensor)

    jaxops.setitem(array, {0}, 1)  # type: ignore[call-overload]
    jaxops.setitem(array, 0, None)  # type: ignore[call-overload]
    jaxops.set_value(array, 1, starts=0)  # type: ignore[call-overload]
    jaxops.set_value_with_tensor(None, array)  # type: ignore[call-overload]


def quantization(array: jax.Array, tensor: DenseTensor) -> None:
    table = assert_type(jaxops.quantize_log(tensor, method="log2"), LogQuantized)
    assert_type(jaxops.dequantize_log(*table), jax.Array)
    assert_type(jaxops.dequantize_log(tensor, [0.5, 2.0]), DenseTensor)

    jaxops.quantize_log(None)  # type: ignore[arg-type]
    jaxops.dequantize_log(0.5, array)  # type: ignore[call-overload]


def dense_tensors(array: jax.Array, host: np.ndarray) -> None:
    meta = DenseTensorMeta([2, np.int64(3)], jnp.float32, strides=(1, 2))
    tensor = DenseTensor(host, meta, lod=[[0, 1], array])
    assert_type(DenseTensor.from_array([[1.0, 2.0]]), DenseTensor)
    assert_type(tensor[::-1, None, 0].transpose().set(array, 1.0), DenseTensor)
    assert_type(tensor.as_strided((2,), (1,)).data("float32"), jax.Array)
    assert_type(tensor.lod, tuple[jax.Array, ...])
    assert_type(tensor.shape, tuple[int, ...])
    assert_type(tensor.storage_properties.nbytes, int)
    assert_type(jaxops.sequence_pool(tensor, "SUM", pad_value=-1), DenseTensor)

    tensor[[0, 1]]  # type: ignore[index]
    tensor.resize(6)  # type: ignore[arg-type]
    DenseTensor.from_array(None)  # type: ignore[arg-type]
    DenseTensorMeta((2,), None)  # type: ignore[arg-type]
    jaxops.sequence_pool(array, "SUM")  # type: ignore[arg-type]


def tables(array: jax.Array, host: np.ndarray, params: dict[str, jax.Array]) -> None:
    vocabulary, opt = jaxops.Vocabulary(8, min_count=2), jaxops.optim.adam(0.1)
    assert_type(vocabulary.assign(["a", "b"]), tuple[np.ndarray, np.ndarray])
    assert_type(vocabulary.claim(host), tuple[np.ndarray, jaxops.Claims])
    assert_type(vocabulary.lookup_sequences([host, [1]]), DenseTensor)
    assert_type(jaxops.optim.reset_rows(opt, params, (), {})[0], dict[str, jax.Array])
    assert_type(jaxops.optim.grow(opt, params, (), {})[0], dict[str, jax.Array])
    delta = jaxops.changed_rows(params, jaxops.fingerprint(params))
    assert_type(jaxops.apply_delta(params, delta), dict[str, jax.Array])
    small = assert_type(jaxops.quantize_rows(array, bits=4), jaxops.RowQuantized)
    assert_type(jaxops.embedding_bag(array, small), jax.Array)

    vocabulary.assign(0.5)  # type: ignore[call-overload]
    jaxops.apply_delta(params, None)  # type: ignore[arg-type]
    jaxops.quantize_rows(None)  # type: ignore[arg-type]


class Model(NamedTuple):
    table: jax.Array
    bias: jax.Array


def loss(model: Model, ids: jax.Array) -> jax.Array:
    return (model.table[ids] + model.bias).sum()


def loss_and_count(model: Model, ids: jax.Array) -> tuple[jax.Array, int]:
    return loss(model, ids), ids.size


def gradients(model: Model, ids: jax.Array) -> None:
    grads = assert_type(jaxops.grad(loss)(model, ids), Model)
    assert_type(jaxops.grad(loss, sparse=True)(model, ids=ids), Model)
    assert_type(jaxops.grad(loss_and_count, has_aux=True)(model, ids), tuple[Model, int])
    assert_type(jaxops.value_and_grad(loss)(model, ids), tuple[jax.Array, Model])
    both = jaxops.value_and_grad(loss_and_count, has_aux=True)
    assert_type(both(model, ids), tuple[tuple[jax.Array, int], Model])
    if isinstance(grads.table, SelectedRows):
        assert_type(grads.table.to_dense(), jax.Array)

    # The type is unknown for a loss without annotations, and for any argument but the first.
    assert_type(jaxops.grad(lambda model, ids: loss(model, ids))(model, ids), Any)
    assert_type(jaxops.grad(loss, (0, 1), allow_int=True)(model, ids), Any)
    assert_type(jaxops.value_and_grad(loss, 1, allow_int=True)(model, ids), tuple[jax.Array, Any])

    jaxops.grad(loss)(ids, ids)  # type: ignore[arg-type]
    jaxops.value_and_grad(loss)(model)  # type: ignore[call-arg]


def steps(model: Model, state: tuple[jax.Array], host: np.ndarray, linen: TrainState) -> None:
    opt = jaxops.optim.adam(0.1)
    step = jaxops.make_step(loss, opt)
    assert_type(step(model, state, host), tuple[Model, tuple[jax.Array], jax.Array])
    assert_type(step.lower(model, state, host), jax.stages.Lowered)
    assert_type(step.trace(model, state, host), jax.stages.Traced)
    step.eval_shape(model, state, host)
    with_aux = jaxops.make_step(loss_and_count, opt, has_aux=True)
    assert_type(with_aux(model, state, ids=host)[2], tuple[jax.Array, int])
    assert_type(jaxops.make_step(lambda model: model.bias, opt)(model, state)[0], Model)

    def linen_loss(state: TrainState, ids: jax.Array) -> jax.Array:
        return state.params["table"][ids].sum()

    linen_step = jaxops.linen.make_step(linen_loss)
    assert_type(linen_step(linen, host), tuple[TrainState, jax.Array])
    assert_type(linen_step.lower(linen, host), jax.stages.Lowered)

    step(model)  # type: ignore[call-arg]
