"""The whole step (clip, Muon and AdamW in float32) on the five workloads, beside other libraries.

First, processes compile side by side, as many as memory allows, which gives the times to first step. Then they
take turns on the idle GPU, which gives the rest. `--quick` gives only the step's time, in about a minute and a half.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from itertools import compress
from pathlib import Path
from typing import Any

import torch

import dmuon_fx

from .contenders import (
    BASELINE,
    CONTENDERS,
    GRAM,
    OURS,
    VARIANTS,
    Result,
    elements,
    first_step,
    profiled,
    timing,
    timing_with_memory,
)
from .measure import print_table
from .workers import Memory, Worker
from .workloads import MODELS, WORKLOADS, Shapes, gpt2, mlp

COLUMNS = {
    "ms": "Wall time, ms",
    "percent of baseline": "Wall time as a percentage of the baseline's, timed in alternation",
    "launches": "Kernels and copies in a step",
    "scratch GiB": "Peak scratch, GiB",
    "held GiB": "Held between steps beyond parameters, gradients and moments, GiB",
    "cold s": "First step with empty caches, s (while other processes compile)",
    "warm s": "First step of a new process with full caches, s (likewise)",
    "pass TB/s": "Passes outside the products, each run alone, TB/s",
}
_CONTEXT = 0.7e9  # GPU memory that a process takes just by using CUDA
_SAME_KERNELS = ("new-gradients", "optimizer")  # as step_
_COMPARED, _ALTERNATIONS = (BASELINE, "step_"), 2
_QUICK = ("step_", "optimizer", "triton", "torch", "monitored", *VARIANTS)
# The variants need attention layers, and small models show their costs most.
_VARIED = ("gpt2-124m", "llama-284m", "qwen3-0.6b")


class Benchmark:
    def __init__(self, args: argparse.Namespace, workloads: dict[str, Shapes], caches: Path) -> None:
        self.args, self.workloads, self.caches = args, workloads, caches
        self.results: dict[str, dict[str, Result]] = defaultdict(lambda: defaultdict(dict))
        self.gpu = args.device == "cuda"
        if args.baseline:  # only its package: the benchmark stays this one
            (caches / "packages").mkdir()
            (caches / "packages" / "dmuon_fx").symlink_to((args.baseline / "dmuon_fx").resolve(strict=True))
        free, self.machine = torch.inf, "the CPU"
        if self.gpu:
            with closing(self.worker("probe")) as worker:
                free, self.machine = worker.call(_describe_gpu)
        self.memory = Memory(0.96 * free)
        self.turns: list[tuple[Worker, list[str], str]] = []
        self._start, self._lock = time.perf_counter(), threading.Lock()

    def worker(self, cache: str, baseline: bool = False) -> Worker:
        packages = self.caches / "packages" if baseline else None
        worker = Worker(None if self.args.quick else self.caches / cache, self.args.patience, packages)
        if baseline and (found := worker.call(_package)) != (self.args.baseline / "dmuon_fx").resolve():
            raise RuntimeError(f"the baseline's process imported {found}")
        return worker

    def _contenders(self, workload: str) -> list[str]:
        """Those that share one process for this workload."""
        varied = workload in _VARIED or not any(name in _VARIED for name in self.workloads)
        own = (GRAM, BASELINE)
        return [name for name in self.args.contenders if name not in own and (varied or name not in VARIANTS)]

    def compile(self) -> None:
        """Leaves in `turns` a ready process for each workload, and more for gram-newton-schulz and the baseline."""
        names, first = self.args.contenders, next(iter(self.workloads))
        largest_first = sorted(self.workloads, key=lambda workload: -sum(elements(self.workloads[workload])))
        with ThreadPoolExecutor(64) as pool:
            jobs = [pool.submit(self._prepare_gram, workload) for workload in largest_first if GRAM in names]
            time.sleep(bool(jobs))  # they take longest, so they get memory first
            pairs = [(name, first) for name in self._contenders(first) if name not in _SAME_KERNELS]
            pairs += [(BASELINE, first)] * (BASELINE in names)
            everywhere = [name for name, _ in pairs if name == "step_" or self.args.all_first_steps]
            if not self.args.quick:
                others = [workload for workload in largest_first if workload != first]
                pairs += [(name, w) for name in everywhere for w in others if name in self._contenders(w)]
            colds = {
                pair: pool.submit(self._warm_up if self.args.quick else self._first_steps, *pair) for pair in pairs
            }
            for workload in self.workloads:
                if BASELINE in names:
                    jobs.append(pool.submit(self._prepare, [BASELINE], workload, [colds[BASELINE, first]]))
                if own := self._contenders(workload):
                    needed = [job for (name, of), job in colds.items() if of in (first, workload) and name != BASELINE]
                    jobs.append(pool.submit(self._prepare, own, workload, needed))
        for job in (*jobs, *colds.values()):
            job.result()
        # Those that are compared take their turns together, since a GPU's speed drifts. Graphs of gram's hold memory.
        self.turns.sort(
            key=lambda turn: (turn[1] != [GRAM], list(self.workloads).index(turn[2]), turn[1] != [BASELINE])
        )

    def _warm_up(self, name: str, workload: str) -> None:
        """Only fills the caches."""
        with self.memory.claim(self._need(name, workload)), closing(self.worker("shared", name == BASELINE)) as worker:
            self._try(worker, first_step, name, workload)

    def _first_steps(self, name: str, workload: str, columns: Sequence[str] = ("cold s", "warm s")) -> None:
        cache = f"{name}-{workload}"
        with self.memory.claim(self._need(name, workload)):
            for column in columns:
                with closing(self.worker(cache, name == BASELINE)) as worker:
                    if result := self._try(worker, first_step, name, workload):
                        self._record(name, workload, {column: result["seconds"]})
        if name in (*OURS, BASELINE) and (self.caches / cache).exists():
            shutil.copytree(self.caches / cache, self.caches / "shared", copy_function=_link, dirs_exist_ok=True)

    def _prepare_gram(self, workload: str) -> None:
        with self.memory.claim(self._need(GRAM, workload)):
            worker = self.worker(f"{GRAM}-{workload}")
            if not (result := self._try(worker, first_step, GRAM, workload)):
                return worker.close()
            self.memory.keep(result["reserved"] + _CONTEXT)
        self._record(GRAM, workload, {"cold s": result["seconds"]})
        self.turns.append((worker, [GRAM], workload))
        if not self.args.quick and (self.args.all_first_steps or workload == next(iter(self.workloads))):
            self._first_steps(GRAM, workload, ["warm s"])

    def _prepare(self, names: list[str], workload: str, compiling: list[Future[None]]) -> None:
        wait(compiling)
        worker, working = self.worker("shared", BASELINE in names), []
        self.memory.keep(_CONTEXT)
        for name in names:
            with self.memory.claim(self._need(name, workload)):
                if self._try(worker, first_step, name, workload):
                    working.append(name)
                else:
                    worker = self._replace(worker)
        self.turns.append((worker, working, workload))

    def compare_with_baseline(self) -> None:
        """The two differ by less than a GPU's speed drifts, so they are timed in alternation."""
        for workload in self.workloads:
            pair = {name: x for x, names, of in self.turns if of == workload for name in names if name in _COMPARED}
            ratios = []
            for order in _there_and_back(_COMPARED, _ALTERNATIONS * self.args.rounds * (len(pair) == 2)):
                results = {name: self._try(pair[name], timing, name, workload) for name in order}
                old, new = results[BASELINE], results["step_"]
                ratios += [new["ms"] / old["ms"]] if old and new else []
            if ratios:
                self._record("step_", workload, {"percent of baseline": 100 * statistics.median(ratios)})

    def measure(self) -> None:
        for worker, names, workload in self.turns:
            times, in_full = defaultdict(list), self.gpu and not self.args.quick
            rounds = [(timing_with_memory if in_full else timing, x) for x in _there_and_back(names, self.args.rounds)]
            for measurement, order in rounds + [(profiled, names)] * in_full:
                for name in order:
                    if result := self._try(worker, measurement, name, workload):
                        if "ms" in result:
                            times[name].append(result["ms"])
                            result["ms"] = statistics.median(times[name])
                        self._record(name, workload, result)
                    elif name in (GRAM, BASELINE) or measurement is profiled:
                        break
                    else:
                        worker = self._replace(worker)
            worker.close()

    def _replace(self, worker: Worker) -> Worker:
        """A CUDA error spoils its process."""
        worker.close()
        return self.worker("shared")

    def _need(self, name: str, workload: str) -> float:
        """A generous estimate of `first_step`'s GPU memory."""
        muon, adamw = elements(self.workloads[workload])
        moments = 4 * muon + 8 * adamw
        extra = {GRAM: 6 * muon, "update": moments + 8 * (muon + adamw), "new-gradients": 4 * (muon + adamw)}
        extra |= dict.fromkeys([*VARIANTS, "torch"], 4 * muon)
        return _CONTEXT + 8 * (muon + adamw) + moments + min(10 * muon, 2**32) + extra.get(name, 0)

    def _try(self, worker: Worker, measurement: Callable[..., Result], name: str, workload: str) -> Result | None:
        try:
            return worker.call(measurement, name, self.workloads[workload], self.args.device)
        except Exception as error:
            print("".join(traceback.format_exception(error.__cause__ or error))[-1200:], file=sys.stderr)
            self._record(name, workload, {"error": f"{measurement.__name__}: {error!r:.200}"})
            return None

    def _record(self, name: str, workload: str, result: Result) -> None:
        shown = {key: round(x, 2) if isinstance(x, float) else x for key, x in result.items() if type(x) is not dict}
        with self._lock:
            self.results[name][workload] |= result
            print(f"{time.perf_counter() - self._start:3.0f} s {name} {workload}", *_pairs(shown), file=sys.stderr)
            if self.args.json:
                self.args.json.write_text(json.dumps({"machine": self.machine, "results": self.results}, indent=1))

    def report(self) -> None:
        print(f"On {self.machine}, torch {torch.__version__}.")
        for column, title in COLUMNS.items():
            table = {name: [self.results[name][w].get(column) for w in self.workloads] for name in self.args.contenders}
            rows = [[name, *("" if x is None else x for x in row)] for name, row in table.items() if any(row)]
            if rows:
                print(f"\n{title}\n")
                print_table(["", *self.workloads], rows)
            if column == "ms" and all(table.get(GRAM, [None])):
                print(f"\nSpeed, as a multiple of {GRAM}'s\n")
                print_table(["", *self.workloads, "geometric mean, without mlp"], _speedups(table, [*self.workloads]))
            if column == "ms" and "step_" in table and len(table) > 1:
                print("\nTime, as a multiple of step_'s\n")
                print_table(["", *self.workloads], _multiples(table))


