"""Checks a real DeepSeek V4 Flash against recorded greedy replies of DeepSeek's hosted one.

The exit status is 1 if a token or a prompt's length differs. Other flags, such as --worker, go to the daemon.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from support.daemon import Daemon, Programs

RECORDED = Path(__file__).with_name("hosted_flash.json")


def chat_request(case: Any) -> dict[str, Any]:
    return {
        "messages": [{"role": "user", "content": case["prompt"]}],
        "chat_template_kwargs": {"enable_thinking": False},
        "temperature": 0,
        "max_tokens": len(case["reply"]),
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
    }


def first_difference(daemon: Daemon, case: Any) -> str | None:
    reply = daemon.post("/v1/chat/completions", chat_request(case)).json()
    if "error" in reply:
        return f"the request was refused: {reply['error']['message']}"
    if (length := reply["usage"]["prompt_tokens"]) != case["prompt_tokens"]:
        return f"the prompt has {length} tokens, not {case['prompt_tokens']}"
    rows = reply["choices"][0]["logprobs"]["content"]
    for index, (row, want) in enumerate(zip(rows, case["reply"], strict=True)):
        if row["token"] != want:
            gaps = [row["logprob"] - top["logprob"] for top in row["top_logprobs"] if top["token"] == want]
            place = f"is {gaps[0]:.2f} lower in logprob" if gaps else "is not among the likeliest 20"
            return f"token {index} is {row['token']!r}, and {want!r} {place}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--recorded", type=Path, default=RECORDED, help="replies in the form of the default")
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).resolve().parents[2] / "build")
    args, flags = parser.parse_known_args()
    cases, n_different = json.loads(args.recorded.read_bytes())["cases"], 0
    context = max(case["prompt_tokens"] for case in cases) + 256
    with Daemon(Programs(args.build_dir), args.model, "--ctx", context, *flags, wait=False) as daemon:
        daemon.wait_until_ready(seconds=24 * 3600)  # It may have to download the model.
        for case in cases:
            difference = first_difference(daemon, case)
            n_different += difference is not None
            said = difference or repr("".join(case["reply"]))
            print(f"{'DIFFERENT' if difference else 'equal':10} {case['name']}: {said}", flush=True)
    sys.exit(n_different > 0)


if __name__ == "__main__":
    main()
