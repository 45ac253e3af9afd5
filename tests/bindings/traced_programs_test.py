"""What a trace says of PyTorch and NumPy programs: names, roles, copies, pins and advice."""

import json
import re
import subprocess

import pytest

MIB = 1 << 20


@pytest.fixture
def summary(build, tmp_path):
    def summarize(name, *options):
        command = [build / "aliquot", "trace", "summary", "--json", tmp_path / name, *options]
        return json.loads(subprocess.check_output(command))

    return summarize


def line_of(source, mark):
    return next(n for n, line in enumerate(source.splitlines(), 1) if line.endswith(f"# {mark}"))


def number_in(where):
    return int(re.search(r"script\.py:(\d+) ", where)[1])


def sizes(rows, key="bytes"):
    return {row["name"]: row[key] for row in rows}


# One process for all of these, since importing PyTorch takes longer than they do.
TORCH = """\
import dataclasses, faulthandler, threading, time, aliquot, torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256))
    def forward(self, x):
        return self.layers(x)  # forward
def train(net, steps=4):
    optimizer = torch.optim.AdamW(net.parameters())
    for _ in range(steps):
        net(torch.ones(8, 256)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.layers[0].weight.detach().sum().item()
torch.manual_seed(0)
torch.save(Net().state_dict(), "weights.pt")
def load(mmap):
    net = Net()
    net.load_state_dict(torch.load("weights.pt", mmap=mmap), assign=True)
    return net
plain = train(load(False))
for name, mmap in (("roles", False), ("mapped", True)):
    with aliquot.installed(trace=name):
        assert train(load(mmap)) == plain

def loop(faults):
    net, x, table = Net(), torch.ones(1024, 256), torch.ones(1024, 1024)
    optimizer, losses, corners = torch.optim.SGD(net.parameters(), lr=0), [], []
    cache = torch.empty(0 if "growing_cat" in faults else 5 << 19)
    for step in range(5):
        corner = torch.zeros(1 << 20)[:4]  # pinned_base
        corners.append(corner if "pinned_base" in faults else corner.clone())
        del corner
        turned = table.t().contiguous() if "contiguous" in faults else table.t()  # contiguous
        if "growing_cat" in faults:
            cache = torch.cat([cache, x.view(-1), x.view(-1)])  # growing_cat
        else:
            cache[step << 19 : (step + 1) << 19] = 1
        loss = net(x).sum() + turned.sum()  # kept_graph
        loss.backward(retain_graph=True)
        losses.append(loss if "kept_graph" in faults else loss.item())
        del turned
        optimizer.step()
        optimizer.zero_grad()
FAULTS = {"pinned_base", "contiguous", "growing_cat", "kept_graph"}
for mended in ("nothing", *FAULTS):
    with aliquot.installed(trace=mended):
        loop(FAULTS - {mended})
with aliquot.installed(trace="all"):
    loop(set())

with aliquot.installed(trace="copies"):
    data = torch.ones(256, 256)
    row = data[0]
    torch.stack([data, data])  # aten::stack
    data.clone()  # aten::clone
    data.to(torch.float64)  # aten::to
    data.to(torch.float32).contiguous()

activities = [torch.profiler.ProfilerActivity.CPU]
with aliquot.installed(trace="profiled"):
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        train(Net(), 1)
profiler.export_chrome_trace("profile.json.gz")

# A trace changes nothing in what a program does.
@dataclasses.dataclass
class Unhashable(nn.Module):
    def __post_init__(self):
        super().__init__()
    def forward(self, x):
        return x + 1
class Calls(torch.overrides.TorchFunctionMode):
    seen = []
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})
def unusual():
    torch.manual_seed(0)
    x, base, net, Calls.seen = torch.ones(8, 256), torch.ones(1 << 16), Net(), []
    base[:4].sum()
    torch.utils.swap_tensors(base, torch.zeros(4))
    with Calls():
        net(x)
    results = base, Unhashable()(x), torch.jit.trace(Net(), x)(x), nn.LazyLinear(3)(x)
    return [result.tolist() for result in results], Calls.seen
with aliquot.installed(trace="unusual"):
    traced = unusual()
assert traced == unusual()

# The sampler allocates under the generator's lock, which the other thread wants with the GIL.
faulthandler.dump_traceback_later(200, exit=True)
with aliquot.installed(trace="threads"):
    weights, stop = torch.rand(8, 1000), False
    def sample():
        while not stop:
            torch.multinomial(weights, 16, replacement=True)  # sample
    thread = threading.Thread(target=sample)
    thread.start()
    end = time.time() + 0.5
    while time.time() < end:
        torch.get_rng_state()
    stop = True
    thread.join()
"""


