"""Codex CLI, Claude Code and lm-evaluation-harness, unchanged. `tests/run --clients` installs them."""

import importlib.metadata
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from serving.agent_run import ANSWER
from support.daemon import environment

CAPITALS = """France:Paris Japan:Tokyo Peru:Lima Kenya:Nairobi Canada:Ottawa Norway:Oslo Egypt:Cairo
Chile:Santiago Ghana:Accra Nepal:Kathmandu Latvia:Riga Mali:Bamako Oman:Muscat Laos:Vientiane
Iceland:Reykjavík"""


def need(package):
    try:
        importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {package}: use tests/run --clients")


@pytest.mark.parametrize(
    ("agent", "package", "route"),
    [("codex", "openai-codex-cli-bin", "/v1/responses"), ("claude", "claude-agent-sdk", "/v1/messages")],
)
def test_an_agent_calls_a_tool_and_then_hits_the_cache(build_dir, tmp_path, agent, package, route):
    need(package)
    alone = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*alone, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this system allows no network namespace")
    command = [*alone, sys.executable, "-m", "serving.agent_run", agent, build_dir, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    print(run["errors"], run["log"])
    assert (run["status"], run["output"].strip()) == (0, ANSWER)
    assert set(re.findall(r" POST \S+ (\d+) ", run["log"])) == {"200"}
    first, second = (
        [*map(int, counts)]
        for counts in re.findall(rf"{route} 200 .* prompt=(\d+) cached=(\d+) generated=(\d+)", run["log"])
    )
    assert second[1] >= (first[0] + first[2] - 1) // 64 * 64 > 1000


def write_task(folder):
    """Questions on which the model is sometimes wrong, so that equal scores mean something."""
    rng, capitals = random.Random(1), dict(pair.split(":") for pair in CAPITALS.split())
    questions = []
    for country, city in capitals.items():
        for form in "The capital of {} is", "Q: Which city is {}'s seat of government?\nA:":
            questions.append(
                (form.format(country), [city, *rng.sample(sorted(set(capitals.values()) - {city}), 3)])
            )
    for _ in range(70):
        a, b = rng.randrange(2, 30), rng.randrange(2, 30)
        questions.append((f"{a} + {b} =", [str(a + b + offset) for offset in (0, 1, -2, 10)]))
    (folder / "items.jsonl").write_text(
        "\n".join(json.dumps({"text": text, "choices": choices}) for text, choices in questions)
    )
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))


def evaluate(folder, model, arguments):
    """The scores, and each choice's log-likelihood."""
    out = folder / model
    command = [
        sys.executable,
        "-m",
        "lm_eval",
        "--model",
        model,
        "--model_args",
        arguments,
        "--tasks",
        "local",
    ]
    command += [
        "--include_path",
        folder,
        "--output_path",
        out,
        "--log_samples",
        "--batch_size",
        "16",
        "--device",
        "cpu",
    ]
    env = environment(
        {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    )
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    scores = json.loads(next(out.rglob("results_*.json")).read_text())["results"]["local"]
    samples = [json.loads(line) for line in next(out.rglob("samples_*.jsonl")).read_text().splitlines()]
    return [scores["acc,none"], scores["acc_norm,none"]], [
        float(each[0]) for sample in samples for each in sample["filtered_resps"]
    ]


def test_the_harness_scores_as_its_transformers_back_end_does(serve, real_model, tmp_path):
    need("lm-eval")
    write_task(tmp_path)
    daemon = serve(real_model, "--worker", "cpu", "--port", 0)
    url = f"http://127.0.0.1:{daemon.status()['port']}/v1/completions"
    ours, our_likelihoods = evaluate(
        tmp_path, "local-completions", f"base_url={url},model=any,tokenizer_backend=remote"
    )
    theirs, likelihoods = evaluate(tmp_path, "hf", f"pretrained={real_model},dtype=float32")
    largest = max(abs(a - b) for a, b in zip(our_likelihoods, likelihoods, strict=True))
    print(f"acc and acc_norm: {ours} against {theirs}; log-likelihoods differ by at most {largest:.4f}")
    assert 0.3 < theirs[0] < 0.95
    assert ours == pytest.approx(theirs, rel=0.01)
    assert largest < 0.05
    assert "POST /tokenize 200" in daemon.log()
