"""Fine-tune a causal language model on a text file, with fully_shard and a guarded step.

The loss is summed over tokens, and the clip divides by their number in the same pass.
Needs the `finetune` extra. Run it again with more --steps to resume from its checkpoint.

torchrun --standalone --nproc-per-node 2 examples/finetune.py my_text.txt --lora 8
"""

import argparse
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from tiny_transformer import finish, say, start
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsdp_clip import GradClipper, ZClip

TRAINABLE_ONLY = StateDictOptions(ignore_frozen_params=True, strict=False)


def parse_arguments():
    def positive(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train only LoRA adapters")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch-size", type=positive, default=2, help="for each rank")
    parser.add_argument("--accumulation", type=positive, default=2)
    parser.add_argument("--context", type=positive, default=64)
    parser.add_argument("--lr", type=float, help="5e-5, or 5e-4 with LoRA")
    parser.add_argument("--max-norm", type=float, default=1.0)
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--save-every", type=positive, default=100)
    args = parser.parse_args()
    try:
        args.text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    return args


def load_model(args, device):
    torch.manual_seed(0)  # every rank must draw the same adapters
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    layer_names = model._no_split_modules or ()
    if args.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=args.lora, target_modules="all-linear"))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in reversed(list(model.modules())):
        if type(module).__name__ in layer_names:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh).train()


class Checkpoints:
    """One folder for each saved step. The last one goes only once the next is complete."""

    def __init__(self, folder, model, optimizer, clipper):
        self.folder, self.model, self.optimizer, self.clipper = folder, model, optimizer, clipper

    def _state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=TRAINABLE_ONLY)
        return {"model": model, "optimizer": optimizer, "clipper": self.clipper}

    def _latest(self):
        complete = self.folder.glob("step-*/.metadata")
        return max((int(path.parent.name.removeprefix("step-")) for path in complete), default=0)

    def save(self, step):
        previous = self._latest()
        dcp.save(self._state(), checkpoint_id=self.folder / f"step-{step}")
        if previous and dist.get_rank() == 0:
            shutil.rmtree(self.folder / f"step-{previous}")
        say(f"saved {self.folder / f'step-{step}'}")

    def resume(self):
        """Returns the number of steps already taken."""
        if step := self._latest():
            state = self._state()
            dcp.load(state, checkpoint_id=self.folder / f"step-{step}")
            set_state_dict(
                self.model,
                self.optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
                options=TRAINABLE_ONLY,
            )
            say(f"resumed after step {step}")
        return step


def main():
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text, verbose=False)["input_ids"])
    if len(tokens) <= args.context:
        raise SystemExit(f"The text has {len(tokens)} tokens. Add more, or lower --context.")
    device = start()
    model = load_model(args, device)
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trainable, args.lr or (5e-4 if args.lora else 5e-5))
    clipper = GradClipper(model, ZClip(args.max_norm), max_consecutive_skips=5)
    checkpoints = Checkpoints(args.checkpoints, model, optimizer, clipper)

    for step in range(checkpoints.resume() + 1, args.steps + 1):
        # Batches and dropout follow from the step, so a resumed run repeats the unbroken one.
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        totals = torch.zeros(2, device=device)  # of the losses, and of the tokens
        for part in range(args.accumulation):
            starts = torch.randint(len(tokens) - args.context, (args.batch_size, 1))
            rows = tokens[starts + torch.arange(args.context + 1)].to(device)
            model.set_requires_gradient_sync(part == args.accumulation - 1)
            logits = model(input_ids=rows[:, :-1], use_cache=False).logits
            targets = rows[:, 1:].flatten()
            loss = F.cross_entropy(logits.flatten(0, 1), targets, reduction="sum")
            loss.backward()
            totals[0] += loss.detach()
            totals[1] += len(targets)
        dist.all_reduce(totals)
        summed_loss, count = totals
        # fully_shard has averaged the gradients over the ranks, where we want their sum.
        result = clipper.step(optimizer, multiply_by=dist.get_world_size() / count)
        if result.skipped:
            say(f"step {step} was skipped\n{clipper.explain(top=5)}")
        optimizer.zero_grad()
        mean = (summed_loss / count).item()
        say(f"step {step:4}  loss {mean:.4f}  norm {result.total_norm.item():.4f}")
        if step % args.save_every == 0 or step == args.steps:
            checkpoints.save(step)
    finish()


if __name__ == "__main__":
    main()
