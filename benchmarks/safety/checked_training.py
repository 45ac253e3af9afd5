"""Times training and generation with and without ``--check``, and compares their results.

    python benchmarks/safety/checked_training.py [--steps N] [WORKLOAD ...]

Needs PyTorch, torchvision and transformers, and no weights. Each run is a process of its own, on
one thread. Exits with 1 if a check makes a finding or changes a result.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

Step = Callable[[], Any]


def training(model: Any, loss: Step) -> Step:
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> Any:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        return next(model.parameters())

    return step


def images(name: str, *, autocast: bool = False, compiled: bool = False) -> Step:
    import torch
    import torchvision

    model = torchvision.models.get_model(name)
    forward = torch.compile(model.layer1) if compiled else model
    batch = torch.randn(4, 64, 28, 28) if compiled else torch.randn(4, 3, 112, 112)

    def loss() -> Any:
        with torch.autocast("cpu", enabled=autocast):
            return forward(batch).float().square().mean()

    return training(model.layer1 if compiled else model, loss)


def text(*, checkpointing: bool = False) -> Step:
    import torch
    import transformers

    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    if checkpointing:
        model.gradient_checkpointing_enable()
    ids, labels = torch.randint(1000, (4, 64)), torch.randint(2, (4,))
    return training(model, lambda: model(ids, labels=labels).loss)


def generation() -> Step:
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2)).eval()
    prompt = torch.randint(1000, (1, 8))
    return lambda: model.generate(prompt, max_new_tokens=8, do_sample=True, pad_token_id=0)


WORKLOADS: dict[str, Callable[[], Step]] = {
    "densenet121": lambda: images("densenet121"),
    "resnet18": lambda: images("resnet18"),
    "distilbert": text,
    "generation": generation,
    "autocast": lambda: images("resnet18", autocast=True),
    "checkpointing": lambda: text(checkpointing=True),
    "compile": lambda: images("resnet18", compiled=True),
}


def measure(names: list[str], steps: int) -> None:
    import torch

    torch.set_num_threads(1)
    for name in names:
        torch.manual_seed(0)
        step = WORKLOADS[name]()
        seconds = []
        for _ in range(steps):
            start = time.process_time()
            result = step()
            seconds.append(time.process_time() - start)
        digest = hashlib.sha256(result.detach().numpy().tobytes()).hexdigest()
        print(json.dumps([min(seconds), digest]), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.workloads or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if arguments.measure:
        measure(names, arguments.steps)
        return 0

    script = [__file__, "--measure", f"--steps={arguments.steps}", *names]
    plain, checked = (
        subprocess.run([sys.executable, *launcher, *script], stdout=subprocess.PIPE, check=False)
        for launcher in ([], ["-m", "aliquot", "--check"])
    )
    sound = plain.returncode == checked.returncode == 0
    print(f"{'':14}{'plain s':>9}{'checked s':>11}{'ratio':>7}  results")
    rows = zip(names, plain.stdout.splitlines(), checked.stdout.splitlines(), strict=False)
    for name, first, second in rows:
        (before, wanted), (after, got) = json.loads(first), json.loads(second)
        sound &= got == wanted
        verdict = "same" if got == wanted else "DIFFER"
        print(f"{name:14}{before:9.3f}{after:11.3f}{after / before:7.2f}  {verdict}")
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
