"""PaddlePaddle's tensor operators as JAX primitives, with row-sparse embedding gradients."""

from jaxops import eqx, keras, linen, nnx, optim, tree
from jaxops._frontend import pickles as _pickles
from jaxops._frontend.pickles import _unpickle as _unpickle
from jaxops.autodiff.grad import explain_grad, grad, value_and_grad
from jaxops.explain.step import explain_step
from jaxops.lookups.accept_quantized import accept_quantized
from jaxops.lookups.rows_read import rows_read
from jaxops.lookups.sharded_lookups import sharded_lookups
from jaxops.ops.dequantize_log import dequantize_log
from jaxops.ops.embedding import embedding
from jaxops.ops.embedding_bag import embedding_bag
from jaxops.ops.embedding_grad_sparse import embedding_grad_sparse
from jaxops.ops.get_tensor_from_selected_rows import get_tensor_from_selected_rows
from jaxops.ops.hash_ids import hash_ids
from jaxops.ops.merge_selected_rows import merge_selected_rows
from jaxops.ops.quantize_log import quantize_log
from jaxops.ops.quantize_rows import quantize_rows
from jaxops.ops.sequence_pool import sequence_pool
from jaxops.ops.set_value import set_value, set_value_with_tensor, setitem
from jaxops.ops.share_data import share_data
from jaxops.paddle_files.load import load_paddle
from jaxops.paddle_files.placeholder import Placeholder
from jaxops.paddle_files.save import save_paddle
from jaxops.primitives.core.backend import backend
from jaxops.sparse.selected_rows import SelectedRows
from jaxops.tables.deltas.chain import apply_delta, changed_rows, fingerprint
from jaxops.tables.ids.claims import Claims
from jaxops.tables.ids.vocabulary import Vocabulary
from jaxops.tables.log_quantized import LogQuantized
from jaxops.tables.row_quantized import RowQuantized
from jaxops.tensor.dense_tensor import DenseTensor
from jaxops.tensor.meta import DenseTensorMeta
from jaxops.training.collectives import pmean, psum
from jaxops.training.step import make_step
from jaxops.training.updates import apply_updates

__version__ = "0.2.0"

__all__ = [
    "Claims",
    "DenseTensor",
    "DenseTensorMeta",
    "LogQuantized",
    "Placeholder",
    "RowQuantized",
    "SelectedRows",
    "Vocabulary",
    "accept_quantized",
    "apply_delta",
    "apply_updates",
    "backend",
    "changed_rows",
    "dequantize_log",
    "embedding",
    "embedding_bag",
    "embedding_grad_sparse",
    "eqx",
    "explain_grad",
    "explain_step",
    "fingerprint",
    "get_tensor_from_selected_rows",
    "grad",
    "hash_ids",
    "keras",
    "linen",
    "load_paddle",
    "make_step",
    "merge_selected_rows",
    "nnx",
    "optim",
    "pmean",
    "psum",
    "quantize_log",
    "quantize_rows",
    "rows_read",
    "save_paddle",
    "sequence_pool",
    "set_value",
    "set_value_with_tensor",
    "setitem",
    "sharded_lookups",
    "share_data",
    "tree",
    "value_and_grad",
]

_pickles.store_as_members_of(
    __name__, DenseTensor, DenseTensorMeta, LogQuantized, RowQuantized, SelectedRows
)
_pickles.store_as_members_of(__name__, Claims, Placeholder, Vocabulary)
_pickles.answer_to_old_names()
