"""Drafters that are wrong, short or unusable, and the controller's answer to them."""

from dataclasses import replace

import pytest

from engine.engine_rig import run_together, sequence
from speculation.speculation_rig import (
    SAMPLINGS,
    STRANGER,
    TARGET,
    bits,
    complete,
    counts,
    pool_flags,
    repetitive,
    run,
    wrong,
)
from support.daemon import run_program
from support.tiny_drafters import DraftSpec, write_drafter
from support.tiny_models import QUANT_TYPES, WIDE, write_gguf


def test_a_quantized_target(serve, worker, tmp_path):
    spec = replace(TARGET, **WIDE, layers=2, types=QUANT_TYPES)
    target = write_gguf(tmp_path / "target.gguf", spec)

    def answer(drafter, **fields):
        daemon = serve(target, f"--worker={worker}", f"--draft={drafter}")
        result = complete(daemon, sequence(40, 33), **fields)
        daemon.stop()
        return result

    expected, _ = answer("off")
    assert answer(target, draft_width=15) == (expected, (30, 0))
    said, (accepted, rejected) = answer(write_drafter(tmp_path / "dflash", spec), draft_width=15)
    assert said == expected and accepted < 3 and rejected > 300


@pytest.mark.parametrize("left", [1, 2, 3])
def test_the_drafter_reads_the_last_rows_of_a_budget(daemon_with, left):
    """Those rows end a page, and the next turn drafts from it as if it had computed the page itself."""
    daemon = daemon_with("dflash")
    first = repetitive(64 - left, 1 + left, temperature=1, seed=3, draft_width=15, cache_salt=f"{left} left")
    result = run(daemon, first)
    assert bits([result]) == bits([run(daemon, first, draft_width=0, cache_prompt=False)])
    daemon.settle()
    second = {**first, "ids": first["ids"] + result["tokens"], "max_tokens": 100, "draft_width": 3}
    warm, cold = run(daemon, second), run(daemon, second, cache_prompt=False)
    assert (warm.pop("cached_tokens"), cold.pop("cached_tokens")) == (64, 0)
    assert warm == cold and warm["accepted"] > 0


@pytest.mark.slow
def test_20000_steps_leave_memory_and_the_answer_unchanged(serve, worker, tmp_path):
    spec = replace(TARGET, layers=2, hidden=32, ffn=32, heads=2, kv_heads=1, vocab=64)
    drafter = write_drafter(tmp_path / "dflash", spec, DraftSpec(layers=1, ffn=32, heads=1, block_size=4))
    target = write_gguf(tmp_path / "target.gguf", spec)
    daemon = serve(
        target, f"--worker={worker}", f"--draft={drafter}", "--draft-width=3", "--threads=1", "--kv-size=1M"
    )

    def ask(seed):
        return complete(
            daemon, {"ids": [1, 2, 3]}, max_tokens=250, temperature=1, seed=seed, cache_prompt=True
        )

    def memory_after(steps):
        while (now := daemon.status())["steps"] < steps:
            ask(now["steps"])
        return [now["resident_bytes"], now["workers"][0]["resident_bytes"]]

    first = ask(0)
    early, late = memory_after(6000), memory_after(20000)
    assert all(after - before < 1 << 20 for before, after in zip(early, late, strict=True)), (early, late)
    assert ask(0) == first and first[1][1] > 0
    assert daemon.status()["workers"][0]["restarts"] == 0


@pytest.mark.parametrize("kind", ["dflash", "model"])
def test_a_drafter_stops_at_its_position_limit(serve, files, worker, daemon_with, tmp_path, kind):
    if kind == "dflash":
        drafter = write_drafter(tmp_path / "short", TARGET, DraftSpec(context=64))
    else:
        drafter = write_gguf(tmp_path / "short.gguf", replace(TARGET, context=64))
    daemon = serve(files.target, f"--worker={worker}", f"--draft={drafter}", "--draft-width=15")
    assert daemon.status()["model"]["context"] == TARGET.context
    for length in (30, 60, 62, 63, 64, 65, 130):
        request = sequence(length, 80, **SAMPLINGS["seeded"])
        said, drafts = complete(daemon, request)
        assert said == complete(daemon_with("off"), request)[0]
        assert 60 < length < 64 or (sum(drafts) > 0) == (length < 64)


