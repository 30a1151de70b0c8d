"""The manual's NumPyro recipe gives what dense optax gives, at the cost of its minibatch."""

import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from step_cost import TALL, passes_over_the_table

PAGE = Path(__file__).parents[2] / "docs" / "numpyro.md"
(RECIPE,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def run(code):
    exec(code, names := {})
    return names


@pytest.mark.slow
def test_it_fits_what_dense_adam_fits():
    ours = run(RECIPE)
    svi, loss_fn, ratings = ours["svi"], ours["loss_fn"], ours["ratings"]
    first = svi.init(ours["keys"][0], ours["batches"][0], ratings[ours["batches"][0]])
    params, opt = svi.optim.get_params(first.optim_state), optax.adam(0.05)

    @jax.jit
    def step(params, state, *batch):
        updates, state = opt.update(jax.grad(loss_fn)(params, *batch), state)
        return optax.apply_updates(params, updates), state

    state = opt.init(params)
    for key, users in zip(ours["keys"], ours["batches"]):
        params, state = step(params, state, key, users, ratings[users])
    assert params["mean"] > 0.1
    for name, expected in svi.constrain_fn(params).items():
        np.testing.assert_allclose(ours["fitted"][name], expected, atol=0.01)


@pytest.mark.slow
def test_its_step_costs_the_minibatch():
    ours = run(RECIPE.replace("USERS, BATCH = 1000", f"USERS, BATCH = {TALL}"))
    users = ours["users"]
    arguments = ours["params"], ours["state"], ours["key"], users, ours["ratings"][users]
    assert not passes_over_the_table(ours["step"].lower(*arguments).compile())
