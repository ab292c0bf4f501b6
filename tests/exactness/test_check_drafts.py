"""The paths of `lockstep check` through speculation; and that they notice a daemon that verifies wrongly."""

import json

import pytest

from devices.device_rig import named
from exactness.check_rig import tampering
from support.daemon import Daemon
from support.tiny_drafters import write_drafter
from support.tiny_models import Spec, write_gguf

EVERY_LENGTH, BUDGETS = "accepting 0 to 15 drafts", "budgets of 1 to 33 tokens, with drafts"
STOP, WRONG = "a stop token inside a block", "drafts that are always wrong"
CROWD, CONTEXT_END = "32 requests with drafts at once", "the context's end inside a block"
OWN, CONTROLLER = "the daemon's drafter", "the controller's widths"
SCRIPTED = {EVERY_LENGTH, BUDGETS, STOP, WRONG, CROWD, "verifying 2 rows", "verifying 32 rows"}
SCRIPTED |= {"blocks after a long prefill", "warm, on a page that drafts filled"}


def check(lockstep, *args, status=0):
    report = json.loads(lockstep("check", *args, "--json", "--compare=off", status=status).stdout)
    return {path["name"]: path for path in report["paths"]}


@pytest.mark.parametrize(
    ("family", "draft"), [("llama", "ngram"), ("qwen3", "dflash"), ("llama", "model"), ("qwen3", "off")]
)
def test_every_drafter(lockstep, worker, tmp_path, family, draft):
    spec = Spec(family, context=512, tokenizer=family == "llama")
    model = write_gguf(tmp_path / "m.gguf", spec)
    flag = write_drafter(tmp_path / "d", spec) if draft == "dflash" else model if draft == "model" else draft
    paths = check(lockstep, model, "--worker", worker, "--draft", flag, "--tokens=300", "--parallel=32")

    last = "the drafter on its own worker" if draft in ("dflash", "model") else "the model as its own drafter"
    drafting = SCRIPTED | {CONTEXT_END, "blocks around the edges at 256", last}
    drafting |= {"drafts under a JSON schema"} if spec.tokenizer else set()
    if draft == "off":
        assert paths[OWN]["reason"] == "the daemon has --draft off"
    else:
        drafting.add(OWN)
    assert {name: paths[name] for name in drafting - named(paths, "equal")} == {}
    assert all(paths[name]["drafted"] > 0 for name in drafting)
    # A step of so small a model can be shorter than the round trip that drafts cost.
    assert paths[CONTROLLER]["result"] == ("equal" if paths[CONTROLLER]["drafted"] else "skipped")
    assert paths["greedy decoding"]["drafted"] == paths["warm"]["drafted"] == 0

    # Greedy and sampled, each with 16 blocks of 15 that accept 0 + 1 + ... + 15.
    assert [paths[EVERY_LENGTH][count] for count in ("rows", "drafted", "accepted")] == [274, 480, 240]
    assert paths[BUDGETS]["rows"] == sum(range(34)) and paths[BUDGETS]["accepted"] == 480
    assert paths[WRONG]["accepted"] == 0 < paths[STOP]["accepted"] < paths[STOP]["drafted"]
    if draft == "model":
        assert paths[OWN]["accepted"] > paths[OWN]["drafted"] / 2


@pytest.fixture(scope="module")
def honest(programs, tmp_path_factory):
    model = write_gguf(tmp_path_factory.mktemp("drafts") / "m.gguf", Spec(layers=1))
    with Daemon(programs, model, "--worker=cpu", "--threads=1", "--parallel=32", "--draft-width=4") as daemon:
        yield daemon


def check_through(lockstep, daemon, status=0, **changes):
    with tampering(daemon, **changes) as socket:
        return check(lockstep, "--connect", socket, "--tokens=140", status=status)


def test_thresholds_wider_than_a_block_take_several_requests(lockstep, honest):
    def status():
        reply = honest.status()
        reply["workers"][0]["thresholds"] = [8, 48, 64, 128]
        return reply

    with tampering(honest, status=status) as socket:
        paths = check(lockstep, "--connect", socket, "--tokens=60")
    for rows in 8, 9, 48, 49, 64, 65, 128, 129:
        path = paths[f"verifying {rows} rows"]
        requests = -(-rows // 32)
        assert (path["result"], path["steps"], path["drafted"]) == ("equal", 3, 2 * (rows - requests))


def test_a_wrong_row_in_a_block_shows_on_the_paths_with_drafts_and_no_others(lockstep, honest):
    def spoil(_, result, __):
        if result["cycles"] > 0:
            result["digests"][-2] = "0" * 16

    paths = check_through(lockstep, honest, after=spoil, status=1)
    drafting = {name for name, path in paths.items() if path["drafted"] > 0}
    assert named(paths, "different") == drafting >= SCRIPTED | {OWN}
    found = paths[EVERY_LENGTH]["first_difference"]
    assert found == {"sequence": "greedy reply", "position": 137, "in": "logits"}
    assert "greedy decoding" in named(paths, "equal"), "the references have no drafts to spoil"


def test_a_wrong_draft_that_is_accepted_is_found(lockstep, honest):
    def accept(asked, result, _):
        if result["rejected"] > 0 and "draft_tokens" in asked:
            result["tokens"][1:] = asked["draft_tokens"][1 : len(result["tokens"])]

    paths = check_through(lockstep, honest, after=accept, status=1)
    assert named(paths, "different") >= {EVERY_LENGTH, WRONG, CROWD} and BUDGETS in named(paths, "equal")
    assert paths[WRONG]["first_difference"] == {"sequence": "greedy reply", "position": 3, "in": "token"}


def test_a_stop_that_is_missed_is_found(lockstep, honest):
    paths = check_through(lockstep, honest, before=lambda asked: asked.pop("stop_token_ids", None), status=1)
    assert named(paths, "different") == {STOP}


@pytest.mark.parametrize(
    ("width", "skipped"), [(0, SCRIPTED | {OWN, CONTROLLER}), (7, {EVERY_LENGTH, BUDGETS})]
)
def test_drafts_that_were_not_verified_prove_nothing(lockstep, honest, width, skipped):
    def narrow(asked):
        if asked.get("draft_width"):
            asked["draft_width"] = width

    assert named(check_through(lockstep, honest, before=narrow), "skipped") >= skipped
