"""Runs every benchmark at full size, one after another. Give it the machine to itself."""

import subprocess
import sys

BENCHMARKS = [
    ["steps", "--peers", "--chart", "docs/steps.svg"],
    ["agents", "--peers"],
    ["growth"],
    ["large_graphs"],
    ["recovery"],
    ["faults"],
    ["startup"],
    ["check"],
    ["inbox"],
    ["storage"],
    ["queues"],
    ["keys"],
    ["on_call"],
    ["large_runs"],
]

missed = []
for name, *arguments in BENCHMARKS:
    print(f"\n== {name}", flush=True)
    if subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *arguments]):
        missed.append(name)
sys.exit(f"\nA target was missed in: {', '.join(missed)}" if missed else 0)
