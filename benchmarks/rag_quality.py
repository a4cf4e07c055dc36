"""Accuracy under each `document_reuse`, on the same questions.

python -m benchmarks.rag_quality MODEL xquad.en.json hotpotqa.json --answers answers.jsonl

Each file is in SQuAD's format or HotpotQA's. A question gets the passages that hold its answer and
the other best ones by BM25, all ranked by BM25. The reply is begun for the model, and ends at
its closing quote. Run it again with the same `--answers` to go on.

`reorder`'s orders come from the engine's own chooser, as if nothing were evicted, and are then sent
as `exact`, which gives the same bits. So one mode's run cannot steer another's, an interruption
changes no order, and an order that both modes choose is computed once.
"""

import argparse
import hashlib
import json
import math
import random
import re
from collections import Counter
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from sapwood import LLM, SamplingParams
from sapwood.chat.conversation import Conversation
from sapwood.chat.document_order import DocumentOrderer

VERSION = 1  # Of the answers' file.
MODES = ("exact", "reorder", "independent")
SYSTEM = "Answer the question from the documents, in a few words."
# Left alone, a small model repeats the question, which can hold the answer or use up the tokens.
OPENING, STOP = 'The answer is "', '"'
MAX_TOKENS, BATCH, NUM_RESAMPLES = 20, 32, 10_000


class Question(NamedTuple):
    text: str
    answers: list
    needed: list  # The passages that hold the answer, each a title and a text.


def read_set(path):
    """A file's questions, and all of its passages."""
    data, questions, passages = json.loads(path.read_text(encoding="utf-8-sig")), [], []
    if isinstance(data, dict):
        for article in data["data"]:
            for paragraph in article["paragraphs"]:
                passages.append(own := (article["title"].replace("_", " "), paragraph["context"]))
                for x in paragraph["qas"]:
                    if answers := [answer["text"] for answer in x["answers"]]:
                        questions.append(Question(x["question"], answers, [own]))
    else:
        for x in data:
            passages += (own := [(title, "".join(lines)) for title, lines in x["context"]])
            titles = {title for title, _ in x["supporting_facts"]}
            questions.append(
                Question(x["question"], [x["answer"]], [y for y in own if y[0] in titles])
            )
    return questions, list(dict.fromkeys(passages))


def words(text):
    return [x for x in re.findall(r"\w+", text.lower()) if x not in ("a", "an", "the")]


def retriever(passages, count):
    bags = {x: Counter(words(" ".join(x))) for x in passages}
    holders = Counter(word for bag in bags.values() for word in bag)
    mean = np.mean([bag.total() for bag in bags.values()])
    dampings = {x: 1.2 * (0.25 + 0.75 * bag.total() / mean) for x, bag in bags.items()}

    def retrieve(question):
        weights = {
            x: math.log(1 + (len(bags) - holders[x] + 0.5) / (holders[x] + 0.5))
            for x in words(question.text)
        }

        def score(passage):
            bag, damping = bags[passage], dampings[passage]
            return sum(y * bag[x] / (bag[x] + damping) for x, y in weights.items() if x in bag)

        ranked = sorted(passages, key=score, reverse=True)
        chosen = list(dict.fromkeys([*question.needed, *ranked]))[:count]
        return [{"title": x, "text": y} for x, y in sorted(chosen, key=score, reverse=True)]

    return retrieve


def messages(question):
    turns = {"system": SYSTEM, "user": question.text, "assistant": OPENING}
    return [{"role": role, "content": text} for role, text in turns.items()]


