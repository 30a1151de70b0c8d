"""Whether a compiled step costs its batch or its table."""

import re

import jax

from steps import step_of

# A height that no other axis has, and so large that a table dwarfs every temporary of a batch.
TALL = 500_009

# What hands an array on, or writes a part of it in place.
_IN_PLACE = {
    *("parameter", "constant", "get-tuple-element", "bitcast", "fusion", "call", "conditional"),
    *("while", "custom-call", "dynamic-update-slice", "scatter"),
}


def passes_over_the_table(compiled, height=TALL):
    """The operations that make a whole array of that height, and any temporaries of its size."""
    found = set(re.findall(rf"= \w+\[{height}[\d,]*\]\S* ([\w-]+)\(", compiled.as_text()))
    assert "parameter" in found, "the step has no array of that height"
    is_large = compiled.memory_analysis().temp_size_in_bytes >= height
    return found - _IN_PLACE | ({"temporaries"} if is_large else set())


def copies_of(compiled, shape):
    return re.findall(rf"\[{','.join(map(str, shape))}\]\S* copy\(", compiled.as_text())


def compile_step(opt, loss, params, *batch, donate=(0, 1)):
    step = step_of(opt, loss)
    state = jax.eval_shape(lambda p, *b: step(p, opt.init(p), *b)[1], params, *batch)
    return jax.jit(step, donate_argnums=donate).lower(params, state, *batch).compile()


LARGE = {"table": jax.ShapeDtypeStruct((10**6, 64), "f"), "w": jax.ShapeDtypeStruct((64,), "f")}


def passes_of_a_step(opt, loss, ids_shape=(256,), **options):
    """`passes_over_the_table` of a step on the `LARGE` parameters."""
    ids = jax.ShapeDtypeStruct(ids_shape, "i")
    compiled = compile_step(opt, loss, LARGE, ids, **options)
    return passes_over_the_table(compiled, LARGE["table"].shape[0])
