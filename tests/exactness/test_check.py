"""The promise, through `lockstep check`; and that the check notices when the promise is broken."""

import json
import math
import re

import pytest

from exactness.check_rig import tampering
from support.daemon import Daemon
from support.gguf_writer import Tensor
from support.mock_daemon import json_reply, mock_daemon
from support.tiny_models import (
    FAMILIES,
    QUANT_TYPES,
    WIDE,
    Spec,
    weights,
    write_folder,
    write_gguf,
    write_safetensors,
)

LONG = 2100
WIDTHS = [1, 2, 3, 4, 5, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257]
CROWDS = ["chunk 37 among 31 other requests", "long decoding among 31 other requests"]
CONTROLLER = "the controller's widths"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
TRAITS = {
    "llama": {"tied": True, "rope_scaling": LLAMA3},
    "mistral": {"window": 300},
    "qwen2": {"window": 100, "first_window_layer": 1},
    "qwen3": {"rope_scaling": YARN},
}
FLOATS = {"llama": "BF16", "mistral": "F16", "qwen2": "F32", "qwen3": "BF16"}


def check(lockstep, *args, status=0):
    report = json.loads(lockstep("check", *args, "--json", "--compare=off", status=status).stdout)
    report["paths"] = {path["name"]: path for path in report["paths"]}
    return report


def named(report, result):
    return {name for name, path in report["paths"].items() if path["result"] == result}


def assert_all_paths_were_taken(report):
    [worker] = report["workers"]
    lacking = {
        "1 thread": worker["threads"] < 1,
        "2 threads": worker["threads"] < 2,
        "all threads": worker["threads"] < 1,
        "graphs on": not worker["has_graphs"],
        "graphs off": not worker["has_graphs"],
        "plain code": not worker["has_plain"],
        "AVX2 in place of AVX-512": worker["architecture"] != "avx512",
        "reload through the arena": not worker["own_memory"],
        "from the arena": not worker["own_memory"],
        "drafts under a JSON schema": report["paths"]["drafts under a JSON schema"].get("reason")
        == "the model has no tokenizer",
        CONTROLLER: report["paths"][CONTROLLER]["drafted"] == 0,  # It goes by timings.
    }
    assert report["exact"] and report["tokens"] == LONG
    assert named(report, "skipped") == {name for name, lacks in lacking.items() if lacks}
    paths = report["paths"]
    edges = [n + side for n in worker["thresholds"] for side in (0, 1)]
    for width in WIDTHS + edges:
        path = paths[f"chunk {width}"]
        lengths = {300: [300], 300 + LONG: [300, LONG]}[path["rows"]]
        assert path["steps"] == sum(math.ceil(length / width) for length in lengths)
    for size in set(edges) - {1}:
        assert paths[f"decoding in a batch of {size}"]["steps"] == 8
    assert (paths["whole prompt"]["rows"], paths["whole prompt"]["steps"]) == (300 + LONG, 2)
    assert set(CROWDS) <= named(report, "equal")
    assert paths["warm"]["cached_tokens"] in (192, 192 + 2048)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_float_models(lockstep, worker, tmp_path, family):
    spec = Spec(family, context=4096, types=(FLOATS[family],), **TRAITS[family])
    assert_all_paths_were_taken(check(lockstep, write_folder(tmp_path, spec), "--worker", worker))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_quantized_models(lockstep, worker, tmp_path, family):
    turn = 3 * FAMILIES.index(family)  # so that each type serves in several roles
    types = (*QUANT_TYPES[turn:], "F16", *QUANT_TYPES[:turn])
    spec = Spec(family, context=4096, types=types, **{**WIDE, "ffn": 256, "head_dim": 32}, **TRAITS[family])
    assert_all_paths_were_taken(check(lockstep, write_gguf(tmp_path / "m.gguf", spec), "--worker", worker))


@pytest.mark.slow
def test_every_path_over_the_whole_sequence(lockstep, worker, tmp_path):
    model = write_folder(tmp_path, Spec("qwen3", context=4096, seed=1))
    report = check(lockstep, model, "--worker", worker, "--full", "--quant", "q8_0", "--seed", "5")
    assert_all_paths_were_taken(report)
    assert all(report["paths"][f"chunk {width}"]["rows"] == 300 + LONG for width in WIDTHS)


