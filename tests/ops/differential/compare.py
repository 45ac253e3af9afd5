#!/usr/bin/env python3
"""Compares aliquot with ONNX Runtime (optimisations off) on seeded random ONNX graphs.

    PYTHONPATH=build/python compare.py FIRST_SEED COUNT [--family NAME] [--keep DIR] [--seconds N]

The graphs aim at the fusion, layout, packing and cut passes, and at their near misses. Each runs
with the default options, with prefer="memory", and under a memory limit. A result is wrong if it
differs from ONNX Runtime's by much more than rounding noise explains, and onnx.reference does not
side with aliquot. Each failure is cut down to a few nodes, printed, and saved in DIR. The exit
status is 1 if there was one. Set ONEDNN_MAX_CPU_ISA=AVX2 or SSE41 for the other block size.
"""

import argparse
import collections
import functools
import math
import os
import pickle
import signal
import sys
import tempfile
import time
import warnings

import aliquot
import numpy as np
import onnx
import onnxruntime
from graph_builder import F32, F64, pruned
from motifs import FAMILIES, generate
from onnx import helper
from onnx.reference import ReferenceEvaluator

SEEDS_PER_CHILD = 50


def peer(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def difference(got, want, noise=0.0):
    """What is wrong with `got`, or None."""
    got, want = np.asarray(got), np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"type: {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if want.dtype.kind != "f":
        return (
            None if np.array_equal(got, want) else f"values: {(got != want).sum()} of {want.size}"
        )
    finite = np.isfinite(want)
    if not np.array_equal(finite, np.isfinite(got)) or not np.array_equal(
        got[~finite], want[~finite], equal_nan=True
    ):
        counts = [f"{np.isnan(each).sum()} NaN, {np.isinf(each).sum()} Inf" for each in (got, want)]
        return "non-finite: " + ", not ".join(counts)
    got, want = got[finite].astype(F64), want[finite].astype(F64)
    if not want.size:
        return None
    typical = np.quantile(abs(want), 0.95) + 0.05
    bad = abs(got - want) > 3e-4 * (abs(want) + typical) + 30 * noise
    detail = f"by up to {abs(got - want).max():.3g} beside {typical:.3g}"
    return f"values: {bad.sum()} of {want.size}, {detail}" if bad.any() else None


def noise_of(case, want):
    """How far each output moves when feeds and weights move by a few roundings."""
    numbers = np.random.default_rng(0)

    def shake(arrays):
        return {
            k: np.asarray(a * (1 + 1e-6 * numbers.standard_normal(a.shape)), a.dtype)
            if a.dtype == F32 and a.size > 4
            else a
            for k, a in arrays.items()
        }

    noise = [0.0] * len(want)
    for _ in range(3):
        shaken = case._replace(constants=shake(case.constants))
        for i, moved in enumerate(peer(shaken.model()).run(None, shake(case.feeds))):
            if moved.dtype.kind == "f":
                noise[i] = max(
                    noise[i], np.nan_to_num(abs(moved - want[i]), posinf=0).max(initial=0)
                )
    return noise


def runs(path, feeds, threads):
    """Gives each way of running the model, with its outputs."""
    plain = aliquot.Model(path, threads=threads)
    plain.run(feeds)  # The second step finds the arena dirty.
    first = plain.run(feeds)
    yield "default", first
    least = aliquot.Model(path, threads=threads, prefer="memory").run(feeds)
    yield "memory", least
    used = [r.stats.arena_bytes + r.stats.unplanned_bytes for r in (first, least)]
    if used[1] < used[0]:
        limit = sum(used) // 2
        limited = aliquot.Model(path, threads=threads, memory_limit=limit).run(feeds)
        if limited.stats.arena_bytes + limited.stats.unplanned_bytes > limit:
            raise AssertionError("the memory limit was passed")
        yield "limit", limited


def judge(case, threads):
    """Gives a verdict, and its detail. Verdicts in capitals are failures."""
    model = case.model()
    try:
        want = peer(model).run(None, case.feeds)
    except Exception as error:
        return "skipped", str(error)
    before = {k: a.copy() for k, a in case.feeds.items()}
    verdict = "same"
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        file.write(model.SerializeToString())
        file.flush()
        try:
            results = list(runs(file.name, case.feeds, threads))
        except MemoryError as error:
            return "LIMIT", str(error)
        except Exception as error:
            return "REFUSED", f"{type(error).__name__}: {error}"
    if any(a.tobytes() != case.feeds[k].tobytes() for k, a in before.items()):
        return "WRONG", "a feed was overwritten"
    for way, outputs in results:
        for i, value in enumerate(case.outputs):
            got = outputs[value.name]
            if difference(got, want[i]) is None:
                continue
            noise = noise_of(case, want)[i]
            fault = difference(got, want[i], noise)
            if fault is None:
                verdict = "noisy"
                continue
            try:
                reference = ReferenceEvaluator(model).run(None, case.feeds)[i]
            except Exception:
                return "WRONG", f"{way}: {fault} (no reference)"
            if difference(got, reference, noise) is None:
                verdict = "sides-with-reference"
            elif difference(reference, want[i], noise) is None:
                return "WRONG", f"{way}: {fault}"
            else:
                return "three-answers", f"{way}: {fault}"
    return verdict + ("-cut" if len(results) > 2 else ""), ""


def isolated(function, seconds=60):
    """Calls `function` in a child, so that a crash or a hang is a verdict."""
    reader, writer = os.pipe()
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
    return pickle.loads(data) if data else ("CRASH", f"wait status {status}")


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


def describe(case):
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

    for node in case.nodes:
        attributes = [
            f"{a.name}={helper.get_attribute_value(a)}"
            for a in node.attribute
            if a.type != a.TENSOR
        ]
        operands = ", ".join([*map(show, node.input), *attributes])
        yield f"    {','.join(node.output)} = {node.op_type}({operands})"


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
    detail = isolated(lambda: judge(case, threads))[1] or detail
    print(f"{verdict} seed {seed} ({family}, opset {case.opset}, {threads} threads): {detail:.300}")
    print(*describe(case), sep="\n", flush=True)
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
    start, tally = time.monotonic(), collections.Counter()
    seeds = range(arguments.first, arguments.first + arguments.count)
    for at in range(0, len(seeds), SEEDS_PER_CHILD):
        if time.monotonic() - start > arguments.seconds:
            break
        batch = seeds[at : at + SEEDS_PER_CHILD]
        for seed, (verdict, detail) in zip(
            batch, judge_seeds(batch, arguments.family), strict=True
        ):
            tally[verdict] += 1
            if verdict.isupper() or verdict == "three-answers":
                report(seed, arguments.family, verdict, detail, arguments.keep)
    print(f"{tally.total()} graphs from seed {arguments.first}:", dict(tally.most_common()))
    return any(verdict.isupper() for verdict in tally)


if __name__ == "__main__":
    sys.exit(main())
