"""Runs one package that uses ONNX Runtime, and prints its answers, memory and time as JSON."""

import contextlib
import hashlib
import io
import json
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime  # noqa: F401  # Its import belongs to the start.
from inputs import downloaded, encoded, jumble, page, sentences, shipped, speech

APPS = {}
FIGURES = {}


def app(function: Callable[[], dict]) -> Callable[[], dict]:
    APPS[function.__name__] = function
    return function


def mib(key: str) -> float:
    line = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key)
    )
    return round(int(line.split()[1]) / 1024, 1)


@contextlib.contextmanager
def measured() -> Iterator[None]:
    start, cpu = mib("VmRSS"), time.process_time()
    yield
    FIGURES.update(
        peak_mib=mib("VmHWM"),
        start_mib=start,
        final_mib=mib("VmRSS"),
        cpu_s=round(time.process_time() - cpu, 2),
    )
    time.sleep(3)
    FIGURES.update(rest_mib=mib("VmRSS"))


def digest(exact: list, close: list) -> dict:
    close = np.asarray(close, np.float64).ravel()
    picked = close[np.linspace(0, close.size - 1, min(close.size, 16)).astype(int)]
    return {
        "exact": hashlib.sha256(json.dumps(exact).encode()).hexdigest()[:16],
        "answers": len(exact),
        "close": picked.round(5).tolist(),
    }


@app
def rapidocr() -> dict:
    """Reads two pages with PP-OCRv6."""
    from rapidocr import RapidOCR

    pages = [page(12), page(6, seed=1)]
    models = {
        "Det": "PP-OCRv6_det_small",
        "Cls": "ch_ppocr_mobile_v2.0_cls_mobile",
        "Rec": "PP-OCRv6_rec_small",
    }
    params = {
        f"{part}.model_path": shipped("rapidocr", f"models/{name}.onnx")
        for part, name in models.items()
    }
    with measured():
        engine = RapidOCR(params={**params, "Global.log_level": "error"})
        results = [engine(image) for image in pages]
    return digest(
        [text for r in results for text in r.txts], [score for r in results for score in r.scores]
    )


@app
def rapidocr_v4() -> dict:
    """Reads two pages with PP-OCRv4."""
    from rapidocr_onnxruntime import RapidOCR

    pages = [page(12), page(6, seed=1)]
    with measured():
        engine = RapidOCR()
        lines = [line for image in pages for line in engine(image)[0]]
    return digest([text for _, text, _ in lines], [score for _, _, score in lines])


@app
def magika() -> dict:
    """Names the types of a folder of 200 files."""
    from magika import Magika

    with tempfile.TemporaryDirectory() as folder:
        for seed in range(25):
            lines, archive = sentences(40, seed), io.BytesIO()
            with zipfile.ZipFile(archive, "w") as file:
                file.writestr(zipfile.ZipInfo("notes.txt"), "\n".join(lines))
            texts = [
                " ".join(lines),
                json.dumps([{"id": i, "text": s} for i, s in enumerate(lines)], indent=1),
                "".join(f"{i},{len(s)},{s}\n" for i, s in enumerate(lines)),
                "<!DOCTYPE html><html><body>"
                + "".join(f"<p>{s}</p>\n" for s in lines)
                + "</body></html>",
                "".join(
                    f"def say_{i}(name):\n    return name + {s!r}\n\n" for i, s in enumerate(lines)
                ),
            ]
            files = [
                *map(str.encode, texts),
                archive.getvalue(),
                encoded(jumble(seed)),
                encoded(jumble(seed), "JPEG"),
            ]
            for i, data in enumerate(files):
                Path(folder, f"{seed:02}{i}").write_bytes(data)
        with measured():
            engine = Magika()
            results = engine.identify_paths(sorted(Path(folder).iterdir()))
    return digest([str(r.output.label) for r in results], [r.score for r in results])


@app
def silero_vad() -> dict:
    """Finds the speech in two minutes, as a stream of 32 ms frames."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    audio = torch.from_numpy(speech(sentences(10), repeats=3))
    with measured():
        model = load_silero_vad(onnx=True)
        spans = get_speech_timestamps(audio, model)
    return digest(spans, [])


@app
def whisper_vad() -> dict:
    """Finds the speech in ten minutes, as faster-whisper does before it transcribes."""
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    audio = speech(sentences(10), repeats=14)
    with measured():
        spans = get_speech_timestamps(audio, VadOptions(min_silence_duration_ms=300))
    return digest(spans, [])


@app
def piper() -> dict:
    """Speaks six short sentences and a long one, without noise."""
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    folder = downloaded("rhasspy/piper-voices", name, name + ".json")
    text = " ".join(sentences(6)) + " " + ", and ".join(s[:-1] for s in sentences(4, seed=1)) + "."
    with measured():
        voice = PiperVoice.load(folder / name)
        chunks = [
            c.audio_float_array
            for c in voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
        ]
    return digest([len(chunk) for chunk in chunks], [chunk.std() for chunk in chunks])


def embed(model_file: str) -> tuple[list, list]:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    folder = downloaded(
        name,
        model_file,
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
    )
    TextEmbedding.add_custom_model(
        name,
        PoolingType.MEAN,
        normalization=True,
        sources=ModelSource(hf=name),
        dim=384,
        model_file=model_file,
    )
    passages = [" ".join(sentences(1 + i % 10, seed=i)) for i in range(128)]
    with measured():
        model = TextEmbedding(name, specific_model_path=str(folder), threads=1)
        index = np.array(list(model.embed(passages)))
        scores = [index @ next(iter(model.embed([query]))) for query in sentences(32, seed=1000)]
    return [int(s.argmax()) for s in scores], [s.max() for s in scores]


@app
def fastembed() -> dict:
    """Indexes 128 passages with MiniLM, and then answers 32 queries."""
    return digest(*embed("onnx/model.onnx"))


@app
def fastembed_int8() -> dict:
    """The same with the quantised file. Its scores are good to about 0.02, so ties may turn."""
    best, scores = embed("onnx/model_quantized.onnx")
    return digest([len(best)], scores)


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        answers = APPS[sys.argv[1]]()
    print(json.dumps({**FIGURES, **answers}))