@pytest.mark.slow
def test_the_real_model(lockstep, worker, real_model):
    flags = ["--tokens", "18", "--parallel", "3"] if worker == "cpu" else []
    report = check(lockstep, real_model, "--worker", worker, "--quant", "q8_0", *flags)
    assert report["exact"]
    assert {"chunk 17", "whole prompt", "decoding in a batch of 3"} <= named(report, "equal")
    assert {"verifying 3 rows", "the daemon's drafter", CONTROLLER} <= named(report, "equal")


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("check") / "small.gguf", Spec(layers=1))


def test_limits_are_stated(lockstep, small_model):
    done = lockstep("check", small_model, "--ctx", "40", "--parallel", "4", "--chunk", "11")
    assert "the context is 40 tokens, so the sequence has 39 and not 2100" in done.stderr
    assert re.search(r"^equal +chunk 11 +39 rows in 4 steps$", done.stdout, re.MULTILINE)
    assert re.search(r"^skipped +chunk 64 +the sequence has 39 tokens$", done.stdout, re.MULTILINE)
    assert re.search(rf"^skipped +{CROWDS[0]} +the daemon's --parallel is 4$", done.stdout, re.MULTILINE)
    assert re.search(r"^\d+ paths equal, 0 different, \d+ skipped\n\Z", done.stdout, re.MULTILINE)


def test_requests_that_did_not_share_steps_prove_nothing(lockstep, small_model):
    report = check(lockstep, small_model, "--worker", "cpu", "--tokens", "100", "--kv-size", "32K")
    assert report["exact"] and "decoding in a batch of 2" in named(report, "equal")
    assert all("did not all share steps" in report["paths"][name]["reason"] for name in CROWDS)


def test_logits_that_are_all_alike_prove_nothing(lockstep, tmp_path):
    tensors = weights(Spec())
    kind, shape, data = tensors["model.norm.weight"]
    tensors["model.norm.weight"] = Tensor(kind, shape, bytes(len(data)))
    write_safetensors(write_folder(tmp_path, Spec()) / "model.safetensors", tensors)
    assert lockstep("check", tmp_path, "--tokens", "20", status=1).stdout == ""


@pytest.fixture(scope="module")
def honest(programs, small_model):
    with Daemon(programs, small_model, "--worker", "cpu") as daemon:
        yield daemon


@pytest.mark.parametrize("row", [0, 21, 39])
def test_one_wrong_row_is_found(lockstep, honest, row):
    def tamper(asked, result, _):
        if asked.get("path", {}).get("chunk") == 16:
            result["digests"][row] = "0" * 16

    with tampering(honest, after=tamper) as socket:
        done = lockstep("check", "--connect", socket, "--tokens", "40", status=1)
    [line] = [line for line in done.stdout.splitlines() if line.startswith("DIFFERENT")]
    assert re.search(rf"chunk 16 +first at position {row} of", line)
    assert re.search(r"error: 1 of \d+ paths differ", done.stderr)


def test_one_wrong_token_of_one_neighbour_is_found(lockstep, honest):
    def tamper(asked, result, n_sequences):
        if n_sequences == 3 and len(asked["ids"]) == 3:
            result["tokens"][-1] ^= 1

    with tampering(honest, after=tamper) as socket:
        report = check(lockstep, "--connect", socket, "--tokens", "40", status=1)
    assert not report["exact"] and named(report, "different") == {"decoding in a batch of 3"}
    found = report["paths"]["decoding in a batch of 3"]["first_difference"]
    assert found == {"sequence": "neighbour 2", "position": 9, "in": "token"}


def test_missing_rows_are_not_equal_rows(lockstep, honest):
    with tampering(honest, after=lambda _, result, __: result["digests"].pop()) as socket:
        assert "returned 39 rows" in lockstep("check", "--connect", socket, "--tokens=40", status=1).stderr


def test_a_reason_that_is_cut_inside_a_character_still_makes_json(lockstep, honest):
    def status():
        reply = honest.status()
        reply["model"]["has_tokenizer"] = True
        return reply

    def answer(route, body):
        if "response_format" in body:
            return json_reply({"error": {"code": "unsupported", "message": "x" + "é" * 200}}, 400)
        return json_reply(honest.call(route, body))

    with mock_daemon(answer, status) as socket:
        report = check(lockstep, "--connect", socket, "--tokens=40")
    assert report["paths"]["drafts under a JSON schema"]["reason"].startswith("xéé")
