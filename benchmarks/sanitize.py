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
_VIEWED = {"transposed": (150, 261), "heads": (70, 99), "in_out": (131, 200), "absent": (33, 20)}
# More cluster tiles than the persistent kernel has clusters. It would only slow Triton, with its tile a block.
_FILLING = {"large": (1100, 2048), "experts": (30, 384, 512)}


def _reductions_and_views() -> None:
    params, grads = random_tree(_VIEWED), random_tree(_VIEWED)
    params["transposed"], grads["absent"] = params["transposed"].T.contiguous().T, None
    views = {"heads": fx.Rearrange("o (h d) -> h o d", h=3), "in_out": fx.Rearrange("i o -> o i")}
    stages = fx.momentum(), fx.newton_schulz(matrices=views), fx.normalize_rows(long_side=True), fx.hyperball(1e-2)
    tx = fx.monitor(fx.chain(fx.skip_spikes(), *stages))
    tx.step_(grads, tx.init(params), params)
    print("reductions finite:", all(p.isfinite().all() for p in params.values()))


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
        tx.update_(grads, state, params)
        _reductions_and_views()
    print(backend, "finite:", all(p.isfinite().all() for p in params.values()))


if __name__ == "__main__":
    main()