def _there_and_back(names: Sequence[str], rounds: int) -> list[Sequence[str]]:
    """A GPU at its power limit is slower after heavy work, so no contender may always follow another."""
    return [names[:: -1 if i % 2 else 1] for i in range(rounds)]


def _link(source: str, target: str) -> None:
    """Unlike a copy, a link is never seen half written."""
    with suppress(FileExistsError):
        os.link(source, target)


def _pairs(result: Result) -> list[str]:
    return [f"| {value} {key}" for key, value in result.items()]


def _speedups(times: dict[str, list[Any]], workloads: list[str]) -> list[list[object]]:
    ratios = {name: [a / b for a, b in zip(times[GRAM], row, strict=True)] for name, row in times.items() if all(row)}
    counted = [name != "mlp" or len(workloads) == 1 for name in workloads]  # its time is all the host's
    return [[name, *row, statistics.geometric_mean(compress(row, counted))] for name, row in ratios.items()]


def _multiples(times: dict[str, list[Any]]) -> list[list[object]]:
    return [
        [name, *(f"{a / b:.3f}" if a and b else "" for a, b in zip(row, times["step_"], strict=True))]
        for name, row in times.items()
        if name != "step_"
    ]


def _package() -> Path:
    return Path(dmuon_fx.__file__).resolve().parent


