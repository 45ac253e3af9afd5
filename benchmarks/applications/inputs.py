"""Seeded text, pages, speech and models for the workloads."""

import importlib.util
import io
import random
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def sentences(count: int, seed: int = 0) -> list[str]:
    pick = random.Random(seed).choice
    who = [
        "The baker",
        "A tired pilot",
        "Our neighbour",
        "The night porter",
        "Her youngest cousin",
        "The inspector",
    ]
    did = ["carried", "painted", "counted", "forgot", "repaired", "ordered", "weighed"]
    what = [
        "twelve wooden boxes",
        "the garden gate",
        "a basket of pears",
        "47 brass keys",
        "the morning papers",
    ]
    when = [
        "before dawn",
        "on Tuesday",
        "while it rained",
        "after the last train had left",
        "in March",
    ]
    return [f"{pick(who)} {pick(did)} {pick(what)} {pick(when)}." for _ in range(count)]


def page(lines: int, seed: int = 0) -> np.ndarray:
    """An A4 page at 150 dots an inch."""
    image = Image.new("RGB", (1240, 1754), "white")
    draw = ImageDraw.Draw(image)
    draw.text((120, 110), "Notes from the village", "black", ImageFont.load_default(52))
    for i, line in enumerate(sentences(lines, seed)):
        draw.text((120, 240 + 40 * i + 50 * (i // 6)), line, "black", ImageFont.load_default(26))
    return np.array(image)


def speech(texts: list[str], repeats: int = 1) -> np.ndarray:
    """The texts at 16 kHz, with a second of silence after each."""
    parts = []
    for text in texts:
        data = subprocess.run(
            ["espeak-ng", "--stdout", "-v", "en-us", text], capture_output=True, check=True
        ).stdout
        with wave.open(io.BytesIO(data)) as file:
            rate, samples = file.getframerate(), np.frombuffer(file.readframes(len(data)), np.int16)
        parts += [
            np.interp(
                np.arange(0, len(samples), rate / 16000), np.arange(len(samples)), samples / 32768
            ),
            np.zeros(16000),
        ]
    return np.tile(np.concatenate(parts, dtype=np.float32), repeats)


def encoded(image: Image.Image, kind: str = "PNG") -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def jumble(seed: int) -> Image.Image:
    rng = random.Random(seed)
    text = "".join(rng.choices("abcdefhkmnprstuvwxy2345678", k=rng.randint(4, 7)))
    image = Image.new("RGB", (30 * len(text) + 20, 60), "white")
    draw = ImageDraw.Draw(image)
    for i, letter in enumerate(text):
        draw.text(
            (10 + 30 * i, rng.randint(0, 12)),
            letter,
            rng.choice(["navy", "maroon"]),
            ImageFont.load_default(40),
        )
    draw.line([(0, rng.randint(0, 60)), (image.width, rng.randint(0, 60))], "grey")
    return image


def shipped(package: str, name: str) -> str:
    """A file in an installed package, which is not imported."""
    return str(Path(importlib.util.find_spec(package).origin).parent / name)


def downloaded(repository: str, *names: str) -> Path:
    """The folder of these files. A child fetches them, so that its memory is not counted."""
    code = "import sys, huggingface_hub as hub\n"
    code += "for name in sys.argv[2:]: print(hub.hf_hub_download(sys.argv[1], name))"
    paths = subprocess.check_output(
        [sys.executable, "-c", code, repository, *names], text=True
    ).splitlines()
    return Path(paths[0].removesuffix(names[0]))
