"""`from_paddle`, against the runs that `data/paddle/record_runs.py` recorded."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from harness import close, same_bits, trees_close
from jaxops import load_paddle, optim
from jaxops.optim import from_paddle
from paddle_samples import RUNS, SAVED

NAME_TABLE = "StructuredToParameterName@@"
TABLE = "items.weight"
HALVING = optax.exponential_decay(0.1, 1, 0.5)
slow = pytest.mark.slow


def loss_fn(params, ids, targets):
    x = jax.nn.standardize(params[TABLE][ids].mean(1).astype(float), epsilon=1e-5)
    x = x * params["norm.weight"] + params["norm.bias"]
    x = jnp.tanh(x @ params["hidden.weight"] + params["hidden.bias"])
    return jnp.mean(((x @ params["out.weight"] + params["out.bias"])[:, 0] - targets) ** 2)


def checkpoint(run, dtype="float32"):
    """The parameters, the model's state dict and the optimizer's."""
    found = load_paddle(RUNS / f"{run}.checkpoint", keep_name_table=True)
    params = {key: jnp.array(found["model"][key], dtype) for key in found["model"][NAME_TABLE]}
    return params, found["model"], found["opt"]


def batches(run):
    later = load_paddle(RUNS / f"{run}.later")
    return zip(later["ids"], later["targets"])


def weights_after(run):
    return load_paddle(RUNS / f"{run}.later")["weights"]


def trained(run, opt, params, state, loss_fn=loss_fn, repeats=1):
    step = jaxops.make_step(loss_fn, opt)
    for batch in batches(run):
        for _ in range(repeats):
            params, state, _ = step(params, state, *batch)
    if optax.tree.get_all_with_path(state, "CatchUpState"):
        params, state = optim.catch_up(params, state)
    return params


def apart(tables, others):
    def labels(params):
        return {key: "table" if key == TABLE else "other" for key in params}

    return optax.partition({"table": tables, "other": others}, labels)


def adamw(**options):
    return optim.adamw(HALVING, weight_decay=0.1, catch_up=True, **options)


def clipped(adam):
    return optax.chain(optim.clip_by_global_norm(0.5), adam)


AHEAD, BETAS = {"sparse": [TABLE]}, {"betas": (0.8, 0.95)}
FIXED = ("b1", "b2", "eps", "eps_root")
CASES = {
    "lazy Adam": ("adam_lazy", apart(optim.adam(HALVING), optax.adam(HALVING)), AHEAD),
    "AdamW": ("adamw", adamw(), {}),
    "Adagrad": ("adagrad", optim.adagrad(HALVING, eps=1e-6, eps_in_sqrt=False), {"steps": 4}),
    "Momentum": ("momentum", optim.sgd(HALVING, 0.9, True, catch_up=True), {"steps": 4}),
    "both powers gone": ("adam_110000", optax.chain(optim.densify(), optax.adam(0.05)), {}),
}
SLOW_CASES = {
    "dense Adam, clipped": ("adam", clipped(optim.adam(0.05, 0.8, 0.95, catch_up=True)), BETAS),
    "one power gone": ("adam_2000", optim.adam(0.05, catch_up=True), {}),
    "sparse Adam that is not lazy": (
        "adam_not_lazy",
        apart(optim.adam(0.05, catch_up=True), optim.adam(0.05)),
        AHEAD,
    ),
    "a schedule by epochs": (
        "adam_by_epoch",
        optim.adam(optax.exponential_decay(0.1, 3, 0.5, staircase=True), catch_up=True),
        {"steps": 4},
    ),
    "injected and guarded": (
        "adamw",
        optax.apply_if_finite(
            optax.inject_hyperparams(optim.adamw, FIXED)(HALVING, weight_decay=0.1, catch_up=True),
            1,
        ),
        {},
    ),
    "a count for each row": (
        "adam_2000",
        optax.chain(optim.densify(), optim.adam(0.05, per_row_count=True)),
        {},
    ),
}


@pytest.mark.parametrize(
    ("run", "opt", "options"),
    [
        *(pytest.param(*case, id=name) for name, case in CASES.items()),
        *(pytest.param(*case, id=name, marks=slow) for name, case in SLOW_CASES.items()),
    ],
)
def test_the_next_steps_are_paddles(run, opt, options):
    params, state = from_paddle(opt, *checkpoint(run), **options)
    assert jax.eval_shape(lambda: state) == jax.eval_shape(opt.init, params)
    trees_close(trained(run, opt, params, state), weights_after(run))


def test_a_schedule_goes_on_where_it_stood_though_the_table_is_ahead():
    weights = load_paddle(SAVED / "scheduled.pdparams", keep_name_table=True)
    params = {key: weights[key] for key in weights[NAME_TABLE]}
    opt = apart(optim.adam(HALVING), optim.adam(HALVING))
    saved = load_paddle(SAVED / "scheduled.pdopt")
    params, state = from_paddle(opt, params, weights, saved, **AHEAD)
    step = jaxops.make_step(
        lambda p, ids: (p[TABLE][ids] @ p["out.weight"] + p["out.bias"]).sum(), opt
    )
    for _ in range(2):
        params, state, _ = step(params, state, jnp.array([1, 3, 3]))
    close(params[TABLE][:, 0], [1, 0.84867, 1, 0.84867], 5e-6)


@slow
def test_accumulating_starts_afresh_around_it():
    opt = optim.accumulate(adamw(), 2)
    params, state = from_paddle(opt, *checkpoint("adamw"))
    trees_close(trained("adamw", opt, params, state, repeats=2), weights_after("adamw"))


@slow
def test_with_x64(x64):
    params, state = from_paddle(adamw(), *checkpoint("adamw", "float64"))
    assert optax.tree.get(state, "mu")[TABLE].dtype == "float64"
    trees_close(trained("adamw", adamw(), params, state), weights_after("adamw"))


class TestCounts:
    @staticmethod
    def counts(opt, *arguments, **options):
        _, state = from_paddle(opt, *arguments, **options)
        return [int(count) for _, count in optax.tree.get_all_with_path(state, "count")]

    def test_adams_is_exact_while_a_power_is_left(self):
        opt = optim.adamw(HALVING, weight_decay=HALVING)
        assert self.counts(opt, *checkpoint("adam_2000")) == [2000] * 3
        assert self.counts(opt, *checkpoint("adam_2000"), steps=7) == [2000, 7, 7]

    def test_after_that_a_schedule_has_only_paddles_scheduler(self):
        params, weights, saved = checkpoint("adam_110000")
        opt = optim.adam(HALVING)
        with pytest.raises(ValueError, match=r"give steps.*at least 87\d\d\d steps"):
            from_paddle(opt, params, weights, saved)
        assert self.counts(opt, params, weights, saved, steps=110_000) == [110_000] * 2
        assert self.counts(opt, params, weights, saved, steps=3)[0] > 87_000
        saved["LR_Scheduler"] = {"last_epoch": 110_000}
        assert self.counts(opt, params, weights, saved)[1] == 110_000

    def test_steps_stands_in_for_betas_that_changed(self):
        assert self.counts(optim.adam(0.1), *checkpoint("adam"), steps=4) == [4]

    def test_weights_that_began_to_train_later(self):
        params, weights, saved = checkpoint("adam_2000")
        saved |= {k: x for k, x in checkpoint("adamw")[2].items() if k.startswith("embedding")}
        with pytest.raises(ValueError, match=r"'items\.weight' needs 4 and .* 2000.*partition"):
            from_paddle(optim.adam(0.1), params, weights, saved)
        opt = apart(optim.adam(0.1), optim.adam(0.1))
        assert self.counts(opt, params, weights, saved) == [2000, 4]

    def test_one_adam_does_once_the_count_no_longer_matters(self):
        assert self.counts(optim.adam(0.1), *checkpoint("adam_110000"), **AHEAD)[0] > 87_000


class TestSixteenBits:
    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    def test_float32_parameters_take_the_master_weights(self, dtype):
        opt = optax.chain(optim.adamw(HALVING), optim.param_ema(0.9))
        expected, found = (from_paddle(opt, *checkpoint(run)) for run in ("adamw", dtype))
        jax.tree.map(same_bits, found, expected)
        assert not np.array_equal(checkpoint(dtype)[0][TABLE], expected[0][TABLE])

    @pytest.mark.parametrize("run", ["bfloat16", pytest.param("adamw", marks=slow)])
    def test_a_16_bit_table_trains_on_with_a_float32_state(self, run):
        params, weights, saved = checkpoint(run)
        params[TABLE] = params[TABLE].astype("bfloat16")
        params, state = from_paddle(adamw(), params, weights, saved)
        same_bits(
            optax.tree.get(state, "nu")[TABLE], checkpoint("adamw")[2]["embedding_0.w_0_moment2_0"]
        )
        params = trained("adamw", adamw(), params, state)
        assert params[TABLE].dtype == "bfloat16"
        close(params[TABLE].astype(float), weights_after("adamw")[TABLE], 0.008)

    def test_master_weights_in_files_of_their_own(self):
        weights = load_paddle(SAVED / "master_weights.pdparams", keep_name_table=True)
        saved = load_paddle(SAVED / "master_weights.pdopt")
        params, (adam, _) = from_paddle(
            optim.adam(0.1), {"weight": weights["weight"]}, weights, saved
        )
        assert (params["weight"].dtype, adam.mu["weight"].dtype) == ("bfloat16", "float32")
        assert adam.count == 0

    def test_master_weights_of_another_step(self):
        params, weights, saved = checkpoint("bfloat16")
        saved["master_weights"]["linear_0.w_0"] += 0.1
        with pytest.raises(ValueError, match=r"'hidden\.weight'\] is not its master weight"):
            from_paddle(adamw(), params, weights, saved)


class TestOtherLayouts:
    def test_a_square_matrix_that_is_transposed_and_renamed(self):
        params, weights, saved = checkpoint("adamw")
        params["hidden"] = {
            "kernel": params.pop("hidden.weight").T,
            "bias": params.pop("hidden.bias"),
        }
        rename = {"hidden.kernel": "hidden.weight"}
        _, state = from_paddle(adamw(), params, weights, saved, rename=rename)
        same_bits(
            optax.tree.get(state, "mu")["hidden"]["kernel"], saved["linear_0.w_0_moment1_0"].T
        )

    def test_new_frozen_and_dropped_weights(self):
        params, weights, saved = checkpoint("adamw")
        params["new"] = params.pop("out.bias")
        del weights["out.bias"]
        opt = apart(optax.set_to_zero(), optim.adam(0.1))
        _, state = from_paddle(opt, params, weights, saved, rename={"new": None, TABLE: None})
        same_bits(optax.tree.get(state, "mu")["norm.bias"], saved["layer_norm_0.b_0_moment1_0"])
        assert optax.tree.get(state, "mu")["new"] == 0

    def test_tied_weights_and_a_name_that_starts_with_another(self):
        one = np.float32([1])
        weights = {"a": one, "tied": one, "b": one, NAME_TABLE: {"a": "w", "tied": "w", "b": "w_1"}}
        saved = {"w_velocity_1": 2 * one, "w_1_velocity_1": 3 * one}
        _, state = from_paddle(optim.sgd(1, 0.5), {"a": one, "b": one}, weights, saved)
        assert state[0].trace == {"a": 2, "b": 3}

    @slow
    def test_a_table_of_split_rows(self):
        params, weights, saved = checkpoint("adamw")
        with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
            params = jax.device_put(
                params, {key: jax.P("x") if key == TABLE else jax.P() for key in params}
            )
            params, state = from_paddle(adamw(), params, weights, saved)
            assert optax.tree.get(state, "mu")[TABLE].sharding == params[TABLE].sharding
            params = trained("adamw", adamw(), params, state, jaxops.sharded_lookups(loss_fn))
        trees_close(params, weights_after("adamw"))

    @slow
    def test_an_nnx_model(self, nnx):
        class Model(nnx.Module):
            def __init__(self, rngs):
                self.items = nnx.Embed(12, 3, rngs=rngs)
                self.norm = nnx.LayerNorm(3, epsilon=1e-5, rngs=rngs)
                self.hidden, self.out = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
                self.dropout = nnx.Dropout(0.1, rngs=rngs)

            def loss(self, ids, targets):
                x = jnp.tanh(self.hidden(self.norm(self.items(ids).mean(1))))
                return jnp.mean((self.out(self.dropout(x))[:, 0] - targets) ** 2)

        _, weights, saved = checkpoint("adamw")
        layers = {"items": "embedding", "norm": "scale", "hidden": "kernel", "out": "kernel"}
        rename = {f"{layer}.{name}": f"{layer}.weight" for layer, name in layers.items()}
        model = Model(nnx.Rngs(0))
        model.eval()
        for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            name = ".".join(path)
            getattr(getattr(model, path[0]), path[1])[...] = jnp.array(
                weights[rename.get(name, name)]
            )

        optimizer = nnx.Optimizer(model, adamw(), wrt=nnx.Param)
        params, state = from_paddle(
            optimizer.tx, nnx.state(model, nnx.Param), weights, saved, rename=rename
        )
        nnx.update(model, params)
        nnx.update(optimizer.opt_state, nnx.state(state))

        step = jaxops.nnx.make_step(Model.loss)
        for batch in batches("adamw"):
            step(model, optimizer, *batch)
        jaxops.nnx.catch_up(model, optimizer)
        close(model.items.embedding[...], weights_after("adamw")[TABLE])
        close(model.hidden.kernel[...], weights_after("adamw")["hidden.weight"])


@pytest.mark.parametrize(
    ("run", "opt", "options", "message"),
    [
        ("adamw", optim.adagrad(0.1), {}, "by Adam or AdamW, but opt has a ScaleByRssState"),
        ("adagrad", optim.adam(0.1), {}, "by Adagrad, but opt has a ScaleByAdamState"),
        ("momentum", optim.rmsprop(0.1, momentum=0.9), {}, "by Momentum, but opt has a ScaleByRms"),
        ("momentum", optim.sgd(0.1), {}, "by Momentum, and opt has no such state"),
        ("adagrad", optim.ftrl(0.1), {}, "by Adagrad, and opt has no such state"),
        ("adagrad", optim.rowwise_adagrad(0.1), {}, r"but opt keeps one of shape \(3,\)"),
        ("amsgrad", optim.adam(0.1), {}, "by an optimizer that keeps .*moment2_max"),
        ("adamax", optim.adagrad(0.1), {}, "by an optimizer that keeps .*inf_norm"),
        ("adam", optim.adam(0.1), {}, r"did not have betas=\(0.9, 0.999\)"),
        ("adam_2000", optim.adam(0.1), {"betas": (0.9, 0.9999)}, "did not have betas"),
        ("adam_2000", optim.adam(0.1), {"betas": (0.99, 0.999)}, "did not have betas"),
        ("adam", optim.adam(0.1), {"betas": (0.9, 1)}, "betas must be two numbers"),
        ("adam_by_epoch", optim.adam(HALVING), {}, "give steps.* took 4 steps.*scheduler is at 1"),
        ("momentum", optim.sgd(HALVING, 0.9), {}, "give steps.*no count.*scheduler is at 4"),
        ("adamw", optim.adam(0.1), {"steps": -1}, "steps must not be negative"),
        ("adam_lazy", optim.adam(0.1), AHEAD, "needs 4 and 'items.weight' needs 5.*partition"),
        ("adam_lazy", optim.adam(0.1), {"sparse": TABLE}, "sparse must be a list of keys"),
        ("adam_lazy", optim.adam(0.1), {"sparse": ["items"]}, "sparse must be a list of keys"),
        ("adamw", optim.adam(0.1), {"rename": {"item": TABLE}}, "rename has 'item', but params"),
        ("adamw", optim.adam(0.1), {"rename": {TABLE: "item"}}, "no state for 'item', but for"),
        (
            "adamw",
            optim.adam(0.1),
            {"rename": {TABLE: "out.bias"}},
            r"shape \(12, 3\), but weights",
        ),
        ("adamw", optim.adam(0.1), {"rename": {"norm.bias": "hidden.bias"}}, "does not hold"),
    ],
)
def test_a_mismatch_is_named(run, opt, options, message):
    with pytest.raises(ValueError, match=f"from_paddle: .*{message}"):
        from_paddle(opt, *checkpoint(run), **options)


def test_state_dicts_that_do_not_fit():
    (params, weights, saved), opt = checkpoint("adamw"), optim.adam(0.1)
    nameless = {key: weights[key] for key in params}
    fewer = {key: x for key, x in params.items() if key != TABLE}
    wider = saved | {"embedding_0.w_0_moment1_0": np.zeros((13, 3), "float32")}
    for arguments, message in [
        ((params, nameless, saved), "no state for any.*keep_name_table=True"),
        ((params, weights, {}), "no state for any.*after a step"),
        ((params, saved, weights), "no state for any"),
        ((fewer, weights, saved), r"trained \['items.weight'\], which no parameter takes"),
        ((params, weights, wider), r"moment1 in saved has \(13, 3\)"),
        ((params, weights, "model.pdopt"), "saved must be a dict from load_paddle, got str"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            from_paddle(opt, *arguments)
