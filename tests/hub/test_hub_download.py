"""What is downloaded, and what happens when the network, the hub or the disk misbehaves."""

import os
import pty
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from hub import mock_hub
from hub.hub_user import NAME, WEIGHTS, checkpoint, contents, ggufs, noise, sharded
from hub.mock_hub import Fault, blob_name
from support.daemon import run_program

UNNEEDED = {
    "README.md": b"hi",
    "pytorch_model.bin": b"1",
    "consolidated.safetensors": b"2",
    "onnx/m.onnx": b"3",
}
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


def partial_weights(user):
    return user.folder / "blobs" / f"{blob_name(WEIGHTS, noise('weights'))}.incomplete"


def wait_for_partial_weights(user, size):
    deadline = time.monotonic() + 60
    while not (partial_weights(user).exists() and partial_weights(user).stat().st_size >= size):
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("files", [checkpoint(), sharded(*SHARDS)], ids=["whole", "sharded"])
def test_only_needed_files_arrive_in_the_cache_layout(user, files):
    commit = user.hub.publish(NAME, files | UNNEEDED | ggufs("m-Q8_0")).commit
    folder = user.pull()
    assert folder == user.folder / "snapshots" / commit
    assert contents(folder) == files
    asked = sorted(request.path.rpartition("/")[2] for request in user.hub.downloads())
    assert asked == sorted(name for name, data in files.items() if data)  # an empty file needs no request
    assert (user.folder / "refs" / "main").read_text() == commit
    for name, data in files.items():
        assert os.readlink(folder / name) == f"../../blobs/{blob_name(name, data)}"


QUANTS = ggufs(
    "m-Q2_K", "m-Q4_K_M", "m-UD-Q4_K_M", "m-UD-Q5_K_XL", "m.q8_0", "m_iq4_xs", "m-BF16", "m-F16",
    "mmproj-m-F16", "Q6_K/m-Q6_K-00001-of-00002", "Q6_K/m-Q6_K-00002-of-00002", "a-Q5_0", "b-Q5_0",
    "odd name #1?é", "mtp-m-Q4_K_M",
)  # fmt: skip


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", ["m-Q4_K_M"]),
        (":mtp-m-Q4_K_M", ["mtp-m-Q4_K_M"]),
        (":q4_k_m", ["m-Q4_K_M"]),
        (":ud-q4_k_m", ["m-UD-Q4_K_M"]),
        (":Q5_K_XL", ["m-UD-Q5_K_XL"]),
        (":Q8_0", ["m.q8_0"]),
        (":IQ4_XS", ["m_iq4_xs"]),
        (":f16", ["m-F16"]),
        (":b-Q5_0", ["b-Q5_0"]),
        (":m-Q2_K.gguf", ["m-Q2_K"]),
        (":odd name #1?é", ["odd name #1?é"]),
        (":Q6_K", ["Q6_K/m-Q6_K-00001-of-00002", "Q6_K/m-Q6_K-00002-of-00002"]),
    ],
)
def test_a_quant_selects_its_files(user, suffix, expected):
    snapshot = user.folder / "snapshots" / user.hub.publish(NAME, QUANTS).commit
    assert user.pull(NAME + suffix) == snapshot / f"{expected[0]}.gguf"
    assert contents(snapshot) == ggufs(*expected)
    assert user.resolve(NAME + suffix, HF_HUB_OFFLINE="1") == snapshot / f"{expected[0]}.gguf"


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        (ggufs("m-Q4_K_M", "m-Q8_0"), ":Q4_K", "no file matches Q4_K; choose from Q4_K_M, Q8_0"),
        (QUANTS, ":Q5_0", "2 files match Q5_0; choose from a-Q5_0, b-Q5_0"),
        (ggufs("one", "two"), "", "choose from one, two"),
        (ggufs(*(f"{'long' * 10}{i}" for i in range(20))), "", " and 13 more"),
        (ggufs("m-Q8_0-00001-of-00003", "m-Q8_0-00003-of-00003"), "", "shard 2 of m-Q8_0 is missing"),
        (checkpoint(), ":q8_0", "leave out :q8_0, and use --quant"),
        (UNNEEDED, "", "neither GGUF files nor"),
    ],
)
def test_without_a_match_nothing_is_downloaded(user, files, suffix, message):
    user.hub.publish(NAME, files)
    assert message in user.error("pull", NAME + suffix)
    assert not user.hub.downloads()
    assert not user.cache.exists()


