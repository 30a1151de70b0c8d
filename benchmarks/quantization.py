"""Decoding, encoding and looking up quantized tables, and their errors on real ones."""

import functools
import itertools
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.measure import jitted, target
from benchmarks.sizes import sized
from benchmarks.workload import workload

TOKEN_TABLES = {
    "sentence-transformers/all-MiniLM-L6-v2": "embeddings.word_embeddings.weight",
    "distilbert/distilgpt2": "transformer.wte.weight",
}
TOKEN_TABLES = sized(TOKEN_TABLES, tiny={})
FORMATS = {
    "8 bits": jaxops.quantize_rows,
    "4 bits": functools.partial(jaxops.quantize_rows, bits=4),
    "fitted": jaxops.quantize_log,
    "log2": functools.partial(jaxops.quantize_log, method="log2"),
}


def decoding(rng):
    codes, dictionary = (
        rng.integers(-128, 128, sized(2**25, tiny=2**16), np.int8),
        rng.random(128, np.float32),
    )
    calls = {"jaxops": jitted(jaxops.dequantize_log, codes, dictionary)}
    if paddle := measure.peer("paddle"):
        tensors = paddle.to_tensor(codes), paddle.to_tensor(dictionary)
        calls["Paddle"] = lambda: paddle._C_ops.dequantize_log(*tensors)
    expected = np.concatenate([dictionary, -dictionary])[codes.view(np.uint8)]
    assert all(np.array_equal(call(), expected) for call in calls.values())
    times = measure.race(calls | {"a bare cast": jitted(lambda x: x.astype(jnp.float32), codes)})
    for who, goal in {"a bare cast": 0.8, "Paddle": 4}.items():
        if who in times:
            name = f"decoding 2^25 codes ({times['jaxops']:.0f} ms), speed over {who}"
            yield target(name, times[who] / times["jaxops"], at_least=goal)


def lookup():
    table, batches, *_ = workload()
    tables = {"quantized": jaxops.quantize_log(table), "float32": jnp.asarray(table)}
    np.testing.assert_allclose(
        jaxops.embedding(batches[0], tables["quantized"]), table[batches[0]], atol=0.02
    )

    def looker(table):
        look_up, ids = jax.jit(jaxops.embedding), itertools.cycle(jax.device_put(list(batches)))
        return lambda: look_up(next(ids), table).block_until_ready()

    times = measure.race({name: looker(table) for name, table in tables.items()})
    name = f"quantized lookup ({times['quantized']:.2f} ms), time over float32"
    yield target(name, times["quantized"] / times["float32"], at_most=1)


def encoding(rng):
    table = rng.standard_normal((sized(250_000, tiny=500), 768), np.float32)
    for name, quantize in FORMATS.items():
        tracemalloc.start()
        start = time.perf_counter()
        codes = jax.tree.leaves(quantize(table))[0].block_until_ready()
        seconds, (_, peak) = time.perf_counter() - start, tracemalloc.get_traced_memory()
        tracemalloc.stop()
        yield target(f"encoding 250,000 x 768, {name}, seconds", seconds, at_most=60)
        # tracemalloc sees NumPy's memory but not JAX's copy of the codes.
        yield target("  extra memory, in tables", (peak + codes.nbytes) / table.nbytes, at_most=1)


def percent_errors(table, quantized):
    """Of the table and of its worst row, and the share of rows whose error is over 1%."""
    decoded = np.asarray(jaxops.accept_quantized(lambda x: x)(quantized))
    errors, sizes = (np.linalg.norm(np.float64(x), axis=1) for x in (decoded - table, table))
    whole, by_row = np.linalg.norm(errors) / np.linalg.norm(sizes), errors / sizes
    return [100 * float(x) for x in (whole, by_row.max(), np.mean(by_row > 0.01))]


def accuracy():
    hub = measure.peer("huggingface_hub")
    if hub is None or (safetensors := measure.peer("safetensors")) is None:
        return
    for model, key in TOKEN_TABLES.items():
        with safetensors.safe_open(hub.hf_hub_download(model, "model.safetensors"), "np") as file:
            table = file.get_tensor(key)
        found = {name: percent_errors(table, quantize(table)) for name, quantize in FORMATS.items()}
        rows = [[name, *errors] for name, errors in found.items()]
        measure.table(f"{model} (%)", ["Format", "Error", "Worst row", "Rows over 1%"], rows)
        yield target(f"{model}, % error of fitted", found["fitted"][0], at_most=0.8)
        over_log2 = found["fitted"][1] / found["log2"][1]
        yield target("  its worst row, over that of log2", over_log2, at_most=1.5)
        yield target("  % error of the worst row in 8 bits", found["8 bits"][1], at_most=1)


def main():
    rng = np.random.default_rng(0)
    measure.targets([*decoding(rng), *lookup(), *encoding(rng), *accuracy()])
