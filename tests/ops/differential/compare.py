#!/usr/bin/env python3
"""Compares aliquot with ONNX Runtime (optimisations off) on seeded random ONNX graphs.

    PYTHONPATH=build/python compare.py FIRST_SEED COUNT [--family NAME] [--keep DIR] [--seconds N]

The graphs aim at the fusion, layout, packing and cut passes, and at their near misses. Each runs
with the default options, with prefer="memory", and under a memory limit; some also at changing
shapes, with a state, under the least total limit, or from a cache of weights. A result is wrong if
it differs from ONNX Runtime's by much more than rounding noise explains, and onnx.reference does
not side with aliquot.
Each failure is cut down to a few nodes, printed, and saved in DIR. The exit status is 1 if there
was one. Set ALIQUOT_MAX_TARGET for the other block sizes.
"""

import argparse
import collections
import functools
import math
import os
import pickle
import signal
import sys
import time
import warnings

import numpy as np
import onnx
from families import FAMILIES, generate
from graph_builder import pruned
from judge import PEER_IS_RUNNING, judge, peer
from onnx import helper

SEEDS_PER_CHILD = 50


def isolated(function, seconds=60):
    """Calls `function` in a child, so that a crash or a hang is a verdict."""
    reader, writer = os.pipe()
    PEER_IS_RUNNING[0] = 0
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(seconds)
            with os.fdopen(writer, "wb") as pipe:
                pickle.dump(function(), pipe)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        data = pipe.read()
    status = os.waitpid(child, 0)[1]
    verdict = "peer-crashed" if PEER_IS_RUNNING[0] else "CRASH"
    return pickle.loads(data) if data else (verdict, f"wait status {status}")


def minimise(case, values, threads, verdict):
    """Takes the earliest outputs that still fail, then turns the latest values into feeds."""

    def fails(candidate):
        return isolated(lambda: judge(candidate, threads))[0] == verdict

    def made():
        return [values[name] for node in case.nodes for name in node.output if name in values]

    for outputs in [[v] for v in made()] + [
        [v for v in case.outputs if v != gone] for gone in case.outputs
    ]:
        if outputs and fails(candidate := pruned(case._replace(outputs=outputs))):
            case = candidate
            break
    inner = [
        values[node.output[0]]
        for node in case.nodes
        if len(node.output) == 1 and node.output[0] in values
    ]
    inner = [v for v in inner if v not in case.outputs]
    arrays = (
        isolated(lambda: peer(case._replace(outputs=inner).model()).run(None, case.feeds))
        if inner
        else []
    )
    for value, array in reversed(
        list(zip(inner, arrays if isinstance(arrays, list) else [], strict=False))
    ):
        if value in made() and fails(
            candidate := pruned(case._replace(feeds={**case.feeds, value.name: array}))
        ):
            case = candidate
    return case


def describe(case, nodes, indent="    "):
    def show(name):
        array = case.feeds.get(name, case.constants.get(name))
        if array is None:
            return name
        text = (
            str(array.tolist())
            if array.size <= 8 and array.ndim < 2
            else f"{array.dtype}{list(array.shape)}"
        )
        return f"{name}:{text}" if name in case.feeds else text

    for node in nodes:
        attributes = [
            f"{a.name}={helper.get_attribute_value(a)}"
            for a in node.attribute
            if a.type not in (a.TENSOR, a.GRAPH)
        ]
        operands = ", ".join([*map(show, node.input), *attributes])
        yield f"{indent}{','.join(node.output)} = {node.op_type}({operands})"
        for attribute in node.attribute:
            yield from describe(case, attribute.g.node, indent + "  | ")


def judge_seeds(seeds, family):
    """One child takes them all, since a fork costs more than a graph, unless that child dies."""

    def judge_seed(seed):
        _, case, _, threads = generate(seed, family)
        return judge(case, threads) if case.nodes else ("skipped", "no nodes")

    verdicts = isolated(lambda: list(map(judge_seed, seeds)), 300)
    if isinstance(verdicts, list):
        return verdicts
    return [isolated(functools.partial(judge_seed, seed)) for seed in seeds]


def report(seed, family, verdict, detail, folder):
    family, case, values, threads = generate(seed, family)
    if verdict != "LIMIT":  # That depends on the whole graph.
        case = minimise(case, values, threads, verdict)
    again, shorter = isolated(lambda: judge(case, threads))
    detail = shorter if again == verdict else f"not when tried again: {detail}"
    print(f"{verdict} seed {seed} ({family}, opset {case.opset}, {threads} threads): {detail:.300}")
    print(*describe(case, case.nodes), sep="\n", flush=True)
    if folder:
        os.makedirs(folder, exist_ok=True)
        onnx.save(case.model(), f"{folder}/{seed}.onnx")
        np.savez(f"{folder}/{seed}.npz", **case.feeds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--family", choices=FAMILIES)
    parser.add_argument(
        "--keep", metavar="DIR", help="gets SEED.onnx and SEED.npz for each failure"
    )
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="start no graph after this long"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    start, tally, notes = time.monotonic(), collections.Counter(), collections.Counter()
    seeds = range(arguments.first, arguments.first + arguments.count)
    for at in range(0, len(seeds), SEEDS_PER_CHILD):
        if time.monotonic() - start > arguments.seconds:
            break
        batch = seeds[at : at + SEEDS_PER_CHILD]
        for seed, (verdict, detail) in zip(
            batch, judge_seeds(batch, arguments.family), strict=True
        ):
            tally[verdict] += 1
            if verdict == "same":
                notes.update(detail)
            elif verdict != "skipped":
                report(seed, arguments.family, verdict, detail, arguments.keep)
    print(f"{tally.total()} graphs from seed {arguments.first}:", dict(tally.most_common()))
    print("Among the same:", dict(notes.most_common()))
    return any(verdict.isupper() for verdict in tally)


if __name__ == "__main__":
    sys.exit(main())