def test_a_shard_that_the_hub_lacks_is_named(user):
    files = sharded(*SHARDS)
    del files[SHARDS[1]]
    user.hub.publish(NAME, files)
    assert f"{SHARDS[1]}, which is missing" in user.error()
    assert not user.hub.downloads(".safetensors")


def test_broken_connections_resume_for_as_long_as_they_deliver(user):
    user.hub.publish(NAME, checkpoint())
    user.hub.faults[WEIGHTS] = [Fault(cut_after=1000) for _ in range(6)]
    assert contents(user.pull()) == checkpoint()
    assert [r.range for r in user.hub.downloads(WEIGHTS)] == [None, *(f"bytes={n}000-" for n in range(1, 7))]


@pytest.mark.parametrize(
    "faults",
    [
        [Fault(status=503), Fault(status=429)],
        [Fault(cut_after=1000), Fault(ignore_range=True)],
        [Fault(cut_after=1000, resume=threading.Event())],
    ],
    ids=["busy", "no ranges", "stalled"],
)
def test_passing_faults_are_retried(user, faults):
    user.hub.publish(NAME, checkpoint())
    user.hub.faults[WEIGHTS] = list(faults)
    done = user.run("pull", NAME, HF_HUB_DOWNLOAD_TIMEOUT="2" if faults[0].resume else "60")
    assert "trying again" in done.stderr
    assert contents(Path(done.stdout)) == checkpoint()


def test_retry_after_is_obeyed_and_retries_end(user):
    user.hub.publish(NAME, checkpoint())
    user.hub.faults[WEIGHTS] = [Fault(status=429, headers={"Retry-After": "1"})] + [Fault(status=500)] * 9
    lines = user.run("pull", NAME, status=1).stderr.splitlines()
    assert any(line.endswith("HTTP 429; trying again in 1 s") for line in lines)
    assert lines[-1] == f"{NAME}: {WEIGHTS}: {user.hub.storage.url} answered HTTP 500"
    assert len(user.hub.downloads(WEIGHTS)) == 5


def test_a_killed_download_resumes(user):
    user.hub.publish(NAME, checkpoint())
    user.hub.faults[WEIGHTS] = [Fault(cut_after=30_000, resume=threading.Event())]
    with user.start("pull", NAME) as first:
        wait_for_partial_weights(user, 30_000)
        first.kill()
    assert user.listed() == {}
    assert contents(user.resolve()) == checkpoint()
    assert [r.range for r in user.hub.downloads(WEIGHTS)] == [None, "bytes=30000-"]


@pytest.mark.parametrize(
    ("left", "ranges"),
    [(noise("weights"), []), (b"damaged", ["bytes=7-", None]), (noise("weights") + b"more", [None])],
    ids=["complete", "damaged", "too long"],
)
def test_an_earlier_part_is_verified(user, left, ranges):
    user.hub.publish(NAME, checkpoint())
    partial_weights(user).parent.mkdir(parents=True)
    partial_weights(user).write_bytes(left)
    assert contents(user.pull()) == checkpoint()
    assert [r.range for r in user.hub.downloads(WEIGHTS)] == ranges


