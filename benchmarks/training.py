"""Validation loss of examples/train_gpt.py by optimizer and seed: `python -m benchmarks.training`.

AdamW gets the best of several learning rates on the first seed; Muon keeps the example's default. The runs are parallel
processes on one device. Other arguments go to the example.
"""

import argparse
import math
import multiprocessing
import os
from concurrent.futures import Future, ProcessPoolExecutor
from statistics import mean

import torch

from examples import train_gpt

from .measure import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--adamw-factors", type=float, nargs="+", default=[0.25, 0.5, 1, 2], help="times Muon's lr")
    parser.add_argument("--jobs", type=int, default=min(10, os.cpu_count() or 1))
    args, shared = parser.parse_known_args()
    lr, seeds = train_gpt.parse(shared).lr, range(args.seeds)

    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:

        def start(seed: int, *flags: str) -> Future[float]:
            return pool.submit(train_gpt.main, [*shared, "--quiet", f"--seed={seed}", *flags])

        def adamw(seed: int, rate: float) -> Future[float]:
            return start(seed, "--optimizer=adamw", f"--lr={rate}")

        sweep = {lr * factor: adamw(0, lr * factor) for factor in args.adamw_factors}
        rows = {
            f"Muon, {schedule}, lr {lr:g}": [start(seed, f"--schedule={schedule}") for seed in seeds]
            for schedule in ("HALLEY", "POLAR_EXPRESS")
        }
        best = min(sweep, key=lambda rate: (math.isnan(loss := sweep[rate].result()), loss))
        rows[f"AdamW, lr {best:g}"] = [sweep[best], *(adamw(seed, best) for seed in seeds[1:])]

    losses = {name: [run.result() for run in runs] for name, runs in rows.items()}
    table = [[name, *(f"{loss:.4f}" for loss in (*row, mean(row)))] for name, row in losses.items()]
    print_table(["optimizer", *(f"seed {seed}" for seed in seeds), "mean"], table)
    print("\nAdamW on seed 0:", ", ".join(f"{run.result():.4f} at lr {rate:g}" for rate, run in sweep.items()))


if __name__ == "__main__":
    main()
