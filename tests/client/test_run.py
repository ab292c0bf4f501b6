"""lockstep run with a prompt."""

import subprocess

import pytest

from support.mock_daemon import DONE, STATUS, Reply, event, mock_daemon
from support.scripted_model import update_files
from support.tiny_models import Spec, write_folder, write_gguf

SHORT = ("--max-tokens", "9", "--temperature", "0")
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
CAUTIOUS = {"temperature": 0.3, "top_p": 0.9, "repetition_penalty": 1.05}


def as_printed(text):
    return text if text.endswith("\n") else text + "\n"


def test_the_answer_is_the_chat_routes(lockstep, chat_model, running):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "héllo"}]
    body = {"messages": messages, "max_tokens": 9, "temperature": 0.9, "top_k": 50, "seed": 3}
    wanted = running.call("/v1/chat/completions", body)["choices"][0]["message"]["content"]
    flags = ["--system", "Be brief", "--max-tokens=9", "--temperature=0.9", "--top-k=50", "--seed=3"]
    private = lockstep("run", chat_model, "héllo", "--worker", "cpu", *flags)
    assert private.stdout == as_printed(wanted)
    assert private.stderr == "lockstep: the answer was cut short by --max-tokens 9\n"
    assert lockstep("run", "--connect", running.socket, "héllo", *flags).stdout == private.stdout


def test_a_model_beside_connect_is_pointed_out(lockstep, chat_model, running):
    done = lockstep("run", chat_model, "--connect", running.socket, *SHORT, input="not read")
    assert f"warning: --connect stands in place of the model, so '{chat_model}' is the prompt" in done.stderr


def sent_body(lockstep, *args, sampling=None, **options):
    bodies = []
    status = STATUS | {"model": STATUS["model"] | {"sampling": sampling}}

    def answer(_, body):
        bodies.append(body)
        return Reply([event("ok", "stop"), DONE])

    with mock_daemon(answer, lambda: status) as socket:
        done = lockstep("run", "--connect", socket, *args, **options)
    assert (done.stdout, done.stderr) == ("ok\n", "")
    return bodies[0]


def test_only_the_flags_given_are_sent(lockstep):
    assert not {"temperature", "top_k", "top_p", "min_p", "seed", "chat_template_kwargs"} & set(
        sent_body(lockstep, "hi")
    )
    body = sent_body(lockstep, "hi", "--top-p=0.5", "--min-p=0", "--top-k=0", "--seed=0", "--think=off")
    assert (body["top_p"], body["min_p"], body["top_k"], body["seed"]) == (0.5, 0, 0, 0)
    assert body["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("stated", "flags", "sent"),
    [
        ({}, [], CAUTIOUS),
        ({}, ["--seed=1", "--max-tokens=5"], CAUTIOUS),
        *(({}, [f"--{key.replace('_', '-')}=0"], {key: 0}) for key in NEUTRAL if key != "repetition_penalty"),
        *(({key: value + 1}, [], {}) for key, value in NEUTRAL.items()),
    ],
)
def test_sampling_is_cautious_only_if_nobody_chose(lockstep, stated, flags, sent):
    body = sent_body(lockstep, "hi", *flags, sampling=NEUTRAL | stated)
    assert {key: body[key] for key in NEUTRAL if key in body} == sent


def test_a_model_without_sampling_defaults_is_run_cautiously(lockstep, running):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 30, "seed": 3}
    plain, cautious = (
        running.call("/v1/chat/completions", body | fields)["choices"][0]["message"]["content"]
        for fields in ({}, CAUTIOUS)
    )
    done = lockstep("run", "--connect", running.socket, "hi", "--max-tokens=30", "--seed=3")
    assert done.stdout == as_printed(cautious) != as_printed(plain)


@pytest.mark.parametrize(
    ("piped", "prompt"),
    [
        ("hi\n", "hi"),
        ("\ufeffa\r\nb\r\n", "a\r\nb"),
        (" a\0b\n\n", " a\0b\n"),
        ("x" * 300_000, "x" * 300_000),
    ],
    ids=["echo", "notepad", "nul", "long"],
)
def test_a_prompt_from_a_pipe(lockstep, piped, prompt):
    assert sent_body(lockstep, input=piped)["messages"] == [{"role": "user", "content": prompt}]


@pytest.mark.parametrize(
    ("piped", "cause"), [(b"", "empty"), (b"\n", "empty"), (b"caf\xe9!", "byte 0xE9 at offset 3")]
)
def test_a_bad_prompt_is_refused(lockstep, chat_model, piped, cause):
    [line] = lockstep("run", chat_model, input=piped, status=1).stderr.splitlines()
    assert cause in line


def test_the_context_cuts_an_answer_or_refuses_a_prompt(lockstep, chat_model):
    cut = lockstep("run", chat_model, "hi", "--ctx", "24", "--max-tokens", "500", "--temperature", "0")
    assert cut.stdout
    assert cut.stderr == "lockstep: warning: the answer was cut short: the context of 24 tokens is full\n"
    refused = lockstep("run", chat_model, "Z" * 100, "--ctx", "24", status=1)
    [line] = refused.stderr.splitlines()
    assert refused.stdout == "" and "24" in line


def test_a_model_without_a_template_continues_the_prompt(lockstep, serve, tmp_path):
    model = update_files(
        write_folder(tmp_path, Spec(tokenizer=True)), tokenizer_config={"chat_template": None}
    )
    daemon = serve(model)
    wanted = daemon.call("/v1/completions", {"prompt": "once", "max_tokens": 9, "temperature": 0})
    done = lockstep("run", "--connect", daemon.socket, "once", *SHORT)
    assert done.stdout == as_printed(wanted["choices"][0]["text"])
    assert "no chat template" in done.stderr
    assert "--system" in lockstep("run", "--connect", daemon.socket, "a", "--system", "b", status=1).stderr


def test_a_model_without_a_tokenizer_is_named(lockstep, tmp_path):
    write_gguf(tmp_path / "ids.gguf", Spec())
    [line] = lockstep("run", "ids.gguf", "hi", cwd=tmp_path, status=1).stderr.splitlines()
    assert line.startswith("lockstep: error: ids.gguf has no tokenizer")


def test_events_may_be_split_anywhere_and_a_pipe_gets_their_bytes(lockstep):
    stream = b": keep-alive\r\n\r\n" + event("é\x1b[2J") + event("\0😀\n", "stop") + DONE
    with mock_daemon(lambda *_: Reply(bytes([byte]) for byte in stream)) as socket:
        assert lockstep("run", "--connect", socket, "hi").stdout == "é\x1b[2J\0😀\n"


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (b"", "ended before the answer did"),
        (b"data: {oops\n\n", "not JSON"),
        (
            b'data: {"error": {"message": "the device\\nfailed", "code": "internal_error"}}\n\n',
            "device failed",
        ),
    ],
)
def test_a_broken_stream_fails(lockstep, ending, cause):
    with mock_daemon(lambda *_: Reply([event("so far"), ending])) as socket:
        done = lockstep("run", "--connect", socket, "hi", status=1)
    [line] = done.stderr.splitlines()
    assert done.stdout == "so far\n" and cause in line


def test_a_full_disk_fails(programs, running):
    with open("/dev/full", "wb") as full:
        command = [programs.lockstep, "run", "--connect", running.socket, "hi", *SHORT]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr == "lockstep: error: cannot write to standard output: No space left on device\n"
