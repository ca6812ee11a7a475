"""The whole step (clip, Muon and AdamW in float32) on the five workloads, beside other libraries.

First, processes compile side by side, as many as memory allows, which gives the times to first step. Then they
take turns on the idle GPU, which gives the rest.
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
from pathlib import Path
from typing import Any

import torch

from .contenders import CONTENDERS, GRAM, OURS, Result, elements, first_step, profiled, timing
from .measure import print_table
from .workers import Memory, Worker
from .workloads import WORKLOADS, Shapes, gpt2

COLUMNS = {
    "ms": "Wall time, ms",
    "launches": "Kernels and copies in a step",
    "scratch GiB": "Peak scratch, GiB",
    "held GiB": "Held between steps beyond parameters, gradients and moments, GiB",
    "cold s": "First step with empty caches, s (while other processes compile)",
    "warm s": "First step of a new process with full caches, s (likewise)",
    "pass TB/s": "Passes outside the products, each run alone, TB/s",
}
_CONTEXT = 0.7e9  # GPU memory that a process takes just by using CUDA
_SAME_KERNELS = ("new-gradients", "optimizer")  # as step_


class Benchmark:
    def __init__(self, args: argparse.Namespace, workloads: dict[str, Shapes], caches: Path) -> None:
        self.args, self.workloads, self.caches = args, workloads, caches
        self.results: dict[str, dict[str, Result]] = defaultdict(lambda: defaultdict(dict))
        self.gpu = args.device == "cuda"
        free, self.machine = torch.inf, "the CPU"
        if self.gpu:
            with closing(self.worker("probe")) as worker:
                free, self.machine = worker.call(_describe_gpu)
        self.memory = Memory(0.96 * free)
        self.turns: list[tuple[Worker, list[str], str]] = []
        self._start, self._lock = time.perf_counter(), threading.Lock()

    def worker(self, cache: str) -> Worker:
        return Worker(self.caches / cache, self.args.patience)

    def compile(self) -> None:
        """Leaves in `turns` a ready process for each workload, and one more for gram-newton-schulz."""
        names, first = self.args.contenders, next(iter(self.workloads))
        largest_first = sorted(self.workloads, key=lambda workload: -sum(elements(self.workloads[workload])))
        others = [name for name in names if name != GRAM]
        with ThreadPoolExecutor(64) as pool:
            jobs = [pool.submit(self._prepare_gram, workload) for workload in largest_first if GRAM in names]
            time.sleep(self.gpu)  # they take longest, so they get memory first
            pairs = [(name, first) for name in others if name not in _SAME_KERNELS]
            everywhere = [name for name, _ in pairs if name == "step_" or self.args.all_first_steps]
            pairs += [(name, workload) for name in everywhere for workload in largest_first if workload != first]
            colds = {pair: pool.submit(self._first_steps, *pair) for pair in pairs}
            for workload in self.workloads if others else ():
                needed = [job for (_, of), job in colds.items() if of in (first, workload)]
                jobs.append(pool.submit(self._prepare, others, workload, needed))
        for job in (*jobs, *colds.values()):
            job.result()

    def _first_steps(self, name: str, workload: str, columns: Sequence[str] = ("cold s", "warm s")) -> None:
        cache = f"{name}-{workload}"
        with self.memory.claim(self._need(name, workload)):
            for column in columns:
                with closing(self.worker(cache)) as worker:
                    if result := self._try(worker, first_step, name, workload):
                        self._record(name, workload, {column: result["seconds"]})
        if name in OURS and (self.caches / cache).exists():
            shutil.copytree(self.caches / cache, self.caches / "shared", copy_function=_link, dirs_exist_ok=True)

    def _prepare_gram(self, workload: str) -> None:
        with self.memory.claim(self._need(GRAM, workload)):
            worker = self.worker(f"{GRAM}-{workload}")
            if not (result := self._try(worker, first_step, GRAM, workload)):
                return worker.close()
            self.memory.keep(result["reserved"] + _CONTEXT)
        self._record(GRAM, workload, {"cold s": result["seconds"]})
        self.turns.insert(0, (worker, [GRAM], workload))  # first, since its graphs hold memory
        if self.args.all_first_steps or workload == next(iter(self.workloads)):
            self._first_steps(GRAM, workload, ["warm s"])

    def _prepare(self, names: list[str], workload: str, compiling: list[Future[None]]) -> None:
        wait(compiling)
        worker, working = self.worker("shared"), []
        self.memory.keep(_CONTEXT)
        for name in names:
            with self.memory.claim(self._need(name, workload)):
                if self._try(worker, first_step, name, workload):
                    working.append(name)
                else:
                    worker = self._replace(worker)
        self.turns.append((worker, working, workload))

    def measure(self) -> None:
        for worker, names, workload in self.turns:
            for measurement in (timing, profiled) if self.gpu else (timing,):
                for name in names:
                    if result := self._try(worker, measurement, name, workload):
                        self._record(name, workload, result)
                    elif name == GRAM or measurement is profiled:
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
        shapes = self.workloads[workload]
        muon, adamw = elements(shapes)
        moments, buffer = 4 * muon + 8 * adamw, 4 * max(map(torch.Size.numel, map(torch.Size, shapes.values())))
        extra = {GRAM: 6 * muon, "update": moments + 8 * (muon + adamw), "new-gradients": 4 * (muon + adamw)}
        return _CONTEXT + buffer + moments + min(10 * muon, 2**32) + extra.get(name, 0)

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
                print_table(["", *self.workloads, "geometric mean"], _speedups(table))


def _link(source: str, target: str) -> None:
    """Unlike a copy, a link is never seen half written."""
    with suppress(FileExistsError):
        os.link(source, target)


def _pairs(result: Result) -> list[str]:
    return [f"| {value} {key}" for key, value in result.items()]


def _speedups(times: dict[str, list[Any]]) -> list[list[object]]:
    ratios = {name: [a / b for a, b in zip(times[GRAM], row, strict=True)] for name, row in times.items() if all(row)}
    return [[name, *row, statistics.geometric_mean(row)] for name, row in ratios.items()]


def _describe_gpu() -> tuple[float, str]:
    return torch.cuda.mem_get_info()[0], torch.cuda.get_device_name()


def main() -> None:
    known = WORKLOADS | {"tiny": gpt2(2, 64, vocabulary=256, positions=64)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=known, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=Path, help="rewritten as each result comes")
    parser.add_argument("--all-first-steps", action="store_true", help="by default most get only the first workload")
    parser.add_argument("--patience", type=float, default=150, help="seconds until one measurement is given up")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        benchmark = Benchmark(args, {name: known[name] for name in args.workloads}, Path(caches))
        benchmark.compile()
        benchmark.measure()
    benchmark.report()
    sys.exit(any("error" in result for row in benchmark.results.values() for result in row.values()))


if __name__ == "__main__":
    main()
