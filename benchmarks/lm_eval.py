"""Runs lm-eval on a small local task, through Sapwood's HTTP API and through transformers.

    python -m benchmarks.lm_eval VENV MODEL

VENV has `lm-eval[api,hf]`. It fails unless each question gets the same verdict from both.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.peer import SAPWOOD, output_of, serving

CAPITALS = "France Paris, Japan Tokyo, Kenya Nairobi, Peru Lima, Canada Ottawa, Nepal Kathmandu"
CAPITALS += ", Australia Canberra, Turkey Ankara, Brazil Brasilia, Nigeria Abuja, Bhutan Thimphu"
CAPITALS += ", Switzerland Bern, Morocco Rabat, Vietnam Hanoi, Ghana Accra, Latvia Riga"
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "continue": {"output_type": "loglikelihood", "doc_to_target": " {{answer}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{answer}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
    },
}


def write_tasks(folder):
    pairs, rng = [pair.split() for pair in CAPITALS.split(", ")], random.Random(0)
    with (folder / "questions.jsonl").open("w") as file:
        for country, city in pairs:
            choices = sorted({city, *(other for _, other in rng.sample(pairs, 3))})
            for text in (f"The capital of {country} is", f"{country} is governed from the city of"):
                row = {
                    "text": text,
                    "answer": city,
                    "choices": choices,
                    "label": choices.index(city),
                }
                print(json.dumps(row), file=file)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file.name}}}
    for name, task in TASKS.items():
        own = {"task": name, "test_split": "test", "doc_to_text": "text"}
        (folder / f"{name}.yaml").write_text(json.dumps(data | own | task))


def evaluate(venv, folder, kind, settings):
    """Returns the scores, and each question's verdict."""
    flags = ["--model", kind, "--model_args", settings, "--tasks", ",".join(TASKS)]
    flags += ["--include_path", folder, "--output_path", folder / kind, "--log_samples"]
    output_of([Path(venv) / "bin/lm_eval", *flags, "--device", "cpu", "--batch_size", 8])
    [results] = (folder / kind).rglob("results_*.json")
    files = sorted((folder / kind).rglob("samples_*.jsonl"))
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    verdicts = [row.get("acc", row.get("exact_match")) for row in rows]
    return json.loads(results.read_text())["results"], verdicts


def main(venv, model):
    with tempfile.TemporaryDirectory() as name, serving([*SAPWOOD, model]) as (port, _):
        write_tasks(folder := Path(name))
        url = f"http://127.0.0.1:{port}/v1/completions"
        ours, own = evaluate(venv, folder, "local-completions", f"model={model},base_url={url}")
        theirs, other = evaluate(venv, folder, "hf", f"pretrained={model},dtype=float32")
    print("| Task | Metric | Sapwood | transformers |\n|---|---|---|---|")
    for task, scores in ours.items():
        for key in (key for key in scores if key.endswith(",none") and "stderr" not in key):
            print(f"| {task} | {key[:-5]} | {scores[key]:.4f} | {theirs[task][key]:.4f} |")
    if own != other or len(own) != 96 or None in own:
        sys.exit("the verdicts differ, or some are missing")


if __name__ == "__main__":
    main(*sys.argv[1:])
