"""Draw the README's chart from the first table of docs/benchmarks.md."""

from pathlib import Path

import matplotlib.pyplot as plt

docs = Path(__file__).parents[1] / "docs"
table = (docs / "benchmarks.md").read_text("utf-8").split("### The reference step (ms)\n\n")[1]
rows = [line.split("|") for line in table.split("\n\n")[0].splitlines()[2:]]
# The same algorithm only, on the newest JAX, whose figure is the second in a cell.
lazy_adam = [row for row in rows if row[4].strip() and "dense" not in row[1]]
times = sorted((float(row[4].split("/")[1]), row[1].strip()) for row in lazy_adam)[::-1]

figure, axes = plt.subplots(figsize=(7, 2.4), layout="constrained")
colours = ["#2a78d6" if name == "jaxops" else "#9aa0a6" for _, name in times]
bars = axes.barh([name for _, name in times], [ms for ms, _ in times], color=colours)
axes.bar_label(bars, fmt="%g ms", padding=3)
axes.set(title="One lazy Adam step: 16,384 ids into a 1,000,000 x 64 table", xticks=[])
axes.margins(x=0.12)
axes.spines[["top", "right", "bottom"]].set_visible(False)
figure.savefig(docs / "step.png", dpi=110)
