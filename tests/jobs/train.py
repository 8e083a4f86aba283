"""A training loop on one rank or with data parallelism, in the variations that people use."""

import argparse
import contextlib
import functools
import random

import models
import optimizers
import ranks
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformer import SHAPES
from witness import Witness, size_of

FLAGS = [
    "count-flops",
    "clip",
    "scale-loss",
    "average",
    "checkpoint",
    "keep-gradients",
    "vary-length",
    "lora",
]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=SHAPES, default="small-gpt2")
    add("--library", choices=["torch", "transformers"], default="torch")
    add("--ranks", type=int, default=1, help="fork this many; leave it out under torchrun")
    add("--parallel", choices=["ddp", "ddp-views", "fsdp1", "fsdp2", "hsdp"])
    add("--steps", type=int, default=6)
    add("--micro-batches", type=int, default=1)
    add("--batch", type=int, default=2)
    add("--length", type=int, default=128)
    add("--optimizer", choices=["adamw", "sgd", "rmsprop", "adafactor", "muon"], default="adamw")
    add("--loop", choices=optimizers.LOOPS, default="foreach")
    add("--master", choices=["cuda", "cpu"], help="keep fp32 master weights there")
    add("--freeze", type=int, default=0, help="freeze the embeddings and this many blocks")
    add("--leak-mb", type=int, default=0, help="keep this much more at each step")
    for flag in FLAGS:
        add(f"--{flag}", action="store_true")
    return parser.parse_args()


def adapt(model, args):
    if args.freeze:
        embeddings = [m for m in model.modules() if isinstance(m, torch.nn.Embedding)]
        for module in [*embeddings, *models.blocks_of(model)[: args.freeze]]:
            module.requires_grad_(False)
    if args.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    model.checkpointed = args.checkpoint
    return model.bfloat16() if args.master else model


def distribute(model, parallel):
    if parallel in ("ddp", "ddp-views"):
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=parallel != "ddp")
    blocks = models.blocks_of(model)
    if parallel == "fsdp1":
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(blocks[0])}),
            mixed_precision=fsdp.MixedPrecision(torch.bfloat16),
        )
    world = dist.get_world_size()
    layout = {"replicate": 2, "shard": world // 2} if parallel == "hsdp" else {"shard": world}
    mesh = init_device_mesh("cuda", tuple(layout.values()), mesh_dim_names=tuple(layout))
    for module in [*blocks, model]:
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    return model


class Trainer:
    def __init__(self, model, witness, args):
        self.model, self.witness, self.args = model, witness, args
        self.trained = [p for p in model.parameters() if p.requires_grad]
        self.master = optimizers.MasterWeights(self.trained, args.master) if args.master else None
        updated = self.master.masters if self.master else self.trained
        self.optimizers = optimizers.create(args.optimizer, args.loop, updated)
        self.scaler = torch.amp.GradScaler(enabled=args.scale_loss)
        self.average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn()) if args.average else None
        self.lengths = random.Random(0)
        # FSDP and master weights do their own casting.
        casts = not args.master and args.parallel in (None, "ddp", "ddp-views")
        half = torch.float16 if args.scale_loss else torch.bfloat16
        self.autocast = functools.partial(torch.autocast, "cuda", half, enabled=casts)

    def accumulate(self):
        args = self.args
        for _ in range(args.micro_batches):
            length = self.lengths.randint(args.length // 2, args.length) if args.vary_length else args.length
            ids = self.witness.fed(models.batch(SHAPES[args.model], args.batch, length))
            with self.autocast():
                loss = models.loss_of(self.model, ids)
            self.scaler.scale(loss / args.micro_batches).backward()

    def update(self):
        if self.args.clip:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        if self.master:
            self.master.take_gradients()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad(set_to_none=not self.args.keep_gradients)
        self.scaler.update()
        if self.master:
            self.master.publish()
        if self.average:
            self.average.update_parameters(self.model)
            # No kernel runs on the null GPU, so the count that the next update reads comes from the host.
            self.average.n_averaged.copy_(torch.tensor(1))


def main():
    args = parse_arguments()
    ranks.join(args.ranks)
    model = adapt(models.build(SHAPES[args.model], args.library), args)
    witness = Witness(size_of(model))
    witness.watch_blocks(models.blocks_of(model))
    if args.parallel:
        model = distribute(model, args.parallel)
    witness.holds(model.parameters())
    trainer = Trainer(model, witness, args)
    leaked = []
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for step in range(args.steps):
            with witness.counting_flops() if args.count_flops and step == 0 else contextlib.nullcontext():
                trainer.accumulate()
            trainer.update()
            leaked.append(torch.empty(args.leak_mb << 20, dtype=torch.uint8, device="cuda"))
            if args.count_flops and args.parallel:
                dist.barrier()  # Counting slows the ranks unevenly, which must not spill into a timed step.
            if args.parallel == "ddp-views" and step == 0:
                # Until NCCL's watchdog has looked, the first buckets stay, so the peak would vary by chance.
                dist.group.WORLD._wait_for_pending_works()
            witness.end_step()
    witness.write(trainer.optimizers)
    ranks.leave()


if __name__ == "__main__":
    main()
