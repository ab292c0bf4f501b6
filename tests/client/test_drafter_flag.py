"""--draft on the command line: finding the drafter, and saying what it did."""

import json
import re

import pytest

from hub import mock_hub
from hub.hub_user import User, contents
from support.tiny_drafters import write_drafter
from support.tiny_models import Spec

SHORT = ("Hi", "--max-tokens=7", "--temperature=0", "--worker=cpu")
REPORT = r"lockstep: 7 tokens at [\d.]+ a second; (?:(\d+) of (\d+) drafts accepted|nothing was drafted)"


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    return write_drafter(tmp_path_factory.mktemp("draft") / "tiny-dflash", Spec(tokenizer=True, context=4096))


def test_a_relative_path_changes_no_answer_and_is_reported(lockstep, chat_model):
    plain = lockstep("run", chat_model, *SHORT)
    flags = ["--draft", chat_model.name, "--draft-width=3"]
    drafted = lockstep("run", chat_model, *SHORT, *flags, cwd=chat_model.parent)
    assert drafted.stdout == plain.stdout and "drafts" not in plain.stderr
    assert re.search(REPORT, drafted.stderr).groups() == ("4", "4")


def test_a_drafter_is_pulled_once_and_listed(programs, serve, chat_model, drafter, tmp_path):
    with mock_hub.running() as hub:
        hub.publish("lab/tiny-dflash", contents(drafter) | {"dflash.py": b"never fetched"})
        user = User(programs.lockstep, hub, tmp_path)
        done = user.run("run", str(chat_model), *SHORT, "--draft=lab/tiny-dflash", "--draft-width=3")
        assert int(re.search(REPORT, done.stderr)[2]) > 0 and not hub.downloads("dflash.py")
        n_requests = len(hub.requests)
        daemon = serve(chat_model, "--worker=cpu", "--draft=lab/tiny-dflash", env=user.env())
        assert len(hub.requests) == n_requests
        assert re.search(r"drafting with \S*tiny-dflash \(dflash\)", daemon.log())
        assert "lab/tiny-dflash" in user.run("ls").stdout
        missing = user.run("run", str(chat_model), *SHORT, "--draft=lab/other", status=1)
        assert re.search(r"error: --draft: .*lab/other", missing.stderr)


@pytest.mark.parametrize("command", ["run", "serve", "check", "bench"])
def test_a_missing_drafter_is_one_line(lockstep, chat_model, command):
    done = lockstep(command, chat_model, "--draft=./none.gguf", input="Hi", status=1)
    assert done.stderr == "lockstep: error: --draft: ./none.gguf: no such file or folder\n"


def test_a_word_that_is_no_drafter_gets_the_choices(lockstep, chat_model):
    done = lockstep("run", chat_model, "Hi", "--draft=none", status=1)
    assert "--draft takes ngram, off, a path or owner/name on the hub, not 'none'" in done.stderr


@pytest.mark.parametrize("word", ["ngram", "off"])
def test_the_keywords_are_neither_paths_nor_hub_names(programs, lockstep, chat_model, tmp_path, word):
    (tmp_path / word).write_text("not a drafter")
    with mock_hub.running() as hub:
        env = User(programs.lockstep, hub, tmp_path).env()
        done = lockstep("run", chat_model, *SHORT, "--draft", word, cwd=tmp_path, env=env)
        assert re.search(REPORT, done.stderr) and not hub.requests
    done = lockstep("run", chat_model, *SHORT, f"--draft=./{word}", cwd=tmp_path, status=1)
    assert f"/{word}" in done.stderr


def test_a_running_daemon_keeps_its_drafter(lockstep, serve, chat_model, drafter):
    daemon = serve(chat_model, "--worker=cpu", "--draft", chat_model, "--draft-width=3")
    ask = ["run", "--connect", daemon.socket, *SHORT[:-1]]
    assert "keeps the drafter" in lockstep(*ask, "--draft", drafter, status=2).stderr
    own = lockstep("run", chat_model, *SHORT, "--draft", drafter, "--draft-width=2")
    assert int(re.search(REPORT, own.stderr)[2]) > 0 and daemon.status()["generated_tokens"] == 0
    for flag, count in ("--draft=off", None), ("--draft-width=1", "3"), ("--draft-width=7", "5"):
        done = lockstep(*ask, flag)
        assert done.stdout == own.stdout and re.search(REPORT, done.stderr).groups() == (count, count)


@pytest.mark.parametrize(
    ("command", "flags", "line"),
    [
        ("check", ["--tokens=20", "--parallel=2"], "equal +the drafter on its own worker"),
        ("bench", ["--repeats=1", "--prompt-tokens=0", "--decode-tokens=8"], "draft and verify 16 rows"),
    ],
    ids=["check", "bench"],
)
def test_other_commands_pull_it_too(programs, chat_model, drafter, tmp_path, command, flags, line):
    with mock_hub.running() as hub:
        hub.publish("lab/tiny-dflash", contents(drafter))
        user = User(programs.lockstep, hub, tmp_path)
        done = user.run(command, str(chat_model), "--worker=cpu", "--draft=lab/tiny-dflash", *flags)
        assert re.search(line, done.stdout) and len(hub.downloads("model.safetensors")) == 1


def test_commands_that_generate_nothing_ignore_it(lockstep, chat_model, tmp_path):
    flags = [chat_model, "--worker=cpu", "--draft=./none.gguf", "--draft-width=3"]
    ids = lockstep("tokenize", *flags, input="Hi").stdout
    lockstep("logits", *flags, "--ids=-", "--out", tmp_path / "rows.npy", input=ids)
    assert (tmp_path / "rows.npy").stat().st_size > 0


def test_status_counts(lockstep, serve, chat_model):
    daemon = serve(chat_model, "--worker=cpu", "--draft", chat_model, "--draft-width=3")
    daemon.call("/v1/completions", {"prompt": [5], "max_tokens": 9, "temperature": 0, "ignore_eos": True})
    line = r"^drafts    \S+ \(model\), width 3; 6 of 6 accepted in 2 cycles, 4.00 tokens a cycle$"
    assert re.search(line, lockstep("status", "--socket", daemon.socket).stdout, re.MULTILINE)


def test_bench_times_the_cycle(lockstep, serve, worker, chat_model, drafter):
    daemon = serve(chat_model, "--worker", worker, "--draft", drafter)
    flags = ["--connect", daemon.socket, "--repeats=1", "--prompt-tokens=0", "--decode-tokens=20"]
    lockstep("bench", *flags, "--streams=2")
    assert daemon.status()["draft"]["drafted"] == 0, "decoding is timed without drafts"
    report = json.loads(lockstep("bench", *flags, "--depth=70,0", "--json").stdout)
    for figure in report["verify"], report["cycle"]:
        assert (figure["rows"], figure["depth"]) == (16, 70)
        assert figure["decode_steps"] * report["decode"][0]["step_ms"] == pytest.approx(
            figure["step_ms"], 1e-4
        )
    assert [row["wrong_drafts"]["depth"] for row in report["decode"]] == [70, 0]
    assert re.search(r"draft and verify 16 rows +[\d.]+ decode steps", lockstep("bench", *flags).stdout)
