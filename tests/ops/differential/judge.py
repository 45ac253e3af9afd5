"""Runs one graph in each way that aliquot has, and holds each result against ONNX Runtime's."""

import collections
import contextlib
import copy
import math
import mmap
import os
import re
import tempfile

import aliquot
import numpy as np
import onnxruntime
from graph_builder import BOOL, DATA, F32, F64, PARAMETER, is_well_formed
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

# Other feeds may make a graph invalid, in ways that ONNX's inference does not see: an empty part of
# a Concat has the wrong shape, a window is larger than its image, or an axis is named twice.
PEER_ALONE_ALLOWS = r"cannot join .*[\[ ]0[],]|the window spans|is given twice"
# Shared with forked children, so that a crash of the peer is not taken for one of ours.
PEER_IS_RUNNING = mmap.mmap(-1, 1)


class Fault(Exception):
    """A verdict and its detail."""


def keeping_nan(model):
    """The peer's MaxPool keeps a NaN only by chance, where PyTorch's and ours always do. So this
    pools where they are as well, and adds the root of -1 there."""
    changed = copy.deepcopy(model)
    for pool in [n for n in changed.graph.node if n.op_type == "MaxPool" and len(n.output) == 1]:
        y, spread = pool.output[0], copy.deepcopy(pool)
        pool.output[0], spread.input[0], spread.output[0] = f"{y}/max", f"{y}/ones", f"{y}/any"
        changed.graph.node.extend(
            [
                helper.make_node("IsNaN", pool.input, [f"{y}/is"]),
                helper.make_node("Cast", [f"{y}/is"], spread.input, to=TensorProto.FLOAT),
                spread,
                helper.make_node("Neg", spread.output, [f"{y}/minus"]),
                helper.make_node("Sqrt", [f"{y}/minus"], [f"{y}/nan"]),
                helper.make_node("Add", [f"{y}/max", f"{y}/nan"], [y]),
            ]
        )
    return changed


