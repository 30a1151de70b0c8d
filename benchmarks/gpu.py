"""Checks and timings of the kernels on a GPU, as a report to paste into a bug report."""

import itertools
import statistics
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from benchmarks.measure import Stepper, peer, table, target, targets, zipf_ids
from jaxops.kernels_gpu import self_check
from jaxops.kernels_gpu.runtime import gpu, routes
from tests.support import kernel_calls

HEIGHT, WIDTH, COUNT, MOVED_ROWS, TABLES = 10_000_000, 128, 65_536, 2**21, 26
RATE, BATCHES, REPEATS = 0.01, 4, 20
# Dense Adam holds the table, two moments, a gradient and an update.
NEEDED_BYTES = 5 * HEIGHT * WIDTH * 4
# The backend that insists on the kernels, and how a profile names a GPU and its streams.
KERNELS, DEVICE, STREAM = "pallas", "/device:GPU", "Stream"


class Timing(NamedTuple):
    """One call: how long the GPU is busy, how long the caller waits, and what is launched."""

    busy_ms: float
    wall_ms: float
    launches: list[tuple[str, float]]


def wall_ms(call):
    """The median time of a call that waits for its result."""
    times = []
    for _ in range(3 + REPEATS):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[3:])


def timing(call):
    wall = wall_ms(call)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(REPEATS):
                call()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = [plane for plane in profile.planes if plane.name.startswith(DEVICE)]
    streams = [line for plane in planes for line in plane.lines if line.name.startswith(STREAM)]
    events = sorted((e.start_ns, e.name, e.duration_ns / 1e6) for s in streams for e in s.events)
    if not events:
        raise SystemExit("The profile has no GPU events. Is CUPTI installed?")
    last_call = [event[1:] for event in events[-round(len(events) / REPEATS) :]]
    return Timing(sum(event[2] for event in events) / REPEATS, wall, last_call)


def describe(gpus):
    packages = [f"{d.name} {d.version}" for d in metadata.distributions()]
    wanted = ("jax ", "jaxlib ", "jax-cuda", "jax_cuda", "triton ", "torch ")
    rows = [
        ["GPUs", ", ".join(f"{model.name} (sm_{model.capability})" for model in gpus)],
        ["Platform", " ".join(jax.devices()[0].client.platform_version.split())],
        ["Packages", ", ".join(sorted(x for x in packages if x.startswith(wanted)))],
    ]
    for name, route in routes.ROUTES.items():
        failure = routes.try_route(route, gpus[0], self_check.check)
        rows.append([f"Route {name}", failure or "works"])
    table("Machine", ["", ""], rows)


def check_kernels():
    """Run each kernel against NumPy, and say whether all agreed."""
    cases, rows = list(itertools.product(kernel_calls.CALLS, ("float32", "bfloat16"))), []
    for name, dtype in cases:
        args = kernel_calls.arguments(300, 100, dtype)
        try:
            with jaxops.backend(KERNELS):
                kernel_calls.check(name, jax.jit(kernel_calls.CALLS[name].run)(*args), *args)
        except Exception as error:  # The report is most needed when something fails.
            message = " ".join(str(error).split())[:200]
            rows.append([f"{name}, {dtype}", f"{type(error).__name__}: {message}"])
    passed = len(cases) - len(rows)
    table("Kernels against NumPy", ["Call", "Result"], [*rows, [f"{passed} calls", "agree"]])
    return not rows


def kernel_and_xla_ms(fun, state, *args):
    """The busy time of the kernels and of XLA's lowering, after checking that they agree."""
    times, results = [], []
    for backend in (KERNELS, "xla"):
        with jaxops.backend(backend):
            call = Stepper(lambda *args: fun(*args), jnp.copy(state), [args])
        results.append(jnp.copy(call()))
        times.append(timing(call).busy_ms)
    if not jnp.allclose(*results, rtol=1e-3, atol=1e-3):
        raise SystemExit("A kernel and its XLA lowering disagree.")
    return times


