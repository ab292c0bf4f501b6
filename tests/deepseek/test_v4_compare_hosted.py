"""The command that checks a real checkpoint, on a random one whose own replies stand in for the hosted."""

import json
import sys
from pathlib import Path

from oracle import compare_hosted
from support import tiny_v4
from support.daemon import run_program


def test_it_passes_equal_replies_and_names_each_difference(programs, serve, tmp_path):
    model = tiny_v4.write_gguf(tmp_path / "m.gguf", tiny_v4.Spec(ratios=(4,), hash_layers=0, tokenizer=True))
    case = {"name": "sky", "prompt": "Why is the sky blue?", "reply": [None] * 3}
    reply = serve(model, "--worker=cpu").call("/v1/chat/completions", compare_hosted.chat_request(case))
    rows, length = reply["choices"][0]["logprobs"]["content"], reply["usage"]["prompt_tokens"]
    tokens = [row["token"] for row in rows]
    case |= {"reply": tokens, "prompt_tokens": length}
    rival = next(top["token"] for top in rows[2]["top_logprobs"] if top["token"] != tokens[2])

    def check(status, *changes):
        (tmp_path / "cases.json").write_text(json.dumps({"cases": [case | change for change in changes]}))
        flags = ["--recorded", tmp_path / "cases.json", "--build-dir", programs.build_dir, "--worker", "cpu"]
        done = run_program(Path(sys.executable), compare_hosted.__file__, model, *flags, status=status)
        return done.stdout.splitlines()

    assert check(0, {}) == [f"equal      sky: {''.join(tokens)!r}"]
    near, far, longer, equal = check(
        1, {"reply": [*tokens[:2], rival]}, {"reply": ["no such token"]}, {"prompt_tokens": 3}, {}
    )
    assert near.startswith("DIFFERENT  sky: token 2 is") and near.endswith("lower in logprob")
    assert far.startswith("DIFFERENT  sky: token 0 is") and far.endswith("not among the likeliest 20")
    assert longer == f"DIFFERENT  sky: the prompt has {length} tokens, not 3"
    assert equal.startswith("equal")
    [refused] = check(1, {"prompt": "sky? " * 1000})
    assert refused.startswith("DIFFERENT  sky: the request was refused: the maximum context length")
