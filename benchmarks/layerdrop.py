"""Times steps on which a new set of layers has no gradients, in turn with steps on which all have them."""

import argparse
import random
import statistics
from functools import partial

import torch

import dmuon_fx as fx

from .measure import print_table, seconds
from .workloads import random_tree, repeated

LAYERS, PATTERNS = 12, 90


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    width, pick = args.width, random.Random(0)
    layer = {"up.weight": (4 * width, width), "down.weight": (width, 4 * width), "bias": (width,), "gain": (width,)}
    params, grads = (random_tree(repeated(layer, LAYERS), args.device) for _ in range(2))
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(3e-4))
    step = partial(tx.step_, state=tx.init(params), params=params)

    def pair() -> tuple[float, float]:
        kept = {str(i) for i in range(LAYERS) if pick.random() < 0.7}
        some = {path: grad if path.split(".")[1] in kept else None for path, grad in grads.items()}
        step(grads)  # so that the next step is a steady one
        return seconds(partial(step, grads)), seconds(partial(step, some))

    for _ in range(5):
        pair()
    before = torch.cuda.memory_reserved()
    steady, dropped = (1e3 * statistics.median(times) for times in zip(*(pair() for _ in range(PATTERNS)), strict=True))
    grown = (torch.cuda.memory_reserved() - before) / 1e6
    header = ["leaves", "steady, ms", "new pattern, ms", "ratio", "reserved memory grew by, MB"]
    print_table(header, [[len(params), steady, dropped, dropped / steady, grown]])


if __name__ == "__main__":
    main()