def _describe_gpu() -> tuple[float, str]:
    return torch.cuda.mem_get_info()[0], torch.cuda.get_device_name()


def main() -> None:
    usual = WORKLOADS | {"mlp": mlp(784, 512, 512, 10)}
    known = usual | MODELS | {"tiny": gpt2(2, 128, vocabulary=256, positions=64)}
    offered = [name for name in CONTENDERS if name != BASELINE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=known, default=list(usual))
    parser.add_argument("--contenders", nargs="+", choices=offered, help="by default all, or fewer with --quick")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="another checkout, whose step_ is timed too")
    parser.add_argument("--quick", action="store_true", help="only wall times, and with your usual compiler caches")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each gets; its time is their median")
    parser.add_argument("--json", type=Path, help="rewritten as each result comes")
    parser.add_argument("--all-first-steps", action="store_true", help="by default most get only the first workload")
    parser.add_argument("--patience", type=float, default=150, help="seconds until one measurement is given up")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    args = parser.parse_args()
    args.contenders = [BASELINE] * bool(args.baseline) + list(args.contenders or (_QUICK if args.quick else offered))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        benchmark = Benchmark(args, {name: known[name] for name in args.workloads}, Path(caches))
        benchmark.compile()
        benchmark.compare_with_baseline()
        benchmark.measure()
    benchmark.report()
    sys.exit(any("error" in result for row in benchmark.results.values() for result in row.values()))


if __name__ == "__main__":
    main()
