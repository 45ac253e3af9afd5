"""Trains a transformer with AdamW, and prints its true sizes and the CPU time of its steps.

python [-m aliquot --trace FILE] benchmarks/trace/fine_tune.py tiny|distilbert [--steps N]
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import torch


def tiny() -> tuple[Any, Callable[[], Any]]:
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2)
    return model, lambda: model(torch.randn(4, 32, 64)).square().mean()


def distilbert() -> tuple[Any, Callable[[], Any]]:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    labels = torch.randint(2, (8,))
    return model, lambda: model(input_ids=torch.randint(30_000, (8, 64)), labels=labels).loss


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", choices=["tiny", "distilbert"])
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, loss = tiny() if options.model == "tiny" else distilbert()
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    seconds = []
    for _ in range(options.steps):
        optimizer.zero_grad()
        began = time.process_time()
        loss().backward()
        optimizer.step()
        seconds.append(time.process_time() - began)
    report = {
        "step_ms": 1000 * min(seconds),
        "parameter": sum(p.nbytes for p in model.parameters()),
        "gradient": sum(p.grad.nbytes for p in model.parameters()),
        "optimizer": sum(t.nbytes for state in optimizer.state.values() for t in state.values()),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