def test_a_stop_inside_an_accepted_block_within_the_budget(daemon_with):
    daemon = daemon_with("off")
    request = sequence(20, 6, frequency_penalty=2)
    tokens = run(daemon, request)["tokens"]
    request |= {"max_tokens": 5, "stop_token_ids": [tokens[2]]}
    said, drafts = complete(daemon, request, draft_width=5, draft_tokens=tokens)
    assert (said, drafts) == (complete(daemon, request)[0], (2, 1))
    choice = said["choices"][0]
    assert (choice["token_ids"], choice["finish_reason"]) == (tokens[:3], "stop")
    assert said["usage"]["completion_tokens"] == len(choice["logprobs"]["token_logprobs"]) == 3


class TestController:
    """Costs are measured, so these bounds hold for any cost."""

    REQUEST = sequence(10, 900, temperature=1, seed=5)

    @pytest.fixture
    def expected(self, daemon_with):
        return run(daemon_with("off"), self.REQUEST)

    @pytest.mark.parametrize("drafter", ["dflash", "ngram", "script"])
    def test_it_gives_up_on_a_wrong_drafter(self, daemon_with, expected, drafter):
        script = {"draft_tokens": wrong(expected["tokens"])} if drafter == "script" else {}
        result = run(daemon_with("off" if script else drafter), self.REQUEST, draft_width="auto", **script)
        assert bits([result]) == bits([expected])
        assert result["cycles"] < 150, counts(result)

    @pytest.mark.parametrize("streams", [1, 8])
    def test_short_replies_revive_a_drafter_that_one_long_reply_discredited(
        self, serve, files, worker, streams
    ):
        daemon = serve(files.target, f"--worker={worker}", files.flag("dflash"), *pool_flags(worker))
        for _ in range(2):
            run(daemon, self.REQUEST, draft_width="auto")
        always_right = sequence(10, 15, logit_bias={"5": 100}, draft_width="auto")
        rounds = (run_together(daemon, *[always_right] * streams) for _ in range(600))
        assert any(one["accepted"] for results in rounds for one in results)

    def test_it_comes_back_when_drafts_turn_right(self, daemon_with, expected):
        guess = wrong(expected["tokens"][:200]) + expected["tokens"][200:]
        result = run(daemon_with("ngram"), self.REQUEST, draft_width="auto", draft_tokens=guess)
        assert bits([result]) == bits([expected])
        assert result["accepted"] > 100, counts(result)


class TestRefusals:
    @pytest.mark.parametrize(
        ("write", "cause"),
        [
            (lambda path: path, "no such file"),
            (lambda path: path.write_bytes(b"GGUF" + bytes(9)) and path, "GGUF version"),
            (lambda path: write_gguf(path, replace(STRANGER, vocab=200)), "vocabulary"),
            (lambda path: write_drafter(path, replace(TARGET, hidden=64)), "64"),
            (lambda path: write_drafter(path, TARGET, DraftSpec(target_layer_ids=(1, 9))), "9"),
        ],
        ids=["missing", "cut", "vocabulary", "width", "layer"],
    )
    def test_an_unusable_drafter(self, rig, write, cause):
        rig.set("hold-load")
        path = rig.controls.parent / "drafter"
        line = rig.refusal(f"--draft={write(path)}")
        assert str(path) in line and cause in line.replace(str(path.parent), ""), line

    def test_a_layout_without_the_draft_role(self, rig, files):
        rig.set("hold-load")
        line = rig.refusal("--worker=cuda:0,roles=prefill+verify", files.flag("dflash"))
        assert "holds the last layer and lacks the draft role" in line

    def test_a_width_without_a_drafter(self, programs, files, plain_cpu):
        done = run_program(
            programs.lockstep, "serve", files.target, "--draft=off", "--draft-width=4", status=2
        )
        assert "--draft-width needs a drafter" in done.stderr
        reply = plain_cpu.post("/v1/completions", {"prompt": [1, 2], "draft_width": 4})
        assert reply.status == 400 and "--draft" in reply.json()["error"]["message"]
