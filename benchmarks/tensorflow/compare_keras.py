#!/usr/bin/env python3
"""Freezes Keras's image models, and compares `aliquot run` on each with TensorFlow.

    compare_keras.py build/aliquot OUT_DIR [NAME]...

A NAME is one of keras.applications. Weights are seeded, and each batch norm has the statistics of
a batch, so that activations keep their size. The exit status is 1 if a model is refused or off.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

MODELS = ["MobileNet", "MobileNetV2", "MobileNetV3Small", "MobileNetV3Large", "ResNet50"]
TOLERANCE = 1e-3  # Of the largest logit.


def freeze(name: str, path: Path, images: Any) -> Any:
    """Writes the GraphDef, and gives TensorFlow's logits."""
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(
        weights=None, input_shape=images.shape[1:], classifier_activation=None
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    spec = tf.TensorSpec([None, *images.shape[1:]], name="x")
    function = tf.function(lambda x: model(x, training=False)).get_concrete_function(spec)
    frozen = convert_variables_to_constants_v2(function)
    path.write_bytes(frozen.graph.as_graph_def().SerializeToString())
    return frozen(tf.constant(images))[0].numpy()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=MODELS)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    images = np.random.default_rng(0).uniform(0, 255, (2, 224, 224, 3)).astype(np.float32)
    np.save(args.folder / "x.npy", images)

    agree = True
    for name in args.names:
        graph, logits = args.folder / f"{name}.pb", args.folder / f"{name}.npy"
        if not logits.exists():
            np.save(logits, freeze(name, graph, images))
        options = [f"--input=x={args.folder}/x.npy", f"--output-dir={args.folder}", "--json"]
        done = subprocess.run(
            [args.command, "run", graph, "--fetch=Identity", *options],
            capture_output=True,
            text=True,
        )
        if done.returncode != 0:
            print(f"{name}: {done.stderr.strip()}")
            agree = False
            continue
        expected = np.load(logits)
        error = np.abs(np.load(args.folder / "output_0.npy") - expected).max()
        error /= np.abs(expected).max()
        arena = json.loads(done.stdout)["arena_bytes"] / 2**20
        print(f"{name:20} error {error:.0e}, arena {arena:.1f} MiB", flush=True)
        agree &= bool(error <= TOLERANCE)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
