"""Surveys every architecture of transformers, timm and diffusers that builds on the meta device. It downloads nothing.

python -m benchmarks.routing transformers timm diffusers --jobs 8
python -m benchmarks.routing timm --match resnet --show misread
"""

import argparse
import json
import logging
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import torch
from torch import nn

import dmuon_fx as fx

from .judge import FINDINGS, findings
from .models import LIBRARIES, architectures, build
from .passes import observe
from .usage import is_matrix

WAYS = ("with the module", "by names")


@dataclass
class Result:
    name: str
    built: bool = False
    ran_whole: bool = False
    roles: Counter[str] = field(default_factory=Counter)
    """How many of its matrices have each role."""
    found: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """The paths for each way of routing and each finding."""


def survey(library: str, cache: Path, name: str) -> Result:
    try:
        model = build(library, name)
    except Exception:  # its default config is incomplete, or it needs a download or another package
        return Result(name)
    return examine(name, model, cache / f"{name}.json")


def examine(name: str, model: nn.Module, cached: Path) -> Result:
    params = dict(model.named_parameters())
    routings = dict(zip(WAYS, (fx.labels_from(model), fx.muon_labels), strict=True))
    if not cached.exists():
        cached.write_text(json.dumps(observe(model)))
    roles, ran_whole = json.loads(cached.read_text())
    counts = Counter(roles[path][0] if path in roles else "unused" for path, p in params.items() if is_matrix(p))
    result = Result(name, True, ran_whole, counts)
    for way, routing in routings.items():
        for finding, path in findings(routing, params, roles):
            result.found.setdefault((way, finding), []).append(path)
    return result


def table(library: str, results: list[Result]) -> Iterator[str]:
    built = [result for result in results if result.built]
    roles = sum((result.roles for result in built), Counter())
    yield f"{library} {version(library)}: {len(built)} of {len(results)} architectures build"
    yield f"  {sum(result.ran_whole for result in built)} ran whole; matrices by role: {dict(roles.most_common())}"
    for way in WAYS:
        yield f"  {way}: architectures (matrices)"
        for finding in FINDINGS:
            paths = [result.found[way, finding] for result in built if (way, finding) in result.found]
            yield f"    {finding:<16}{len(paths):>5} {len(paths) / max(1, len(built)):>6.1%} ({sum(map(len, paths))})"


def details(result: Result, shown: Iterable[str]) -> Iterator[str]:
    for (way, finding), paths in result.found.items():
        if finding in shown:
            yield f"{result.name}, {way}: {len(paths)} {finding}, such as {paths[0]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", nargs="+", choices=LIBRARIES)
    parser.add_argument("--match", default="", help="only architectures whose name contains this")
    parser.add_argument("--show", nargs="*", choices=FINDINGS, default=["raises", "misrouted"], help="findings to list")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--cache", type=Path, default=Path("build/routing"), help="where the observed roles are kept")
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    for library in args.libraries:
        cache = args.cache / f"{library}-{version(library)}"
        cache.mkdir(parents=True, exist_ok=True)
        names = [name for name in architectures(library) if args.match in name]
        results = []
        with get_context("fork").Pool(args.jobs) as pool:
            for result in pool.imap_unordered(partial(survey, library, cache), names):
                results.append(result)
                for line in details(result, args.show):
                    print(line, flush=True)
        print(*table(library, results), sep="\n", flush=True)


if __name__ == "__main__":
    main()
