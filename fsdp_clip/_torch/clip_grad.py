"""The names of the two halves of torch's clip. Trainers import the private ones too."""

from torch.nn import utils

MEASURE = [(utils, "get_total_norm"), (utils.clip_grad, "_get_total_norm")]
SCALE = [(utils, "clip_grads_with_norm_"), (utils.clip_grad, "_clip_grads_with_norm_")]
