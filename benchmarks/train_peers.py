"""open_clip's and transformers' own models, losses and steps, and the published recipe's passes on them."""

from argparse import Namespace

import open_clip
import torch
import transformers
from open_clip.task import CLIPTask
from open_clip_train import train
from open_clip_train.optim import OptimizerCfg, create_optimizer
from open_clip_train.precision import get_autocast
from torch import Tensor

from fairray.config.training import Train
from fairray.training.embedding import HALF_PRECISIONS

PRECISIONS = {"float32": "fp32", "tf32": "fp32", "bfloat16": "amp_bf16", "float16": "amp"}
STRATEGIES = ("task", "model", "blocks", "step")


class OpenClip:
    """With its fastest settings: fused AdamW, no clipping, no logging, and the batch already on the device.

    `strategy` is its --torchcompile-strategy. Micro-batches are its --accum-freq.
    """

    def __init__(
        self, model: str, settings: Train, strategy: str | None, images: Tensor, texts: Tensor
    ) -> None:
        device, size = images.device, settings.micro_batch_size or len(images)
        self.model = open_clip.create_model(model, device=device, output_dict=True)
        self.model.set_grad_checkpointing(settings.activation_checkpointing)
        self.task = CLIPTask(self.model, device=device, verbose=False).train()
        # The loss keeps its labels from the first step, which would make the second compile again.
        self.task.loss.get_ground_truth(device, len(images))
        self.batches = [
            {"image": i, "text": t} for i, t in zip(images.split(size), texts.split(size), strict=True)
        ]
        options = OptimizerCfg(lr=settings.learning_rate, opt_kwargs={"fused": True})
        self.optimizer = create_optimizer(self.model, options, device, tensorize=strategy == "step")
        self.autocast = get_autocast(PRECISIONS[settings.precision], device.type)
        self.scaler = torch.amp.GradScaler(device.type) if settings.precision == "float16" else None
        self.flags = Namespace(accum_freq=len(self.batches), grad_clip_norm=None)
        self.tf32 = device.type == "cuda" and settings.precision != "float32"
        self.whole_step = None
        if strategy == "step":
            if self.scaler or len(self.batches) > 1:
                raise SystemExit("open_clip cannot compile a whole step with float16 or micro-batches")
            step = train._make_train_step_no_accum_no_scaler(
                self.task, self.optimizer, self.autocast, self.flags
            )
            self.whole_step = torch.compile(step)
        elif strategy:
            self.task.compile(target=strategy)
        self.group_pass = torch.compile(self.model) if strategy else self.model

    def step(self, groups: int = 0) -> None:
        """For each of `groups` the recipe adds a batch's forward pass without gradients.

        Its Sinkhorn solves are left out, which favours it.
        """
        torch.set_float32_matmul_precision("high" if self.tf32 else "highest")
        torch.backends.cudnn.benchmark = True
        with torch.no_grad(), self.autocast():
            for batch in self.batches * groups:
                self.group_pass(**batch)
        if self.whole_step:
            self.optimizer.zero_grad()
            self.whole_step(self.batches[0])
            self.task.clamp_logit_scale()
        else:
            cached: tuple[list, dict] = ([], {})
            for batch in self.batches:
                train._train_step_eager(
                    self.task, batch, cached, self.optimizer, self.scaler, self.autocast, self.flags
                )
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.benchmark = False


class Transformers:
    """SigLIP's own loss with fused AdamW. `strategy` compiles the whole `model` or its `blocks`."""

    def __init__(
        self, model: str, settings: Train, strategy: str | None, images: Tensor, texts: Tensor
    ) -> None:
        if settings.micro_batch_size or settings.precision not in ("float32", "bfloat16"):
            raise SystemExit("transformers is timed in float32 or bfloat16, and without micro-batches")
        self.model = transformers.AutoModel.from_pretrained(model.removeprefix("local-dir:"))
        self.model.to(images.device).train()
        if settings.activation_checkpointing:
            self.model.gradient_checkpointing_enable()
        blocks = [*self.model.vision_model.encoder.layers, *self.model.text_model.encoder.layers]
        for module in blocks if strategy == "blocks" else [self.model] * bool(strategy):
            module.compile(dynamic=False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), settings.learning_rate, fused=True)
        half = HALF_PRECISIONS.get(settings.precision)
        self.autocast = torch.autocast(images.device.type, half, enabled=bool(half))
        self.batch = {"pixel_values": images, "input_ids": texts}

    def step(self, groups: int = 0) -> None:
        with self.autocast:
            loss = self.model(**self.batch, return_loss=True).loss
            with torch.no_grad():
                for _ in range(groups):
                    self.model(**self.batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