def check_roles_and_modules(summary):
    weights = 4 * (2 * 256 * 512 + 512 + 256)
    for name in ("roles", "mapped"):
        found = summary(name, "--steps", "1:")
        roles = sizes(found["roles"])
        assert (roles["parameter"], roles["gradient"]) == (weights, weights)
        assert roles["optimizer"] == 2 * weights + 4 * 4  # And a count of steps for each tensor.
        assert sum(roles.values()) == found["peak_bytes"]
        process = summary(name)["process_at_peak"]
        assert process["mapped_bytes"] == (weights if name == "mapped" else 0)
        resident, untouched = process.pop("resident_bytes"), process.pop("untouched_bytes")
        assert sum(process.values()) - untouched == resident > 50 * MIB
    found = summary("roles", "--by", "module")
    assert found["steps"] == 4
    assert found["peak_at"]["seconds"] <= found["seconds"]
    modules = {row["name"]: row for row in found["live_at_peak"]}
    assert modules["layers.0"]["largest_type"] == "float32[512,256]"
    assert modules["layers.2"]["bytes"] >= 4 * 4 * (256 * 512 + 256)
    # The backward pass has its nodes, and is charged to the lines that caused it.
    nodes = sizes(summary("roles", "--by", "node")["live_at_peak"])
    assert nodes["AddmmBackward0"] >= 2 * 4 * 256 * 512
    lines = {number_in(row["name"]): row for row in summary("roles")["live_at_peak"]}
    assert lines[line_of(TORCH, "forward")]["largest_op"] == "aten::mm"


def check_advice(summary):
    found = summary("nothing")
    savings = {saving["kind"]: saving for saving in found["savings"]}
    for kind in ("pinned_base", "contiguous", "growing_cat", "kept_graph"):
        assert number_in(savings[kind]["line"]) == line_of(TORCH, kind)
        fall = found["peak_bytes"] - summary(kind)["peak_bytes"]
        assert savings[kind]["bytes"] == pytest.approx(fall, rel=0.1)
    mended = summary("all")
    fall = found["peak_bytes"] - mended["peak_bytes"]
    assert found["savings_together_bytes"] == pytest.approx(fall, rel=0.1)
    assert {saving["kind"] for saving in mended["savings"]} <= {"large_batch", "checkpointing"}


def test_pytorch(run, summary):
    pytest.importorskip("torch")
    run(TORCH, hooked=False)
    check_roles_and_modules(summary)
    check_advice(summary)
    found = summary("copies")
    assert {row["op"]: (number_in(row["name"]), row["bytes"]) for row in found["copies"]} == {
        op: (line_of(TORCH, op), size << 18)
        for op, size in (("aten::stack", 2), ("aten::clone", 1), ("aten::to", 2))
    }
    assert found["pins"] == []  # A variable holds the base of `row`.
    assert summary("profile.json.gz")["peak_bytes"] == summary("profiled")["peak_bytes"]
    lines = [number_in(row["name"]) for row in summary("threads")["live_at_peak"]]
    assert line_of(TORCH, "sample") in lines


NUMPY = """\
import numpy as np
def première():
    image = np.ones((512, 512))  # base
    return image[:2, :1].T  # view
held = np.ones(1 << 18)
corners = [première() for _ in range(3)] + [held[:2]]
"""


