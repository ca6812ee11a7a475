"""Launches every kernel once, on small and ragged shapes, for compute-sanitizer to watch."""

import torch

import dmuon_fx as fx

from .workloads import random_tree

SHAPES = {
    "wide": (300, 2100),
    "tall": (400, 260),
    "large": (1100, 2048),
    "experts": (30, 384, 512),  # more patches than clusters
    "long": (130, 8200),
    "thin": (20, 33),
    "embed": (9, 7),
    "bias": (8,),
}


def main() -> None:
    params, grads = random_tree(SHAPES), random_tree(SHAPES)
    grads["wide"][:100] *= 1e6  # so that some blocks need rescaling
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(1e-3, weight_decay=0.1))
    for backend in {fx.backend().partition(":")[0], "triton"}:
        with fx.use_backend(backend):
            state = tx.init(params)
            tx.step_(grads, state, params)
            fx.apply_updates_(params, tx.update(grads, state, params)[0])
        print(backend, "finite:", all(p.isfinite().all() for p in params.values()))
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
