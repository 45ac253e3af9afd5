#!/usr/bin/env python3
"""Exports networks with seeded weights through both of PyTorch's exporters.

    export_networks.py FOLDER [NAME]...

Writes NAME.onnx with the default exporter, and NAME_script.onnx with the TorchScript one. The batch
size and the length of a text stay symbolic. Needs torch, torchvision, transformers and onnxscript.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models


def conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class C2f(nn.Module):
    """Splits in two, runs a chain of bottlenecks on one half, and joins every stage."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half = outputs // 2
        self.residual = residual
        self.first = conv(inputs, outputs)
        self.chain = nn.ModuleList(
            nn.Sequential(conv(half, half, 3), conv(half, half, 3)) for _ in range(depth)
        )
        self.last = conv((2 + depth) * half, outputs)

    def forward(self, x: Tensor) -> Any:
        parts = list(self.first(x).chunk(2, 1))
        for link in self.chain:
            parts.append(parts[-1] + link(parts[-1]) if self.residual else link(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Sppf(nn.Module):
    """Joins a tensor with three poolings of it, each of the one before."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = conv(width, width // 2), conv(2 * width, width)

    def forward(self, x: Tensor) -> Any:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """Shaped like the smallest YOLOv8. Gives a box and class scores for each cell of 3 grids."""

    BINS, CLASSES = 16, 80

    def __init__(self) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> nn.Sequential:
            return nn.Sequential(conv(width // 2, width, 3, 2), C2f(width, width, depth, True))

        def heads(width: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(conv(c, width, 3), conv(width, width, 3), nn.Conv2d(width, width, 1))
                for c in (64, 128, 256)
            )

        self.to8 = nn.Sequential(conv(3, 16, 3, 2), stage(32, 1), stage(64, 2))
        self.to16 = stage(128, 2)
        self.to32 = nn.Sequential(stage(256, 1), Sppf(256))
        self.up = nn.Upsample(scale_factor=2)
        self.merge = nn.ModuleList([C2f(384, 128), C2f(192, 64), C2f(192, 128), C2f(384, 256)])
        self.down = nn.ModuleList([conv(64, 64, 3, 2), conv(128, 128, 3, 2)])
        self.boxes, self.scores = heads(4 * self.BINS), heads(self.CLASSES)
        self.expectation = nn.Conv2d(self.BINS, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(float(self.BINS)).view(1, -1, 1, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.to8(image)
        middle = self.to16(fine)
        coarse = self.to32(middle)
        middle = self.merge[0](torch.cat([self.up(coarse), middle], 1))
        fine = self.merge[1](torch.cat([self.up(middle), fine], 1))
        middle = self.merge[2](torch.cat([self.down[0](fine), middle], 1))
        coarse = self.merge[3](torch.cat([self.down[1](middle), coarse], 1))

        cells, centres, strides = [], [], []
        for level, x in enumerate([fine, middle, coarse]):
            cells.append(torch.cat([self.boxes[level](x), self.scores[level](x)], 1).flatten(2))
            grid = torch.meshgrid(torch.arange(x.shape[3]), torch.arange(x.shape[2]), indexing="xy")
            centres.append(torch.stack(grid).flatten(1) + 0.5)
            strides.append(torch.full_like(centres[-1][:1], 8 << level))
        bins, scores = torch.cat(cells, 2).split([4 * self.BINS, self.CLASSES], 1)
        bins = bins.view(bins.shape[0], 4, self.BINS, -1).transpose(1, 2).softmax(1)
        before, after = self.expectation(bins).flatten(1, 2).chunk(2, 1)
        box = torch.cat([torch.cat(centres, 1) + (after - before) / 2, before + after], 1)
        return box * torch.cat(strides, 1), scores.sigmoid()


class DistilBert(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoConfig, AutoModel  # Slow to import.

        super().__init__()
        self.model = AutoModel.from_config(AutoConfig.for_model("distilbert"))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def tiny_vit() -> Any:
    model = models.VisionTransformer(224, 16, 12, 3, hidden_dim=192, mlp_dim=768)
    nn.init.normal_(model.heads.head.weight, std=0.1)  # It starts as zeros.
    return model


# How to make each, and the size of its image: none for a text.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int | None]] = {
    "detector": (Detector, 640),
    "inception_v3": (lambda: models.inception_v3(aux_logits=False, init_weights=False), 299),
    "efficientnet_b0": (models.efficientnet_b0, 224),
    "vit_tiny": (tiny_vit, 224),
    "distilbert": (DistilBert, None),
}


def make_inputs(size: int | None) -> dict[str, Tensor]:
    if size is not None:
        return {"image": torch.randn(2, 3, size, size)}
    mask = torch.arange(32) < torch.tensor([[32], [20]])
    return {"input_ids": torch.randint(30000, (2, 32)), "attention_mask": mask.long()}


def measure_statistics(model: nn.Module, inputs: dict[str, Tensor]) -> None:
    """Without this a deep network forgets its input, and its output shows no fault."""
    for layer in model.eval().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train()
            layer.momentum = 1.0
            layer.bias.normal_(0.5, 0.2)
    model(*inputs.values())
    model.eval()


@torch.no_grad()
def export(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    make, size = NETWORKS[name]
    model, inputs = make(), make_inputs(size)
    measure_statistics(model, inputs)
    axes = {0: "batch"} if size else {0: "batch", 1: "length"}
    # The default exporter's optimiser gives one bias to two convolutions of the same input.
    exporters: dict[str, dict[str, Any]] = {
        "": {"dynamic_shapes": [axes] * len(inputs), "external_data": False, "optimize": False},
        "_script": {"dynamo": False, "dynamic_axes": dict.fromkeys(inputs, axes)},
    }
    for suffix, options in exporters.items():
        path = folder / f"{name}{suffix}.onnx"
        torch.onnx.export(model, tuple(inputs.values()), path, input_names=list(inputs), **options)
        print(path, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=", ".join(NETWORKS))
    args = parser.parse_args()
    if unknown := set(args.names) - set(NETWORKS):
        parser.error(f"no such network: {', '.join(sorted(unknown))}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or NETWORKS:
        export(name, args.folder)


if __name__ == "__main__":
    main()