def peer(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        keeping_nan(model).SerializeToString(), options, providers=["CPUExecutionProvider"]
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


def other_feeds(feeds):
    """The same feeds with one size changed, a few times over; and with other flags and numbers."""
    numbers = np.random.default_rng(sum(a.size for a in feeds.values()))
    first = next((a for k, a in feeds.items() if k.startswith(DATA)), np.empty(0))
    for _ in range(4 if first.ndim and first.size else 0):
        axis = numbers.choice([0, 2, 2, 3] if first.ndim == 4 else [0, max(first.ndim - 2, 0)])
        old = first.shape[axis]
        new = max(1, numbers.choice([1, 2, old // 2, old - 1, old - 2, old + 1, old + 3]))
        rows = [0, *numbers.integers(0, old, new - 1)]
        changed = {}
        for name, array in feeds.items():
            for each, size in enumerate(array.shape if name.startswith(DATA) else ()):
                if size == old and (each == axis or (array is not first and old > 4)):
                    array = array.take(rows, each)
            changed[name] = array
        yield changed
    for name, array in feeds.items():
        if array.dtype == BOOL:
            yield feeds | {name: np.asarray(~array)}
        elif name.startswith(PARAMETER) and array.size and array.max() < 9:
            yield feeds | {name: np.asarray(array + (array == array.max()))}


def pairs_to_carry(case):
    """Outputs that can be fed back: to a feed that they extend, or to one of their own shape."""
    joined = {n.output[0]: n.input for n in case.nodes if n.op_type == "Concat" and case.dynamic}
    pairs = {}
    for output in case.outputs:
        alike = [k for k, a in case.feeds.items() if (a.dtype, a.shape) == (F32, output.shape)]
        for name in [*joined.get(output.name, []), *alike]:
            if output.dtype == F32 and name in case.feeds and name not in pairs.values():
                pairs.setdefault(output.name, name)
    return pairs


class Trial:
    """One case, saved in a folder. Whatever is not right raises Fault."""

    def __init__(self, case, threads, folder):
        self.case, self.threads, self.folder = case, threads, folder
        self.model = case.model()
        self.path = os.path.join(folder, "model.onnx")
        with open(self.path, "wb") as file:
            file.write(self.model.SerializeToString())
        self.peer, self.wants, self.notes = None, {}, collections.Counter()

    def want(self, feeds):
        """None if ONNX Runtime refuses the graph or these feeds."""
        if id(feeds) not in self.wants:
            self.wants[id(feeds)] = feeds, None
            PEER_IS_RUNNING[0] = 1
            with contextlib.suppress(Exception):
                self.peer = self.peer or peer(self.model)
                self.wants[id(feeds)] = feeds, self.peer.run(None, feeds)
            PEER_IS_RUNNING[0] = 0
        return self.wants[id(feeds)][1]

    def load(self, **options):
        model = aliquot.Model(self.path, threads=self.threads, **options)
        model.total_limit = options.get("total_memory_limit", math.inf)
        return model

    def count_memory(self, way, model, stats):
        self.notes["narrowed"] += stats.narrowed_bytes > 0
        # Of stages, the report has the most of each kind, which need not come at one time.
        has_stages = any(node.op_type in ("NonZero", "Compress") for node in self.case.nodes)
        plans = 0 if has_stages or stats.unplanned_bytes else stats.cache_bytes
        if stats.weight_bytes + stats.state_bytes + stats.arena_bytes + plans > model.total_limit:
            raise Fault("LIMIT", f"{way}: past the total limit of {model.total_limit}: {stats}")

    def step(self, way, model, feeds):
        """Gives the memory that it took. Feeds that the peer refuses must only do no harm."""
        if self.want(feeds) is None:
            with contextlib.suppress(ValueError, NotImplementedError):
                model.run(feeds)
            return 0
        before = [a.tobytes() for a in feeds.values()]
        try:
            outputs = model.run(feeds)
        except (ValueError, NotImplementedError) as error:
            is_excused = re.search(PEER_ALONE_ALLOWS, str(error))
            if feeds is self.case.feeds or (
                not is_excused and is_well_formed(self.case._replace(feeds=feeds))
            ):
                raise
            return 0
        if before != [a.tobytes() for a in feeds.values()]:
            raise Fault("WRONG", f"{way}: a feed was overwritten")
        self.check(way, feeds, outputs)
        self.count_memory(way, model, outputs.stats)
        return outputs.stats.arena_bytes + outputs.stats.unplanned_bytes

    def check(self, way, feeds, outputs):
        want = self.want(feeds)
        self.notes["steps"] += 1
        for i, value in enumerate(self.case.outputs):
            got = outputs[value.name]
            if difference(got, want[i]) is None:
                continue
            noise = noise_of(self.case._replace(feeds=feeds), want)[i]
            fault = difference(got, want[i], noise)
            if fault is None:
                self.notes["noisy"] += 1
                continue
            fault = f"{way} {[a.shape for a in feeds.values()][:3]}: {fault}"
            try:
                reference = ReferenceEvaluator(self.model).run(None, feeds)[i]
            except Exception:
                raise Fault("WRONG", f"{fault} (no reference)") from None
            if difference(got, reference, noise) is not None:
                agree = difference(reference, want[i], noise) is None
                raise Fault("WRONG" if agree else "three-answers", fault)
            self.notes["sides-with-reference"] += 1

    def carry(self, model, pairs):
        """Yields after each step. Each is judged from the state that it began with, so errors do
        not add up."""
        state, feeds = model.new_state(pairs), self.case.feeds
        rest = {k: a for k, a in feeds.items() if k not in pairs.values()}
        for name in pairs.values():
            state[name] = feeds[name]
            yield
        for _ in range(3):
            if self.want(feeds) is None or not all(np.isfinite(state[k]).all() for k in state):
                return
            self.notes["carried"] += 1
            outputs = model.run(rest, state=state)
            self.check("state", feeds, outputs | {k: state[name] for k, name in pairs.items()})
            self.count_memory("state", model, outputs.stats)
            feeds = feeds | {name: state[name] for name in pairs.values()}
            yield

    def least_total(self, steps, **options):
        """Raises the total limit to what each refusal asks for, which must get past that point.
        `steps` takes a model, and yields after each thing that may be refused."""
        limit, reached = 1, -1
        while True:
            done = 0
            try:
                model = self.load(total_memory_limit=limit, **options)
                done += 1
                for _ in steps(model):
                    done += 1
                return limit
            except MemoryError as error:
                needed = re.search(r"at least (\d+) bytes", str(error))
                if done <= reached or not needed:
                    raise
                limit, reached = int(needed[1]), done

    def run_under_total_limit(self, sequence, pairs, **options):
        """What fits a new model fits one that has run other shapes."""
        self.notes["total"] += 1
        sequence = [feeds for feeds in sequence if self.want(feeds) is not None]
        limit = max(
            self.least_total(lambda m, f=feeds: [self.step("least", m, f)], **options)
            for feeds in sequence
        )
        model = self.load(total_memory_limit=limit, **options)
        for feeds in sequence + sequence[::-1]:
            self.step("total", model, feeds)
        if pairs:
            self.least_total(lambda model: self.carry(model, pairs), **options)

    def run_from_cache(self, sequence, pairs):
        self.notes["cached"] += 1
        folder = os.path.join(self.folder, "cache")
        for way in ("caching", "cached"):
            self.step(way, self.load(cache_dir=folder), sequence[0])
        self.run_under_total_limit(sequence[:2], pairs, cache_dir=folder, weight_window="8MiB")

    def run(self):
        feeds = self.case.feeds
        others = list(other_feeds(feeds)) if self.case.dynamic and feeds else []
        plain, frugal = self.load(), self.load(prefer="memory")
        most, least = self.step("default", plain, feeds), self.step("memory", frugal, feeds)
        for each in others:
            self.step("resized", plain, each)
            self.step("resized for memory", frugal, each)
            self.notes["resized"] += self.want(each) is not None
        self.step("again", plain, feeds)  # It finds the arena dirty.
        if pairs := pairs_to_carry(self.case):
            list(self.carry(plain, pairs))
        if least < most:
            self.notes["cut"] += 1
            limit = (least + most) // 2
            if self.step("limit", self.load(memory_limit=limit), feeds) > limit:
                raise Fault("LIMIT", "the limit was passed")
        # The rest load many models, so only some graphs take them.
        if len(self.case.nodes) % 3 == 0:
            self.run_under_total_limit([feeds, *others], pairs)
        if len(self.case.nodes) % 16 == 0:
            self.run_from_cache([feeds, *others], pairs)


def judge(case, threads):
    """Gives a verdict, and its detail. Verdicts in capitals are failures. The detail of "same" is
    a count of the steps, and of what else there is to say."""
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(case, threads, folder)
        if trial.want(case.feeds) is None:
            return "skipped", ""
        try:
            trial.run()
        except Fault as fault:
            return fault.args
        except MemoryError as error:
            return "LIMIT", str(error)
        except Exception as error:
            return "REFUSED", f"{type(error).__name__}: {error}"
    return "same", trial.notes
