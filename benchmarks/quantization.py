"""Decoding, encoding and looking up log-quantized tables."""

import itertools
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure
from benchmarks.measure import jitted, target
from benchmarks.workload import workload

TOKEN_TABLES = {
    "sentence-transformers/all-MiniLM-L6-v2": "embeddings.word_embeddings.weight",
    "distilbert/distilgpt2": "transformer.wte.weight",
}


def decoding(rng):
    codes, dictionary = rng.integers(-128, 128, 2**25, np.int8), rng.random(128, np.float32)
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
    table = rng.standard_normal((250_000, 768), np.float32)
    for method in ("fitted", "log2"):
        tracemalloc.start()
        start = time.perf_counter()
        codes = jaxops.quantize_log(table, method=method).codes.block_until_ready()
        seconds, (_, peak) = time.perf_counter() - start, tracemalloc.get_traced_memory()
        tracemalloc.stop()
        yield target(f"encoding 250,000 x 768 by {method}, seconds", seconds, at_most=60)
        # tracemalloc sees NumPy's memory but not JAX's copy of the codes.
        yield target("  extra memory, in tables", (peak + codes.nbytes) / table.nbytes, at_most=1)


def accuracy():
    hub = measure.peer("huggingface_hub")
    if hub is None or (safetensors := measure.peer("safetensors")) is None:
        return
    for model, key in TOKEN_TABLES.items():
        with safetensors.safe_open(hub.hf_hub_download(model, "model.safetensors"), "np") as file:
            table = file.get_tensor(key)
        fitted, log2 = (
            np.linalg.norm(np.float64(jaxops.dequantize_log(*quantized) - table))
            * (100 / np.linalg.norm(np.float64(table)))
            for quantized in (jaxops.quantize_log(table, method=m) for m in ("fitted", "log2"))
        )
        yield target(f"{model}, % error (log2: {log2:.2f})", fitted, at_most=0.8)


def main():
    rng = np.random.default_rng(0)
    measure.targets([*decoding(rng), *lookup(), *encoding(rng), *accuracy()])
