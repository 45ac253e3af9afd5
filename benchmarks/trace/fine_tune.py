"""Trains a transformer with AdamW on one thread, and prints the true sizes of its tensors.

python -m aliquot --trace FILE benchmarks/trace/fine_tune.py tiny|distilbert [--steps N]
python benchmarks/trace/fine_tune.py tiny|distilbert --overhead ROUNDS [--steps N]

The second compares the CPU time of a step with a trace and without, in turn; and with memray, if
that is installed.
"""

import argparse
import contextlib
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aliquot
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


def compare_recorders(best_step: Callable[[], float], rounds: int, file: Path) -> None:
    settings: dict[str, Callable[[], Any]] = {
        "aliquot": aliquot.installed,
        "traced": lambda: aliquot.installed(trace=file),
    }
    with contextlib.suppress(ImportError):
        import memray

        settings |= {"python": contextlib.nullcontext, "memray": lambda: memray.Tracker(file)}
    best = dict.fromkeys(settings, float("inf"))
    for _ in range(rounds):
        for name, setting in settings.items():
            file.unlink(missing_ok=True)
            with setting():
                best[name] = min(best[name], 1000 * best_step())
    for recorded, base in (("traced", "aliquot"), ("memray", "python")):
        if recorded in best:
            added = best[recorded] / best[base] - 1
            print(f"{recorded}: {best[base]:.2f} ms to {best[recorded]:.2f} ms, {added:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", choices=["tiny", "distilbert"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--overhead", type=int, metavar="ROUNDS")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, loss = tiny() if options.model == "tiny" else distilbert()
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def best_step() -> float:
        seconds = []
        for _ in range(options.steps):
            began = time.process_time()
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            seconds.append(time.process_time() - began)
        return min(seconds)

    if options.overhead:
        with tempfile.TemporaryDirectory() as folder:
            compare_recorders(best_step, options.overhead, Path(folder, "recording"))
        return
    best_step()
    sizes = {
        "parameter": sum(p.nbytes for p in model.parameters()),
        "gradient": sum(p.grad.nbytes for p in model.parameters()),
        "optimizer": sum(t.nbytes for state in optimizer.state.values() for t in state.values()),
    }
    print(json.dumps(sizes))


if __name__ == "__main__":
    main()
