"""Samples batches of 16 responses under each cause of a mismatch, and caches them in a folder.

    python -m benchmarks.mismatch.sample --set tune --out batches/tune

Each batch is NAME.npz, with arrays named as the arguments of `rlvitals.Rollouts`. index.json gives
each name's true causes, model and settings. A second run makes only the batches that are missing.
"""

import argparse
import copy
import json
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.mismatch import bugs, cases, transformers_engine
from benchmarks.mismatch.conversations import Response
from benchmarks.mismatch.models import load_tokenizer, score
from benchmarks.mismatch.settings import Case, SamplerSettings

# How many samplers' batches transformers draws at once.
BATCHES_AT_ONCE = 4


def _padded(rows, dtype) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([[*row, *[0] * (width - len(row))] for row in rows], dtype)


def _train_on(model: str, case: Case, sampled: list[Response]) -> tuple[dict, dict]:
    """The arrays that the case's trainer ends up with, and their entry in the index."""
    responses = copy.deepcopy(sampled)
    for bug in case.bugs:
        if bug in bugs.BEFORE_SCORING:
            bugs.BEFORE_SCORING[bug](responses, load_tokenizer(model))
    sequences = tuple((tuple(each.prompt), tuple(each.tokens)) for each in responses)
    scores = score(model, case.trainer_checkpoint, case.trainer_temperature, sequences)
    arrays = {
        "logp": _padded([logp for logp, _ in scores], np.float32),
        "rollout_logp": _padded([each.rollout_logp for each in responses], np.float32),
        "mask": _padded([each.mask for each in responses], bool),
        "entropy": _padded([entropy for _, entropy in scores], np.float32),
        "tokens": _padded([each.tokens for each in responses], np.int32),
        "groups": np.array([each.group for each in responses]),
    }
    for bug in case.bugs:
        if bug in bugs.AFTER_SCORING:
            arrays["rollout_logp"] = bugs.AFTER_SCORING[bug](arrays["logp"], arrays["rollout_logp"])

    entry = {"model": model, **asdict(case), "tokens": int(arrays["mask"].sum())}
    if bugs.BEFORE_SCORING.keys() & case.bugs:
        changed = [row for row, each in enumerate(responses) if each != sampled[row]]
        entry["changed_rows"] = changed
        # Text often encodes to the very tokens that were sampled, and then nothing is wrong.
        if not changed and len(case.causes) == 1:
            entry["causes"] = ["none"]
    return arrays, entry


def _read_index(folder: Path) -> dict:
    path = folder / "index.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _save(folder: Path, name: str, arrays: dict, entry: dict) -> None:
    """The index is replaced last and whole, so it lists only complete batches."""
    np.savez_compressed(folder / f"{name}.npz", **arrays)
    draft = folder / "index.json.tmp"
    draft.write_text(json.dumps({**_read_index(folder), name: entry}, indent=1) + "\n")
    draft.replace(folder / "index.json")


def make_batches(folder: Path, model: str, wanted: list[Case], sample) -> None:
    """Makes each missing batch. `sample` draws for a list of samplers with one checkpoint."""
    done = _read_index(folder)
    missing = [case for case in wanted if case.name not in done]
    samplers = list(dict.fromkeys(each for case in missing for each in case.samplers))
    drawn: dict[SamplerSettings, list[Response]] = {}
    for case in missing:
        for needed in case.samplers:
            if needed not in drawn:
                alike = [s for s in samplers if s.checkpoint == needed.checkpoint]
                drawn |= sample(model, [s for s in alike if s not in drawn][:BATCHES_AT_ONCE])
        responses = drawn[case.sampler]
        if case.second_sampler:
            half = len(responses) // 2
            responses = responses[:half] + drawn[case.second_sampler][half:]
        _save(folder, case.name, *_train_on(model, case, responses))
        print(f"{case.name}: done after {time.process_time():.0f} s of CPU", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--set", choices=cases.MODELS, required=True)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the batches")
    parser.add_argument(
        "--part",
        choices=["transformers", "llama.cpp", "experts"],
        default="transformers",
        help="llama.cpp needs its programs on PATH, and the gguf package. "
        "experts is one healthy batch from a mixture of experts, a download of 2.7 GB",
    )
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    model, strengths = cases.MODELS[args.set], cases.STRENGTHS[args.set]
    if args.part == "llama.cpp":
        from benchmarks.mismatch import llama_cpp_engine

        make_batches(args.out, model, cases.llama_cpp_cases(strengths), llama_cpp_engine.sample)
        return
    if args.part == "experts":
        model, wanted = cases.MIXTURE_OF_EXPERTS, [cases.HEALTHY_EXPERTS]
    else:
        wanted = cases.transformers_cases(strengths)
    make_batches(args.out, model, wanted, transformers_engine.sample)


if __name__ == "__main__":
    main()
