"""Handing back the values of a row-sparse array as they are stored."""

from jaxops.primitives.core.identity import define_identity

get_tensor_p = define_identity("get_tensor_from_selected_rows", differentiable=True)