def plan(args):
    """Each question, with its documents in each mode's order. The files take turns."""
    rng, sets = random.Random(0), []
    for questions, passages in map(read_set, args.files):
        retrieve = retriever(passages, args.passages)
        sets.append([(x, retrieve) for x in rng.sample(questions, len(questions))])
    chosen = [x for row in zip_longest(*sets) for x in row if x][: args.questions]
    orderer, planned = DocumentOrderer("reorder"), []
    cache = SimpleNamespace(owner="", cache_salt=None, adapter_key="", is_in_flight=lambda: True)
    for question, retrieve in chosen:
        documents = retrieve(question)
        conversation = Conversation(messages(question), documents=documents)
        order = orderer.choose(conversation, lambda _: SYSTEM, cache)
        orders = dict.fromkeys(MODES, documents) | {"reorder": [documents[i] for i in order]}
        planned.append((question, orders))
    return planned


def weights_of(args):
    return f"{args.model} {args.quantization}" if args.quantization else args.model


def key_of(model, question, orders, mode):
    settings = [VERSION, model, MAX_TOKENS, messages(question), orders[mode]]
    settings += [mode] * (mode == "independent")
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()


def read_answers(path):
    answers = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with suppress(ValueError):  # An interruption may have cut it short.
            answers[json.loads(line)["key"]] = json.loads(line)["answer"]
    return answers


def answer_all(args, planned, answers, modes):
    model = weights_of(args)
    jobs = {key_of(model, x, y, mode): (x, y[mode]) for x, y in planned for mode in modes}
    # Prompts that begin alike run together, so that even a small cache saves all that it can.
    keys = sorted(jobs.keys() - answers.keys(), key=lambda x: (json.dumps(jobs[x][1]), x))
    if not keys:
        return
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS, stop=STOP)
    options = {x: getattr(args, x) for x in ("quantization", "max_total_tokens", "threads")}
    with LLM(args.model, **options) as llm, args.answers.open("a") as file:
        for start in range(0, len(keys), BATCH):
            batch = keys[start : start + BATCH]
            outputs = llm.chat(
                [messages(jobs[x][0]) for x in batch],
                params,
                documents=[jobs[x][1] for x in batch],
                document_reuse=modes[0],
                add_generation_prompt=False,
                continue_final_message=True,
                chat_template_kwargs={"enable_thinking": False},
                use_tqdm=False,
            )
            for key, output in zip(batch, outputs, strict=True):
                answers[key] = output.outputs[0].text
                file.write("\n" + json.dumps({"key": key, "answer": answers[key]}))
            file.flush()
            print(f"{start + len(batch)} of {len(keys)} prompts", flush=True)


def is_right(question, reply):
    return any(f" {' '.join(words(x))} " in f" {' '.join(words(reply))} " for x in question.answers)


def interval(values):
    """The mean in points, and its 95% interval by resampling the questions."""
    means = np.random.default_rng(0).choice(values, (NUM_RESAMPLES, len(values))).mean(axis=1)
    low, high = 100 * np.percentile(means, [2.5, 97.5])
    return f"{100 * np.mean(values):.1f} ({low:.1f} to {high:.1f})"


def report(model, planned, answers):
    print("\nThe share of replies that hold a right answer, with 95% intervals.\n")
    print("| Questions | Count | `exact` | `reorder`, less that | `independent`, less that |")
    print("|---|---|---|---|---|")
    for name, rows in {
        "All": planned,
        "Need one passage": [x for x in planned if len(x[0].needed) == 1],
        "Need more": [x for x in planned if len(x[0].needed) > 1],
    }.items():
        if rows:
            exact, *others = (
                np.array([is_right(x, answers[key_of(model, x, y, mode)]) for x, y in rows], float)
                for mode in MODES
            )
            figures = " | ".join(map(interval, (exact, *(x - exact for x in others))))
            print(f"| {name} | {len(rows)} | {figures} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--answers", type=Path, required=True, help="where replies are kept")
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--passages", type=int, default=6)
    parser.add_argument("--quantization", help="of Sapwood's weights")
    parser.add_argument("--max-total-tokens", type=int, help="in Sapwood's cache")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    planned, answers = plan(args), read_answers(args.answers)
    answer_all(args, planned, answers, MODES[:2])
    answer_all(args, planned, answers, MODES[2:])
    report(weights_of(args), planned, answers)


if __name__ == "__main__":
    main()
