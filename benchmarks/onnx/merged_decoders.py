#!/usr/bin/env python3
"""Generates greedily from optimum's encoder-decoder exports, in aliquot and in ONNX Runtime.

    PYTHONPATH=build/python merged_decoders.py FOLDER... [--tokens N]

A FOLDER is what `optimum-cli export onnx` wrote for T5, whisper or their kin. Its merged decoder is
one If, with a branch for the first token and one for the rest. The exit status is 1 if the tokens
differ.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aliquot
import numpy as np
import onnxruntime

Arrays = dict[str, Any]
Step = Callable[[Arrays], Arrays]


def load_aliquot(path: Path) -> Step:
    model = aliquot.Model(str(path))
    names = {each.name for each in model.inputs}
    return lambda feeds: model.run({name: feeds[name] for name in names})


def load_onnxruntime(path: Path) -> Step:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    inputs = [each.name for each in session.get_inputs()]
    outputs = [each.name for each in session.get_outputs()]
    return lambda feeds: dict(
        zip(outputs, session.run(None, {name: feeds[name] for name in inputs}), strict=True)
    )


def generate(load: Callable[[Path], Step], folder: Path, count: int) -> tuple[list[int], float]:
    """The tokens, and the median processor time of one in ms."""
    config = json.loads((folder / "config.json").read_text())
    random = np.random.default_rng(0)
    mask = np.ones((1, 12), np.int64)
    features = random.standard_normal((1, config.get("num_mel_bins", 1), 3000), np.float32)
    source = {"input_ids": random.integers(3, 999, mask.shape), "input_features": features}
    encoded = load(folder / "encoder_model.onnx")(source | {"attention_mask": mask})
    feeds = {"encoder_hidden_states": encoded["last_hidden_state"], "encoder_attention_mask": mask}
    heads = config.get("num_heads") or config["decoder_attention_heads"]
    empty = np.zeros((1, heads, 0, config.get("d_kv", config["d_model"] // heads)), np.float32)
    for layer in range(config.get("num_decoder_layers") or config["decoder_layers"]):
        for part in ("decoder.key", "decoder.value", "encoder.key", "encoder.value"):
            feeds[f"past_key_values.{layer}.{part}"] = empty

    decode = load(folder / "decoder_model_merged.onnx")
    tokens, seconds = [config["decoder_start_token_id"]], []
    for index in range(count):
        feeds["input_ids"], feeds["cache_position"] = np.array([tokens[-1:]]), np.array([index])
        feeds["use_cache_branch"] = np.array([index > 0])
        start = time.process_time()
        outputs = decode(feeds)
        seconds.append(time.process_time() - start)
        tokens.append(int(np.argmax(outputs.pop("logits")[0, -1])))
        for name, cache in outputs.items():
            if index == 0 or ".decoder." in name:
                feeds[name.replace("present", "past_key_values")] = cache
    return tokens, float(np.median(seconds)) * 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=24)
    args = parser.parse_args()
    agree = True
    for folder in args.folders:
        ours, our_ms = generate(load_aliquot, folder, args.tokens)
        theirs, their_ms = generate(load_onnxruntime, folder, args.tokens)
        verdict = f"the same {len(set(ours))} distinct tokens" if ours == theirs else "OTHER tokens"
        print(f"{folder.name}: {verdict}, {our_ms:.1f} ms each (ONNX Runtime {their_ms:.1f})")
        agree &= ours == theirs
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
