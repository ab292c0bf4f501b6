"""The daemon under load. `python -m serving.load` runs the same for longer, and prints the figures."""

import pytest

from serving import load
from serving.families import published_tokenizer

pytestmark = pytest.mark.slow


def assert_probes_are_quick(result):
    for path in "/health", "/metrics":
        assert result[path]["count"] > 30
        assert result[path]["p99_ms"] < 50, result


def test_256_streams_lose_no_event(programs):
    with load.tiny_daemon(programs) as daemon:
        result = load.many_streams(daemon, 600)
    assert result["whole"] == result["batch"] == load.STREAMS
    assert_probes_are_quick(result)


def test_a_prompt_of_1_mb_stalls_nobody(programs):
    with load.tiny_daemon(programs, tokenizer=published_tokenizer()) as daemon:
        result = load.huge_prompt(daemon, 5)
    assert result["computed"] > 10_000
    assert max(result["first_token_ms"], result["gap_ms"]) < 1000, result
    assert_probes_are_quick(result)


def test_memory_is_flat_over_20000_requests(programs):
    """One leaked allocation of 64 bytes a request would be 640 KB over the second half."""
    with load.tiny_daemon(programs, "--kv-size", "2M") as daemon:
        resident = load.many_requests(daemon, 20_000)
    assert resident[-1] - resident[4] < 600_000, resident


@pytest.mark.parametrize("pattern", ["^.{1,2000}$", "^(\\w+\\s?){1,100}$", "^[^a]{1,2000}$"])
def test_costly_masks_neither_stall_the_loop_nor_change_a_token(programs, pattern):
    schema = {"type": "json_schema", "schema": {"type": "string", "pattern": pattern}}
    body = {"prompt": "a", "max_tokens": 24, "seed": 1, "response_format": schema, "return_token_ids": True}
    with load.tiny_daemon(programs, tokenizer=published_tokenizer()) as daemon:
        wanted = daemon.call("/v1/completions", {**body, "draft_width": 0})["choices"][0]["token_ids"]
        with load.probes(daemon) as latencies:
            crowd = daemon.call(
                "/v1/completions", {**body, "n": 32, "draft_width": 15, "draft_tokens": wanted}
            )
        with daemon.open("POST", "/v1/completions", {**body, "n": 32, "stream": True}) as left:
            left.readline()
    assert crowd["choices"][0]["token_ids"] == wanted
    assert_probes_are_quick(latencies)