@pytest.mark.parametrize(
    ("name", "faults", "message"),
    [
        (WEIGHTS, [Fault(contents=noise("other"))], "SHA-256 is not the hub's"),
        ("tokenizer_config.json", [Fault(contents=b"[]")], "SHA-1 is not the hub's"),
        (WEIGHTS, [Fault(contents=noise("weights")[:500])], "sent 500 of its 100000 bytes"),
        (WEIGHTS, [Fault(contents=noise("weights") + b"x")], "more than its 100000 bytes"),
        (WEIGHTS, [Fault(cut_after=9), Fault(headers={"Content-Range": "bytes 0-5/6"})], "from byte 9"),
        (WEIGHTS, [Fault(status=302, headers={"Location": "?again"})] * 20, "redirects more than 10 times"),
        (WEIGHTS, [Fault(status=403)], "answered HTTP 403"),
    ],
)
def test_wrong_contents_never_enter_the_cache(user, name, faults, message):
    user.hub.publish(NAME, checkpoint())
    user.hub.faults[name] = list(faults)
    error = user.error()
    assert name in error and message in error
    assert not (user.folder / "blobs" / blob_name(name, checkpoint()[name])).exists()
    assert user.listed() == {}
    user.hub.faults.clear()
    assert contents(user.pull()) == checkpoint()


def test_pull_repairs_a_damaged_blob_and_fetches_nothing_else(user):
    user.hub.publish(NAME, checkpoint())
    (user.pull() / WEIGHTS).write_bytes(noise("rot"))
    user.hub.requests.clear()
    assert contents(user.pull()) == checkpoint()
    assert len(user.hub.downloads()) == 1


def test_two_pulls_download_once(user):
    user.hub.publish(NAME, checkpoint())
    resume = threading.Event()
    user.hub.faults[WEIGHTS] = [Fault(cut_after=1000, resume=resume)]
    with user.start("pull", NAME) as first:
        wait_for_partial_weights(user, 1000)
        with user.start("pull", NAME) as second:
            assert any("waiting for another download" in line for line in second.stderr)
            resume.set()
            assert first.communicate()[0] == second.communicate()[0]
    assert (first.returncode, second.returncode) == (0, 0)
    assert len(user.hub.downloads(WEIGHTS)) == 1


def test_progress_redraws_only_on_a_terminal(user):
    user.hub.publish(NAME, checkpoint())
    log = user.run("pull", NAME).stderr
    assert f"fetching the weights of {NAME} (100.0 kB)\n" in log
    assert "\r" not in log and "\x1b" not in log

    shutil.rmtree(user.cache)
    resume = threading.Event()
    user.hub.faults[WEIGHTS] = [Fault(cut_after=1000, resume=resume)]
    screen, terminal = pty.openpty()
    with user.start("pull", NAME, stderr=terminal, TERM="xterm") as process:
        wait_for_partial_weights(user, 1000)
        time.sleep(0.2)  # at least one redraw interval
        resume.set()
        process.wait()
    os.write(terminal, b"END")
    shown = b""
    while not shown.endswith(b"END"):
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"\rdownloading model.safetensors: 100% of 100.0 kB" in shown


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_and_not_to_its_storage(user, source):
    user.hub.publish(NAME, checkpoint()).token = "hf_test"
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_test\r\n" if source == "file" else b"hf_old")
    user.pull(HF_TOKEN="hf_test\n" if source == "variable" else "")
    sent = {(r.host, r.token) for r in user.hub.requests}
    assert sent == {(user.hub.front.url, "hf_test"), (user.hub.storage.url, None)}


@pytest.mark.parametrize(
    ("name", "gated", "token", "message"),
    [
        ("owner/typo", False, "", "or private (HTTP 401); check the spelling, or set HF_TOKEN"),
        ("owner/typo", False, "hf_test", "(HTTP 404); check the spelling"),
        (NAME, False, "hf_wrong", "refuses access with the token in HF_TOKEN (HTTP 401)"),
        (NAME, True, "", "gated (HTTP 401): accept its terms"),
        (NAME, True, "hf_wrong", "gated (HTTP 403): accept its terms"),
        (NAME, False, "hf_a\r\nX-Other: b", "the token in HF_TOKEN holds a space or a special character"),
    ],
)
def test_refusals_say_what_to_do(user, name, gated, token, message):
    repository = user.hub.publish(NAME, checkpoint())
    repository.token, repository.gated = "hf_test", gated
    error = user.error("pull", name, HF_TOKEN=token)
    assert error.startswith(f"{name}: ") and message in error
    assert "hf_" not in error


