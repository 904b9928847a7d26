"""lm-evaluation-harness's `local-completions`, on a task that is written here."""

import datasets
import lm_eval
import numpy as np
import torch
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a kind of cheese"], "answer": 0},
    {"text": "Water freezes into", "choices": ["warm sand", "solid ice"], "answer": 1},
    {"text": "One, two, three,", "choices": ["four, five", "猫 and dog"], "answer": 0},
]
TASK = {
    "task": "facts",
    "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(QUESTIONS)},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


def their_scores(folder, dtype):
    """Each choice's log-likelihood, and whether it is the greedy continuation."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False)
    scores = []
    for text, choice in [(q["text"], choice) for q in QUESTIONS for choice in q["choices"]]:
        start, ids = len(tokenizer.encode(text)), torch.tensor(tokenizer.encode(f"{text} {choice}"))
        with torch.no_grad():
            rows = model(ids[None]).logits[0, start - 1 : -1].float().log_softmax(-1)
        chosen = rows.gather(1, ids[start:, None])
        scores.append((chosen.sum().item(), torch.equal(rows.argmax(1), ids[start:])))
    return np.array(scores)


def test_log_likelihoods_are_as_close_to_fp32_as_transformers_own_bf16(smol_server, smol):
    url = f"{smol_server.url}/v1/completions"
    results = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={"model": "m", "base_url": url, "tokenizer": str(smol), "max_retries": 1},
        tasks=[TASK],
        task_manager=TaskManager(include_defaults=False),
        batch_size=4,
        bootstrap_iters=0,
    )
    ours = np.array([r for sample in results["samples"]["facts"] for r in sample["filtered_resps"]])
    exact, rounded = (their_scores(smol, dtype) for dtype in (torch.float32, torch.bfloat16))
    assert np.abs(ours - exact)[:, 0].max() <= np.abs(rounded - exact)[:, 0].max()
    assert ours[:, 1].tolist() == exact[:, 1].tolist()
    assert results["results"]["facts"]["acc,none"] == 1
