"""Tasks for lm-evaluation-harness, one of each kind, with their data. Ranks may import this."""

import json

import yaml

WORDS = ["red", "fox", "runs", "over", "the", "hill", "and", "far", "away", "北京"]


def words(start, count):
    return " ".join(WORDS[(start + 3 * n) % len(WORDS)] for n in range(count))


ROWS = [
    {
        "question": words(n, count) + " " * (n == 2),
        "choices": [words(n + k, 1 + k % 2) for k in range(2 + n % 3)],
        "label": n % 2,
        "answer": WORDS[n],
    }
    for n, count in enumerate([2, 5, 3, 30, 1, 4])
]
KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": name} for name in ("acc", "acc_norm", "acc_mutual_info")],
    },
    "last_word": {"output_type": "loglikelihood", "doc_to_target": " {{answer}}"},
    "whole": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 6},
    },
}


def write_task(folder, name, kind=None, **keys):
    """A key that is None is left out."""
    if not (data := folder / "rows.jsonl").exists():
        data.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    values = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "fewshot_split": "test",
        "doc_to_text": "Q: {{question}}",
    }
    values |= KINDS[kind or name] | keys
    return write_yaml(folder, name, {k: v for k, v in values.items() if v is not None})


def write_group(folder, name, members, **keys):
    return write_yaml(folder, name, {"group": name, "task": members, **keys})


def write_yaml(folder, name, values):
    (file := folder / f"{name}.yaml").write_text(yaml.safe_dump(values))
    return str(file)


def answer_on_ranks(model, folders, tensor=1, pipeline=1, replicas=1):
    from snakelm.checkpoint.detect import find_model
    from snakelm.config import InferenceConfig
    from snakelm.evaluate.evaluator import Evaluator
    from snakelm.evaluate.harness_answers import answer_task
    from snakelm.infer.session import open_ranks

    settings = InferenceConfig(tensor=tensor, pipeline=pipeline)
    with open_ranks(settings, "cpu", model.parent, replicas) as mesh:
        evaluator = Evaluator(find_model(model), settings, mesh)
        return [answer_task(evaluator, folder) for folder in folders]
