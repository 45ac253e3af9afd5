"""A leak planted in a PyTorch loop is traced to its line."""

import json
import subprocess

import pytest

LOOP = """\
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
def main():
    losses = []
    for _ in range(20):
        prediction = model(torch.randn(32, 64))
        loss = torch.nn.functional.mse_loss(prediction, torch.zeros(32, 1))
        loss.backward()
        {step}
        model.zero_grad()
        losses.append({kept})
main()
"""


@pytest.mark.parametrize(
    ("step", "kept", "lines"),
    [
        ("optimizer.step()", "loss", ["script.py:8 (main)"]),
        ("pass", "loss", ["script.py:8 (main)"]),
        ("optimizer.step()", "loss.item()", []),
    ],
)
def test_the_summary_names_the_line_that_leaks(run, build, tmp_path, step, kept, lines):
    pytest.importorskip("torch")
    run(LOOP.format(step=step, kept=kept), "--trace", "loop.trace")
    command = [build / "aliquot", "trace", "summary", "--json", tmp_path / "loop.trace"]
    growth = json.loads(subprocess.check_output(command))["growth"]
    assert [row["name"].split("/")[-1] for row in growth] == lines
