"""Generates text from a pretrained decoder, with its cache in a state.

    pip install tokenizers
    benchmarks/onnx/export_pretrained.py models smollm2
    generate.py models/smollm2.onnx HuggingFaceTB/SmolLM2-135M-Instruct "Memory is"

Any export whose cache is among its inputs and outputs will do, optimum's too.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import islice

import aliquot
import numpy as np


def generate(model: aliquot.Model, prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest token, again and again."""
    state = model.new_state()
    names = {each.name for each in model.inputs}
    tokens = list(prompt)
    while True:
        total = state.length + len(tokens)
        feeds = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(state.length, total)[None],
        }
        outputs = model.run({name: feeds[name] for name in names & feeds.keys()}, state=state)
        tokens = [int(outputs["logits"][0, -1].argmax())]
        yield tokens[0]


def main() -> None:
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument("tokenizer", help="a tokenizer.json, or a model's name on Hugging Face")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    load = Tokenizer.from_file if os.path.exists(args.tokenizer) else Tokenizer.from_pretrained
    tokenizer = load(args.tokenizer)
    prompt = tokenizer.encode(args.prompt).ids
    if not prompt:
        sys.exit("the prompt is empty")
    model = aliquot.Model(args.model, threads=args.threads)
    stream = DecodeStream(skip_special_tokens=True)
    print(args.prompt, end="")
    for token in islice(generate(model, prompt), args.tokens):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
