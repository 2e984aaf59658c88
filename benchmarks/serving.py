"""Measure the server: `python -m benchmarks.serving fashion [--only calls batches ...]`."""

import argparse
from functools import partial
from pathlib import Path

import eigenfold
from benchmarks import inputs
from benchmarks.serving_batches import PEERS, batches
from benchmarks.serving_calls import calls, start
from benchmarks.serving_load import overload, swaps
from eigenfold_core.store import Store

MEASUREMENTS = {"calls": calls, "batches": batches, "start": start, "swaps": swaps, "overload": overload}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", choices=inputs.MAKERS)
    parser.add_argument("--store", type=Path, help="a model of the input; by default one is fitted and kept")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()

    store = arguments.store or inputs.DATA / f"{arguments.input}-model"
    if Store(store).pointer().current is None:
        eigenfold.fit(inputs.path_of(arguments.input), store)
    measurements = MEASUREMENTS | {"batches": partial(batches, peers=arguments.peers)}
    for name in arguments.only:
        print(f"\n{arguments.input}: {name}")
        measurements[name](store, inputs.held_out(arguments.input))


if __name__ == "__main__":
    main()
