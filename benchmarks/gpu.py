"""The kernels on a GPU, timed on the device, with data well beyond the L2 cache."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import measure, peers, step
from benchmarks.measure import Stepper, target

HEIGHT, WIDTH, COUNT, MOVED_ROWS = 10_000_000, 128, 65_536, 2**21
KERNELS, REPEATS = "pallas", 20


def device_ms(call):
    """The time that the GPU's streams are busy for one call, from a profile."""
    call()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(REPEATS):
                call()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    streams = [line for plane in planes for line in plane.lines if line.name.startswith("Stream")]
    busy = sum(event.duration_ns for line in streams for event in line.events)
    assert busy, "the profile has no GPU events; is CUPTI installed?"
    return busy / REPEATS / 1e6


def both_ways(fun, state, *args):
    """The time of the kernels and of XLA's lowering, after checking that they agree."""
    times, results = [], []
    for backend in (KERNELS, "xla"):
        with jaxops.backend(backend):
            call = Stepper(fun, jax.tree.map(jnp.copy, state), [args])
        results.append(jax.tree.map(jnp.copy, call()))
        times.append(device_ms(call))
    for ours, theirs in zip(*map(jax.tree.leaves, results)):
        assert jnp.allclose(ours, theirs, rtol=1e-3, atol=1e-3)
    return times


def operators():
    rng, key = np.random.default_rng(0), jax.random.key(0)
    table, x = (jax.random.normal(key, (n * MOVED_ROWS, WIDTH)) for n in (2, 1))
    ids = jnp.asarray(rng.integers(0, len(table), MOVED_ROWS, np.int32))
    codes, levels = (x * 40).astype(jnp.int8), jnp.linspace(0, 1, 128)
    offsets, none = jnp.arange(0, MOVED_ROWS + 1, 16), jnp.zeros(())
    sparse, ragged = (
        jaxops.SelectedRows(ids, len(table), x),
        jaxops.DenseTensor.from_array(x, [offsets]),
    )
    bandwidth = 2 * x.nbytes / device_ms(lambda: jnp.copy(x).block_until_ready())
    # The function, its donated and other arguments, and the bytes it must move, in copies of x.
    calls = {
        "decoding": (lambda _, *a: jaxops.dequantize_log(*a), none, (codes, levels), 1.25),
        "row gather": (lambda _, *a: jaxops.embedding(*a), none, (ids, table), 2),
        "row assignment": (lambda t, v: jaxops.setitem(t, np.s_[::2], v), table, (x,), 2),
        "column assignment": (
            lambda t, v: jaxops.setitem(t, np.s_[:, ::2], v),
            table,
            (x.reshape(-1, WIDTH // 2),),
            None,
        ),
        "transposed view": (lambda _, t: t.transpose().to_array(), none, (ragged,), None),
        "bags": (lambda _, *a: jaxops.embedding_bag(*a), none, (ids, table, offsets), None),
        "sequence_pool": (
            lambda _, t: jaxops.sequence_pool(t, "SUM").holder,
            none,
            (ragged,),
            None,
        ),
        "merge": (lambda _, g: g.merge().value, none, (sparse,), None),
        "dense + sparse": (lambda t, g: t + g, table, (sparse,), None),
    }
    for name, (fun, state, args, moved) in calls.items():
        if state is none:  # the last result, which is only overwritten
            state = jax.tree.map(
                lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(fun, none, *args)
            )
        ours, xla = both_ways(fun, state, *args)
        yield target(f"{name} ({ours:.2f} ms), speed over XLA", xla / ours, at_least=1)
        if moved:
            yield target(
                "  share of copy bandwidth", moved * x.nbytes / ours / bandwidth, at_least=0.8
            )


def pytorch_ms(torch, data):
    call, _ = peers.pytorch("adam", *data, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(3):
        call()
    start.record()
    for _ in range(REPEATS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / REPEATS


def training():
    def adam_ms(backend, data):
        with jaxops.backend(backend):
            call = step.trainer(step.optimizer("adam"), *data)
        step.check_first_step("adam", data[0], data[1][0], data[2], {backend: call()[0]})
        return device_ms(call)

    data = step.workload(HEIGHT, WIDTH, COUNT)
    ours = adam_ms(KERNELS, data)
    yield target(
        f"Adam step ({ours:.2f} ms), speed over XLA", adam_ms("xla", data) / ours, at_least=1
    )
    yield target(
        "  over dense optax", device_ms(step.dense_trainer("adam", *data)) / ours, at_least=20
    )
    equal, uniform = (
        adam_ms(KERNELS, step.workload(HEIGHT, WIDTH, COUNT, k)) for k in ("equal", "uniform")
    )
    yield target("  all-equal ids, time over uniform", equal / uniform, at_most=2)
    if (torch := measure.peer("torch")) and torch.cuda.is_available():
        yield target("  speed over PyTorch SparseAdam", pytorch_ms(torch, data) / ours, at_least=3)


def main():
    if jax.default_backend() != "gpu":
        raise SystemExit("The GPU benchmarks need a CUDA device, and JAX found none.")
    measure.targets([*operators(), *training()])