def operators(count):
    """Targets for each operator, on data well beyond the L2 cache."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    big, x = (jax.random.normal(key, (n * count, WIDTH)) for n in (2, 1))
    ids = jnp.asarray(rng.integers(0, len(big), count, np.int32))
    codes, levels = (x * 40).astype(jnp.int8), jnp.linspace(0, 1, 128)
    offsets, halves = jnp.arange(0, count + 1, 16), x.reshape(-1, WIDTH // 2)
    sparse = jaxops.SelectedRows(ids, len(big), x)
    ragged = jaxops.DenseTensor.from_array(x, [offsets])
    bandwidth = 2 * x.nbytes / timing(lambda: jnp.copy(x).block_until_ready()).busy_ms
    # Each function, its arguments, and the bytes that it must move, as a multiple of those of x.
    reads = {
        "decoding": (jaxops.dequantize_log, (codes, levels), 1.25),
        "row gather": (jaxops.embedding, (ids, big), 2),
        "transposed view": (lambda t: t.transpose().to_array(), (ragged,), None),
        "ragged bags": (jaxops.embedding_bag, (ids, big, offsets), None),
        "fixed-length bags": (jaxops.embedding_bag, (ids.reshape(-1, 16), big), None),
        "sequence_pool": (lambda t: jaxops.sequence_pool(t, "SUM").holder, (ragged,), None),
        "merge": (lambda g: g.merge().value, (sparse,), None),
    }
    writes = {
        "row assignment": (lambda t, v: jaxops.setitem(t, np.s_[::2], v), (x,), 2),
        "column assignment": (lambda t, v: jaxops.setitem(t, np.s_[:, ::2], v), (halves,), None),
        "dense + sparse": (lambda t, g: t + g, (sparse,), None),
    }
    rows = []
    for name, (fun, args, moved) in (reads | writes).items():
        if name in writes:
            ours, xla = kernel_and_xla_ms(fun, big, *args)
        else:  # The state is the last result, which is only overwritten.
            result = jnp.zeros_like(jax.eval_shape(fun, *args))
            ours, xla = kernel_and_xla_ms(lambda _, *args, fun=fun: fun(*args), result, *args)
        rows.append(target(f"{name} ({ours:.3f} ms), speed over XLA", xla / ours, at_least=1))
        if moved:
            share = moved * x.nbytes / ours / bandwidth
            rows.append(
                target(f"  share of copy's {bandwidth / 1e9:.2f} TB/s", share, at_least=0.8)
            )
    return rows


def initial_table(height):
    return jax.random.normal(jax.random.key(0), (height, WIDTH))


def adam_trainer(backend, height, batches, y, *, dense=False):
    """Adam on a table for each row of a batch. The loss's gradient needs the looked-up rows."""
    opt, grad = (optax.adam(RATE), jax.grad) if dense else (jaxops.optim.adam(RATE), jaxops.grad)

    def loss(tables, ids, y):
        rows = [t[i] if dense else jaxops.embedding(i, t) for t, i in zip(tables, ids)]
        return ((sum(rows) - y) ** 2).sum() / 2

    def step(state, ids, y):
        tables, moments = state
        updates, moments = opt.update(grad(loss)(tables, ids, y), moments, tables)
        return optax.apply_updates(tables, updates), moments

    tables = [initial_table(height) for _ in batches[0]]
    with jaxops.backend(backend):
        return Stepper(step, (tables, opt.init(tables)), [(list(ids), y) for ids in batches])


def expected_rows(height, batches, y):
    """The rows that one table's batches touch, and their values before and after, by NumPy."""
    touched, slots = np.unique(batches, return_inverse=True)
    first = np.float64(initial_table(height)[touched])
    rows, mu, nu = first.copy(), np.zeros_like(first), np.zeros_like(first)
    for count, ids in enumerate(slots.reshape(len(batches), -1), 1):
        order = np.argsort(ids)
        own, starts = np.unique(ids[order], return_index=True)
        g = np.add.reduceat((rows[ids] - np.asarray(y))[order], starts)
        mu[own], nu[own] = 0.9 * mu[own] + 0.1 * g, 0.999 * nu[own] + 0.001 * g**2
        rows[own] -= (
            RATE * mu[own] / (1 - 0.9**count) / ((nu[own] / (1 - 0.999**count)) ** 0.5 + 1e-8)
        )
    return touched, first, rows


def check_steps(name, step, read_rows, expected):
    """Take one step on each batch, and compare how far the rows moved."""
    touched, first, last = expected
    for _ in range(BATCHES):
        step()
    error = np.linalg.norm(np.asarray(read_rows(touched)) - last) / np.linalg.norm(last - first)
    if not error < 2e-3:
        raise SystemExit(f"After {BATCHES} steps, {name} differs from NumPy by {error:.1e}.")


def checked_timing(backend, height, batches, y, expected):
    step = adam_trainer(backend, height, batches, y)
    check_steps(backend, step, lambda rows: step.state[0][0][rows], expected)
    return timing(step)


