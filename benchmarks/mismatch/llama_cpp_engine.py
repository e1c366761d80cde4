"""Samples with llama.cpp's server, on loopback, with a slot for each response."""

import math
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import torch

from benchmarks.mismatch import gguf_file
from benchmarks.mismatch.conversations import GROUP_SIZE, GROUPS, Response, empty_responses
from benchmarks.mismatch.models import load_model, load_tokenizer
from benchmarks.mismatch.settings import FP32, SamplerSettings

SLOTS = GROUPS * GROUP_SIZE
SLOT_TOKENS = 256


@contextmanager
def _serve(model_file: Path) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {
        "model": model_file,
        "host": "127.0.0.1",
        "port": port,
        "threads": torch.get_num_threads(),
        "parallel": SLOTS,
        "ctx-size": SLOTS * SLOT_TOKENS,
    }
    flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    log = model_file.with_suffix(".log")
    with (
        log.open("w") as output,
        subprocess.Popen(["llama-server", *flags], stdout=output, stderr=output) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.5)
            else:
                raise RuntimeError(f"llama-server stopped:\n{log.read_text()[-2000:]}")
            yield client
        finally:
            server.terminate()


def _complete(client: httpx.Client, settings: SamplerSettings, row: int, response: Response):
    request = {
        "prompt": response.sampler_prompt,
        "n_predict": response.turn_limit,
        "seed": (settings.seed + row) % 2**31,
        "n_probs": 1,
        "post_sampling_probs": not settings.raw_logprobs,
        "return_tokens": True,
    }
    if not settings.engine_defaults:
        request |= {
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "temperature": settings.temperature,
            "top_k": settings.top_k,
            "top_p": settings.top_p,
            "min_p": settings.min_p,
            "repeat_penalty": settings.repetition_penalty,
            "presence_penalty": settings.presence_penalty,
            "repeat_last_n": SLOT_TOKENS,
        }
    reply = client.post("/completion", json=request).raise_for_status().json()
    for token, report in zip(reply["tokens"], reply["completion_probabilities"], strict=True):
        logp = report["logprob"] if settings.raw_logprobs else math.log(report["prob"])
        response.append(token, logp)


def sample(name: str, samplers: list[SamplerSettings]) -> dict[SamplerSettings, list[Response]]:
    """One batch of single-turn responses for each sampler. They must share a checkpoint."""
    batches = {settings: empty_responses(load_tokenizer(name), settings) for settings in samplers}
    with tempfile.TemporaryDirectory() as folder:
        model_file = Path(folder, "model.gguf")
        gguf_file.write(load_model(name, FP32), model_file)
        if bits := samplers[0].checkpoint.bits:
            original, model_file = model_file, Path(folder, "quantised.gguf")
            command = ["llama-quantize", original, model_file, f"Q{bits}_0", "1"]
            subprocess.run(command, check=True, capture_output=True)
        with _serve(model_file) as client, ThreadPoolExecutor(SLOTS) as pool:
            for settings, responses in batches.items():
                list(pool.map(partial(_complete, client, settings), range(SLOTS), responses))
    return batches