def test_a_numpy_view_pins_its_base(run, summary, build, tmp_path):
    run(NUMPY, "--trace", "t")
    found = summary("t")
    [pin] = found["pins"]
    assert pin["name"].endswith(f"script.py:{line_of(NUMPY, 'view')} (première)")
    assert number_in(pin["base"]) == line_of(NUMPY, "base")
    assert (pin["count"], pin["bytes"]) == (3, 3 * (2 * MIB - 16))
    assert found["savings"][0]["bytes"] == pytest.approx(4 * MIB, rel=0.01)
    assert found["live_at_peak"][0]["largest_type"] == "float64[512,512]"
    assert found["copied_bytes"] is None
    for grouping in ("op", "module", "role"):
        command = [build / "aliquot", "trace", "summary", tmp_path / "t", "--by", grouping]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (done.returncode, f"cannot group by {grouping}" in done.stderr) == (2, True)


POOL = """\
import multiprocessing, numpy as np
def work(size):
    return np.ones(size).sum()
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.map(work, [1 << 17, 10])
"""


def test_a_jobs_traces_open_together_and_whole(run, summary):
    run(POOL, "--trace", "job.trace")
    assert len(summary("job.trace")["workers"]) == 2
    first, *workers = summary(".")["processes"]
    assert first["trace"].endswith("job.trace")
    assert len(workers) == 2
    for worker in workers:
        assert not worker["truncated"]
        assert MIB <= worker["peak_bytes"] < 2 * MIB
        assert worker["end_bytes"] < MIB


FINE_TUNE = """\
import aliquot, torch
from torch import nn
from torch.utils.checkpoint import checkpoint
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        layer = lambda: nn.Sequential(nn.Linear(128, 512), nn.Tanh(), nn.Linear(512, 128))
        self.layers = nn.ModuleList(layer() for _ in range(8))
    def forward(self, x, wraps):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if wraps else layer(x)
        return x.sum()
def train(name, batch=8, parts=1, wraps=False, steps=3, **limit):
    with aliquot.installed(trace=name, **limit):
        net = Net()
        optimizer = torch.optim.AdamW(net.parameters(), fused=not limit)
        for _ in range(steps):
            for _ in range(parts):
                net(torch.ones(batch, 96, 128), wraps).backward()
            optimizer.step()
            optimizer.zero_grad()
train("plain")
train("half", batch=4)
train("accumulated", batch=4, parts=2)
train("wrapped", wraps=True)
train("single", batch=1)
try:
    train("refused", batch=1, memory_limit="14M")
except RuntimeError:
    print("refused")
"""


def test_advice_for_a_fine_tune_holds_when_it_is_followed(run, summary):
    pytest.importorskip("torch")
    assert run(FINE_TUNE, hooked=False).stdout == "refused\n"
    found = summary("plain")
    savings = {saving["kind"]: saving for saving in found["savings"]}
    promises = {
        "half": savings["large_batch"]["bytes"],
        "accumulated": savings["large_batch"]["accumulated_bytes"],
        "wrapped": savings["checkpointing"]["bytes"],
    }
    for name, promise in promises.items():
        fall = found["peak_bytes"] - summary(name)["peak_bytes"]
        # One layer's temporaries in the backward pass shrink too, and are not promised.
        assert fall - 2 * MIB <= promise <= 1.05 * fall, name
    assert "layers.*" in savings["checkpointing"]["finding"]
    assert found["modules_at_peak"][0]["name"] == "layers.*.*"
    assert "large_batch" not in {saving["kind"] for saving in summary("single")["savings"]}
    roles = sizes(summary("refused")["roles"])
    assert roles["optimizer"] > 10 * roles.get("temporary", 0)


def test_a_forked_worker_is_not_charged_with_its_parents_blocks(run, summary, tmp_path):
    source = """
    import os, numpy as np
    large = np.ones(64 << 20, np.uint8)
    if (child := os.fork()) == 0:
        small = np.ones(1 << 20, np.uint8)
        os._exit(0)
    os.waitpid(child, 0)
    print(child)
    """
    child = int(run(source, "--trace", "job.trace").stdout)
    assert MIB <= summary(f"job.{child}.trace")["peak_held_bytes"] < 8 * MIB