def pytorch_wall_ms(torch, height, batches, y, expected):
    weight = torch.from_dlpack(initial_table(height)).clone()
    layer = torch.nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
    opt = torch.optim.SparseAdam(list(layer.parameters()), lr=RATE)
    ids, y = itertools.cycle(torch.tensor(batches[:, 0]).cuda().long()), torch.from_dlpack(y)

    def step():
        opt.zero_grad()
        (((layer(next(ids)) - y) ** 2).sum() / 2).backward()
        opt.step()
        torch.cuda.synchronize()

    check_steps("PyTorch", step, lambda rows: layer.weight.detach()[rows].cpu(), expected)
    return wall_ms(step)


def traffic(name, measured, batch):
    """A row of the table of steps. Its bytes are counted from the ids, not measured."""
    tables, count = batch.shape
    distinct, megabytes = sum(len(np.unique(ids)) for ids in batch), 4 * WIDTH / 1e6
    # For each id: the lookup reads and writes, the loss reads, and the update reads its term.
    # For each example: the loss reads y and writes the cotangent.
    # For each distinct row: the table and its two moments are read and written.
    moved = 4 * batch.size + 2 * count + 6 * distinct
    # One fused pass would read y, and read and write each distinct row of the three arrays.
    least = count + 6 * distinct
    counts = len(measured.launches), round(moved * megabytes), round(least * megabytes)
    return [f"{name}, {tables} x {count:,} ids", measured.busy_ms, measured.wall_ms, *counts]


def training(height):
    """Print the launches of an Adam step, and give its targets."""
    rng, y = np.random.default_rng(0), jax.random.normal(jax.random.key(1), (COUNT, WIDTH))
    zipf = zipf_ids(rng, height, (BATCHES, 1, COUNT))
    expected = expected_rows(height, zipf, y)
    ours, xla = (checked_timing(backend, height, zipf, y, expected) for backend in (KERNELS, "xla"))
    dense = timing(adam_trainer("xla", height, zipf, y, dense=True))
    steps, measured = [traffic("Zipf", ours, zipf[0])], {}
    for name, own_height, batches in [
        ("Uniform", height, rng.integers(0, height, zipf.shape, np.int32)),
        ("All equal", height, np.full_like(zipf, 7)),
        ("Many tables", height // 40, zipf_ids(rng, height // 40, (BATCHES, TABLES, COUNT // 8))),
    ]:
        measured[name] = timing(adam_trainer(KERNELS, own_height, batches, y[: batches.shape[2]]))
        steps.append(traffic(name, measured[name], batches[0]))
    steps.append(["Zipf, XLA lowering", xla.busy_ms, xla.wall_ms, len(xla.launches), None, None])
    table("Adam steps", ["", "Busy ms", "Wall ms", "Launches", "MB moved", "Least MB"], steps)
    launches = [[name[:60], 1000 * ms] for name, ms in ours.launches]
    table("The launches of the Zipf step", ["", "Microseconds"], launches)

    hot = measured["All equal"].busy_ms / measured["Uniform"].busy_ms
    rows = [
        target("Adam step, speed over XLA", xla.busy_ms / ours.busy_ms, at_least=1),
        target("  all-equal ids, time over uniform", hot, at_most=2),
        target("  wall speed over dense optax", dense.wall_ms / ours.wall_ms, at_least=20),
    ]
    if (torch := peer("torch")) and torch.cuda.is_available():
        ratio = pytorch_wall_ms(torch, height, zipf, y, expected) / ours.wall_ms
        rows.append(target("  wall speed over PyTorch's SparseAdam", ratio, at_least=3))
    return rows


def report(gpus, memory_bytes):
    describe(gpus)
    if not check_kernels():
        raise SystemExit("A kernel failed, so nothing was timed.")
    share = 1
    while NEEDED_BYTES / share > memory_bytes:
        share *= 2
    if share > 1:
        print(f"\nTo fit this GPU, the arrays have 1/{share} of the rows that the targets assume.")
    targets([*operators(MOVED_ROWS // share), *training(HEIGHT // share)])


def main():
    gpus = gpu.candidates(None)
    if gpus[0].device is None:
        raise SystemExit(
            "The GPU benchmarks need an NVIDIA GPU, and JAX found none. Check the driver with "
            'nvidia-smi, install ".[cuda12]" or ".[cuda13]", and leave JAX_PLATFORMS unset.'
        )
    report(gpus, jax.devices()[0].memory_stats()["bytes_limit"])
