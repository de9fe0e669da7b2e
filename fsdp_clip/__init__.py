"""Gradient clipping for sharded PyTorch training: FSDP1, fully_shard and DTensor."""

from ._clipper import GradClipper
from ._explain import Explanation
from ._functions import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from ._marking import mark_sharded, mark_tied
from ._result import ClipResult
from ._validate import ValidationReport, validate
from ._zclip import ZClip

__all__ = [
    "ClipResult",
    "Explanation",
    "GradClipper",
    "ValidationReport",
    "ZClip",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "mark_sharded",
    "mark_tied",
    "validate",
]
