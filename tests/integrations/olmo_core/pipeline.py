"""What OLMo-core's pipeline needs to run on gloo, with or without us."""

import torch
import torch.distributed as dist
from olmo_core.distributed.parallel import PipelineScheduleType
from olmo_core.train.train_module import TransformerPipelineParallelConfig
from olmo_core.train.train_module.transformer.pipeline import pipeline_schedule

_REQUESTS = []


def two_parts_a_rank():
    return TransformerPipelineParallelConfig(
        degree=2,
        schedule=PipelineScheduleType.custom_interleaved_1F1B,
        use_custom_stage_implementation=True,
    )


def make_runnable(module):
    pipeline_schedule.GPUActivationOffloader.__init__ = lambda self, target_device: None
    torch.cuda.current_device = lambda: "cpu"
    dist.batch_isend_irecv = _keeping_requests
    for stage in module._pp_stages:
        stage.p2p_dtype = torch.float32  # it assumes a model in bf16
        _keep_outputs(stage.submod)


def _keeping_requests(operations, start=dist.batch_isend_irecv):
    """It does not wait for the send of a loss, and gloo drops a send whose request has died."""
    requests = start(operations)
    _REQUESTS.extend(requests)
    return requests


def _keep_outputs(part):
    """In 3.0.0, the hook that collects the losses returns an output that its own stage refuses."""
    register = part.register_forward_hook

    def register_as_listener(hook):
        def listen(*args):
            hook(*args)

        return register(listen)

    part.register_forward_hook = register_as_listener
