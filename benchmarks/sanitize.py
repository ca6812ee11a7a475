"""Launches each of a backend's kernels, on small and ragged shapes, for compute-sanitizer to watch."""

import argparse

import dmuon_fx as fx

from .workloads import random_tree

SHAPES = {
    "wide": (300, 2100),
    "tall": (400, 260),
    "large": (700, 1100),
    "experts": (2, 384, 512),
    "long": (130, 8200),
    "thin": (20, 33),
    "embed": (9, 7),
    "bias": (8,),
}
# More patches than the persistent kernel has clusters. Triton's blocks take one tile each, so it would only be slower.
_FILLING = {"large": (1100, 2048), "experts": (30, 384, 512)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=("cute", "triton"))
    backend = parser.parse_args().backend
    shapes = SHAPES | (_FILLING if backend == "cute" else {})
    params, grads = random_tree(shapes), random_tree(shapes)
    grads["wide"][:100] *= 1e6  # so that some blocks need rescaling
    tx = fx.chain(fx.segment_clip(1.0), fx.muon(1e-3, weight_decay=0.1))
    with fx.use_backend(backend):
        state = tx.init(params)
        tx.step_(grads, state, params)
        fx.apply_updates_(params, tx.update(grads, state, params)[0])
    print(backend, "finite:", all(p.isfinite().all() for p in params.values()))


if __name__ == "__main__":
    main()
