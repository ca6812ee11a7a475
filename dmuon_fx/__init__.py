"""The Muon optimizer for PyTorch, as pure transforms that compose and fuse."""

from . import testing
from .optimizer.adapter import Optimizer, chain_state
from .optimizer.checkpoint import read_checkpoint
from .optimizer.importing import import_state
from .plan.matrices import Batch, Flatten, Rearrange, RowBlocks
from .plan.stages import LeafView, Sums
from .polar import HALLEY, JORDAN, POLAR_EXPRESS, YOU, Schedule, halley
from .runtime.apply import apply_updates, apply_updates_
from .runtime.dispatch import backend
from .runtime.transform import Transform
from .settings import use_backend, workspace_limit
from .sharding.costs import link_rates
from .transforms.adamw import adamw_update, scale_by_adam
from .transforms.cautious import add_cautious_decay
from .transforms.clip import clip_stats, segment_clip, skip_nonfinite
from .transforms.combine import chain, freeze, partition
from .transforms.custom import elementwise, from_functions, matrixwise, normwise, reduction, rowwise
from .transforms.distributed import independent, pipelined_over, replicated_over
from .transforms.labels import labels_from, muon_labels
from .transforms.momentum import momentum
from .transforms.monitor import monitor, monitor_stats, skip_spikes
from .transforms.muon import muon, muon_update
from .transforms.newton_schulz import newton_schulz, orthogonalize
from .transforms.norms import hyperball, normalize_matrices, scale_by_trust_ratio
from .transforms.normuon import normalize_rows
from .transforms.offload import offload_state
from .transforms.qk_clip import qk_clip
from .transforms.rms import scale_by_rms
from .transforms.scaling import add_decayed_weights, scale_by_lr, scale_by_shape
from .transforms.warmup import warmup_cosine, warmup_linear

__all__ = [
    "HALLEY",
    "JORDAN",
    "POLAR_EXPRESS",
    "YOU",
    "Batch",
    "Flatten",
    "LeafView",
    "Optimizer",
    "Rearrange",
    "RowBlocks",
    "Schedule",
    "Sums",
    "Transform",
    "adamw_update",
    "add_cautious_decay",
    "add_decayed_weights",
    "apply_updates",
    "apply_updates_",
    "backend",
    "chain",
    "chain_state",
    "clip_stats",
    "elementwise",
    "freeze",
    "from_functions",
    "halley",
    "hyperball",
    "import_state",
    "independent",
    "labels_from",
    "link_rates",
    "matrixwise",
    "momentum",
    "monitor",
    "monitor_stats",
    "muon",
    "muon_labels",
    "muon_update",
    "newton_schulz",
    "normalize_matrices",
    "normalize_rows",
    "normwise",
    "offload_state",
    "orthogonalize",
    "partition",
    "pipelined_over",
    "qk_clip",
    "read_checkpoint",
    "reduction",
    "replicated_over",
    "rowwise",
    "scale_by_adam",
    "scale_by_lr",
    "scale_by_rms",
    "scale_by_shape",
    "scale_by_trust_ratio",
    "segment_clip",
    "skip_nonfinite",
    "skip_spikes",
    "testing",
    "use_backend",
    "warmup_cosine",
    "warmup_linear",
    "workspace_limit",
]