def test_an_unreachable_or_false_hub_gets_one_line(user):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        (line,) = user.run("pull", NAME, status=1, HF_ENDPOINT=url).stderr.splitlines()
    assert line.startswith(f"{NAME}: cannot reach {url}")
    assert "HF_ENDPOINT must start with" in user.error(HF_ENDPOINT="127.0.0.1")
    user.hub.page = b"<html>Please log in</html>"
    assert "not JSON" in user.error()


@pytest.mark.parametrize("name", ["../../../x.gguf", "/x.gguf", "a/../../x.gguf", "a//x.gguf", "a\nb.gguf"])
def test_names_that_leave_the_cache_are_refused(user, name):
    user.hub.publish(NAME, {name: b"data"})
    assert "unsafe file name" in user.error()
    assert contents(user.home) == {}


def test_hashes_and_commits_cannot_name_paths(user):
    repository = user.hub.publish(NAME, ggufs("m"))
    repository.tree[-1]["lfs"]["oid"] = "../" * 13 + "x"
    assert "no valid hash for m.gguf" in user.error()
    repository.tree[-1]["lfs"]["oid"] = "*" * 64
    assert "gated" in user.error()
    repository.commit = "../" * 13 + "x"
    assert "no valid commit" in user.error()
    assert contents(user.home) == {}


def test_a_model_larger_than_the_disk_is_refused_at_once(user):
    user.hub.publish(NAME, ggufs("m")).tree[-1]["lfs"]["size"] = 70 * 10**12
    assert f"needs 70.0 TB, but the disk of {user.folder} has" in user.error()
    assert not user.hub.downloads()


def test_a_failed_write_names_the_file_and_keeps_what_arrived(user):
    user.hub.publish(NAME, checkpoint())
    limited = f'trap "" XFSZ; ulimit -f 40; exec "$0" pull {NAME}'
    done = run_program(Path("bash"), "-c", limited, user.tool, status=1, env=user.env())
    assert f"cannot write {partial_weights(user)}" in done.stderr
    assert contents(user.pull()) == checkpoint()
    assert user.hub.downloads(WEIGHTS)[-1].range == "bytes=40960-"


@pytest.mark.skipif(not shutil.which("openssl"), reason="no openssl command to make a certificate")
def test_https_needs_a_trusted_certificate_and_never_falls_back_to_http(user):
    key, certificate = user.home / "key.pem", user.home / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with mock_hub.running(tls) as hub:
        hub.publish(NAME, checkpoint())
        assert "cannot trust" in user.error(HF_ENDPOINT=hub.front.url)
        for variable in ("CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
            error = user.error(HF_ENDPOINT=hub.front.url, **{variable: str(certificate)})
            assert error.endswith(f"{WEIGHTS}: {hub.front.url} points to an address that is not https")
        assert not hub.downloads(WEIGHTS)


def hub_library(user, code):
    pytest.importorskip("huggingface_hub")
    program = f"from huggingface_hub import *; name = {NAME!r}; {code}"
    env = user.env(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_XET="1")
    return run_program(Path(sys.executable), "-c", program, env=env).stdout.strip()


@pytest.mark.slow
def test_the_hubs_library_reuses_our_files(user):
    user.hub.publish(NAME, checkpoint())
    folder = user.pull()
    user.hub.requests.clear()
    code = "assert not scan_cache_dir().warnings; print(hf_hub_download(name, 'model.safetensors'))"
    assert hub_library(user, code) == str(folder / WEIGHTS)
    assert not user.hub.downloads()


@pytest.mark.slow
def test_we_reuse_the_librarys_files_and_add_the_tokenizer(user):
    user.hub.publish(NAME, checkpoint())
    hub_library(user, "[hf_hub_download(name, file) for file in ('config.json', 'model.safetensors')]")
    user.hub.requests.clear()
    assert contents(user.resolve()) == checkpoint()
    assert not user.hub.downloads(WEIGHTS)
