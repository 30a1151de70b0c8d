"""Run benchmarks, each in a process of its own, and print their tables as Markdown."""

import argparse
import importlib
import os
import subprocess
import sys

from benchmarks import sizes

ON_CPU = [
    "whole_runs",
    "growth",
    "link_prediction",
    "keras_fit",
    "step",
    "sweep",
    "first_step",
    "catch_up",
    "scaling",
    "tables",
    "assignment",
    "quantization",
    "bags",
    "serving",
    "vocabulary",
    "eviction",
    "new_rows",
    "features",
    "retrieval",
    "frameworks",
    "traffic",
    "exchange",
    "overhead",
    "files",
    "deltas",
]


def run(name):
    machine = importlib.import_module("benchmarks.measure").describe_machine()
    print(f"\n## {name}\n\n{machine}", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"gpu, or any of {ON_CPU} (the default is these)")
    parser.add_argument(
        "--tiny", action="store_true", help="only show that those for a CPU run, in one process"
    )
    arguments = parser.parse_args()
    names = arguments.names or ON_CPU
    if unknown := set(names) - {*ON_CPU, "gpu"}:
        parser.error(f"no benchmark named {', '.join(unknown)}")

    if arguments.tiny:
        os.environ |= {sizes.VARIABLE: "1", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
        for name in names:
            run(name)
    elif len(names) > 1:
        for name in names:
            subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)
    else:
        if names != ["gpu"]:
            os.environ["JAX_PLATFORMS"] = "cpu"
        if names in (["traffic"], ["exchange"]):
            os.environ["JAX_NUM_CPU_DEVICES"] = "16"
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        run(*names)


if __name__ == "__main__":
    main()
