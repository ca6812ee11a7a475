"""Every interface and many untuned inputs, each beside its fastest peer, and the growth from 500 to 5,000 leaves.

Processes compile side by side, then take turns on the idle device. With one CPU thread, times are CPU time.
"""

import argparse
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from .cases import CASES, GRAM, OURS, Case, small_leaves
from .contenders import CONTENDERS, reserved
from .measure import BUDGET, Work, median_milliseconds, peak_bytes, print_table, seconds
from .workers import Worker

LEAVES = (500, 1000, 2000, 5000)
_YARDSTICK = "clipping and fused AdamW"
_GROWING = {OURS: CASES["step_"].contenders[OURS], _YARDSTICK: CONTENDERS["adamw"]}
_GROWTH = {f"growth-{count}": Case(small_leaves(count), _GROWING, shrinks=False) for count in LEAVES}
_ALL = CASES | _GROWTH
_BEYOND_CACHES = 256 << 20  # bytes


class Figures(NamedTuple):
    """Only the growth cases have more than `ms`."""

    ms: float = math.nan
    cold_ms: float = math.nan
    """With the host's caches full of other data, as a backward pass leaves them."""
    scratch_mib: float = 0.0


def _build(name: str, contender: str, device: str, size: str) -> Work:
    case, tiny = _ALL[name], size == "tiny"
    divisor = 32 if tiny else 4 if device == "cpu" and case.shrinks and size != "whole" else 1
    shapes = {path: tuple(max(n // divisor, min(n, 16)) for n in shape) for path, shape in case.shapes.items()}
    return case.contenders[contender](case.make(dict(list(shapes.items())[: 12 if tiny else None]), device))


def warm_up(name: str, contender: str, device: str, size: str) -> float:
    seconds(_build(name, contender, device, size))
    return reserved()


def measure(name: str, contender: str, device: str, size: str) -> Figures:
    work = _build(name, contender, device, size)
    clock = _cpu_seconds if device == "cpu" and torch.get_num_threads() == 1 else seconds
    start = time.perf_counter()
    for i in range(4):  # graphs are captured on the second or third step
        if i < 1 + (contender == OURS) or time.perf_counter() - start < BUDGET:
            seconds(work)
    ms = median_milliseconds(work, 3, 50, clock)
    if name not in _GROWTH:
        return Figures(ms)
    other_data = torch.zeros(1 if size == "tiny" else _BEYOND_CACHES, dtype=torch.uint8)

    def cold(work: Work) -> float:
        other_data.add_(1)
        return clock(work)

    return Figures(ms, median_milliseconds(work, 15, 15, cold), peak_bytes(work) / 2**20 if device == "cuda" else 0.0)


def _cpu_seconds(work: Work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def _is_healthy() -> bool:
    seconds(reserved)
    return True


class Process:
    """A process and the cases that it has compiled."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.worker = args, Worker(None, args.patience)
        self.ready: list[tuple[str, str]] = []

    def compile(self, queue: SimpleQueue[list[tuple[str, str]] | None]) -> None:
        for pairs in iter(queue.get, None):
            self.ready += [pair for pair in pairs if self.args.device == "cpu" or self.run(warm_up, *pair) is not None]

    def run(self, fn: Callable[..., Any], name: str, contender: str) -> Any:
        try:
            return self.worker.call(fn, name, contender, self.args.device, self.args.size)
        except Exception as error:
            cause = "".join(traceback.format_exception(error.__cause__ or error))
            print(f"{name}, {contender} failed: ...{cause[-900 if contender == OURS else -200 :]}", file=sys.stderr)
        try:
            self.worker.call(_is_healthy, patience=5)
        except Exception:
            self.worker.close()
            self.worker = Worker(None, self.args.patience)
        return None


def contenders_of(name: str, device: str) -> list[str]:
    case = _ALL[name]
    if device == "cpu":
        return [x for x in case.contenders if x != GRAM]
    return [x for x in case.contenders if x != "fp32 loop" or not case.muon_on_kernels]  # it would only lose


def run(args: argparse.Namespace, names: list[str]) -> dict[tuple[str, str], Figures]:
    pairs = [(name, contender) for name in names for contender in contenders_of(name, args.device)]
    # A process compiles quack's kernels once for all its cases, so few processes get those, and they start first.
    gram = [pair for pair in pairs if pair[1] == GRAM]
    rest = sorted((pair for pair in pairs if pair[1] != GRAM), key=lambda pair: pair[0] != "compiled-training")
    count = min(len(pairs), 10) if args.device == "cuda" else 1
    queue: SimpleQueue[list[tuple[str, str]] | None] = SimpleQueue()
    for item in (gram[0::3], gram[1::3], gram[2::3], *([pair] for pair in rest), *[None] * count):
        queue.put(item)
    processes = [Process(args) for _ in range(count)]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda process: process.compile(queue), processes))
    owners, results = {pair: process for process in processes for pair in process.ready}, {}
    for pair in filter(owners.__contains__, pairs):
        if result := owners[pair].run(measure, *pair):
            results[pair] = result
            print(*pair, f"{result.ms:.2f} ms", sep=" | ", file=sys.stderr)
        if args.device == "cuda":
            owners[pair].run(_release, *pair)
    for process in processes:
        process.worker.close()
    return results


def _release(*_: object) -> None:
    torch.cuda.empty_cache()


def _row(name: str, device: str, times: dict[tuple[str, str], float]) -> list[Any]:
    others = [x for x in contenders_of(name, device) if x != OURS]
    ranked = sorted((times[name, x], x) for x in others if (name, x) in times)
    notes = [f"{x} {ms:.2f}" for ms, x in ranked[1:]] + [f"{x} failed" for x in others if (name, x) not in times]
    ours, (ms, best) = times.get((name, OURS)), ranked[0] if ranked else ("", "")
    return [name, ours or "failed", best, ms, ranked[0][0] / ours if ours and ranked else "", ", ".join(notes)]


def report(names: list[str], device: str, results: dict[tuple[str, str], Figures]) -> None:
    cases: dict[str, Case] = {name: CASES[name] for name in names if name in CASES}
    rows = [_row(name, device, {pair: x.ms for pair, x in results.items()}) for name in cases]
    if ratios := [row[4] for row in rows if row[4] and cases[row[0]].muon_on_kernels]:
        rows.append(["geometric mean of the plain Muon cases", "", "", "", statistics.geometric_mean(ratios), ""])
    if rows:
        print_table(["case", "ms", "best peer", "its ms", "ratio", "other peers, ms"], rows)
    if device == "cuda":
        print("\n\\* Its kernels under foreach operations, without its torch.compile, which takes minutes here.")
    if growth := [(count, name) for count in LEAVES if (name := f"growth-{count}", OURS) in results]:
        print()
        rows = []
        for count, name in growth:
            ours, other = results[name, OURS], results.get((name, _YARDSTICK), Figures())
            times = (ours.ms, ours.cold_ms, other.ms, other.cold_ms)
            rows.append([count, *(1e3 * ms / count for ms in times), ours.scratch_mib or ""])
        print_table(["leaves", "µs a leaf", "from cold caches", _YARDSTICK, "from cold caches", "scratch, MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "growth"], default=[*CASES, "growth"])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--patience", type=float, default=120, help="seconds until one measurement is given up")
    sizes = "the usual ones shrink on the CPU, and tiny ones only check the script"
    parser.add_argument("--size", choices=("usual", "whole", "tiny"), default="usual", help=sizes)
    args = parser.parse_args()
    names = [name for chosen in args.cases for name in (_GROWTH if chosen == "growth" else [chosen])]
    results = run(args, names)
    report(names, args.device, results)
    sys.exit(any((name, OURS) not in results for name in names))


if __name__ == "__main__":
    main()
