"""What the loader reports about a model, seen through model_probe."""

import json
import os
import shutil
import struct

import pytest

from oracle.cases import edit_config
from support import gguf_writer, random_gguf, tiny_models
from support.gguf_writer import Typed
from support.tiny_models import Spec

SMALL = Spec(layers=1, hidden=32, ffn=32, heads=2, kv_heads=1, vocab=262, tokenizer=True)


@pytest.fixture
def folder(tmp_path):
    return tiny_models.write_folder(tmp_path / "tiny", SMALL)


def has(description, **wanted):
    assert {key: description[key] for key in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize(("file_type", "commonest"), [("Q4_K_M", "Q4_K"), ("BF16", "BF16")])
def test_sizes_equal_the_writers(probe, tmp_path, file_type, commonest):
    counts = random_gguf.write(tmp_path / "random.gguf", "tiny", file_type, threads=1)
    has(
        probe("describe", tmp_path / "random.gguf"),
        family="qwen3",
        weight_type=commonest,
        parameters=counts["params"],
        bytes_per_token=counts["weight_bytes_per_token"],
        page_bytes=8 * 2 * 2 * 64 * 128 * 2,
        has_tokenizer=False,
    )


def test_quant_is_part_of_the_description(probe, folder):
    has(probe("describe", folder, "q4_0"), weight_type="Q4_0")
    assert "q8_0 and q4_0" in probe("describe", folder, "q4_k", status=1)["error"]


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}, 40960),
        ({"rope_type": "yarn", "factor": 1e30}, 2**24),
        ({"rope_type": "linear", "factor": 4.0}, 40960),
    ],
)
def test_context(probe, tmp_path, scaling, context):
    spec = Spec("qwen3", context=40960, rope_scaling=scaling)
    has(probe("describe", tiny_models.write_folder(tmp_path, spec)), context=context)
    has(probe("describe", tiny_models.write_gguf(tmp_path / "m.gguf", spec)), context=context)


def test_names(probe, folder, tmp_path):
    has(probe("describe", f"{folder}/./"), name="tiny")
    cached = shutil.copytree(folder, tmp_path / "models--an-owner--A-Model" / "snapshots" / "12ab")
    has(probe("describe", cached), name="an-owner/A-Model")
    has(probe("describe", tiny_models.write_gguf(tmp_path / "a.Q8_0.gguf", SMALL, shards=2)), name="a.Q8_0")


def test_a_gguf_is_found_among_other_files(probe, folder):
    (folder / "model.safetensors").unlink()
    tiny_models.write_gguf(folder / "blob", SMALL)
    (folder / "linked.gguf").symlink_to("blob")
    for clutter in ("mmproj-f16.gguf", "._linked.gguf", "other.gguf.part"):
        (folder / clutter).write_bytes(b"?")
    has(probe("describe", folder), name="linked")


def test_json_as_python_and_windows_write_it(probe, folder):
    want = probe("describe", folder)
    unused = {"limit": float("inf"), "low": [float("-inf"), float("nan")], "big": 10**30, "text": '\\" NaN'}
    edit_config(folder, {**unused, "hidden_size": 32.0, "quantization_config": None})
    for name in ("config.json", "generation_config.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=2)
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert probe("describe", folder) == want


def test_a_folders_text_settings(probe, folder):
    has(probe("describe", folder), tokenizer_json=(folder / "tokenizer.json").read_text(), temperature=None)
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
    generation = {**sampling, "do_sample": True, "eos_token_id": [7, 2, 0, 9999, -1]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    description = probe("describe", folder)
    has(description, **sampling, do_sample=1)
    assert description["stop_ids"] == [2, 7, 0]


def test_a_huge_list_of_stop_ids_takes_linear_time(probe, tmp_path):
    ids = list(reversed(range(1 << 18)))
    spec = Spec(layers=1, hidden=2, ffn=2, heads=1, kv_heads=1, head_dim=2, vocab=len(ids), tied=True)
    edit_config(tiny_models.write_folder(tmp_path, spec), {"eos_token_id": ids + ids})
    before = os.times().children_user
    assert probe("describe", tmp_path)["stop_ids"] == ids
    assert os.times().children_user - before < 10


def test_where_templates_come_from(probe, folder):
    def templates():
        description = probe("describe", folder)
        return description["chat_template"], description["tool_use_template"]

    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert templates() == (tiny_models.CHAT_TEMPLATE, None)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": None}))
    assert templates() == ("json", None)
    named = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert templates() == ("default", "tool_use")
    (folder / "chat_template.jinja").write_text("file", encoding="utf-8-sig")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert templates() == ("file", "tools")


def test_a_ggufs_text_settings(probe, tmp_path):
    metadata = {
        **tiny_models.gguf_metadata(SMALL),
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": Typed("i", -1),
        "general.sampling.penalty_repeat": Typed("d", 1.05),
        "tokenizer.chat_template.tool_use": "long " * 20000,
        "tokenizer.ggml.bos_token_id": 2**32 - 1,
        "tokenizer.ggml.scores": [-float(i) for i in range(SMALL.vocab)],
        "tokenizer.ggml.merges": ["", "a\0b", *(f"{i} é" for i in range(9000))],
        "llama.context_length": Typed("Q", 777),
        "unused.numbers": Typed("h", []),
    }
    got = probe("describe", gguf_writer.write(tmp_path / "m.gguf", metadata, tiny_models.gguf_tensors(SMALL)))
    has(got, temperature=0.7, top_k=0, repetition_penalty=1.05, top_p=None, context=777)
    has(got, pre="gpt-2", bos_id=None, eos_id=2, add_bos=0, chat_template=tiny_models.CHAT_TEMPLATE)
    for key in ("tokens", "merges", "scores"):
        assert got[key] == metadata[f"tokenizer.ggml.{key}"]
    assert got["token_types"] == metadata["tokenizer.ggml.token_type"].value
    assert got["tool_use_template"] == metadata["tokenizer.chat_template.tool_use"]


def test_progress_cancelling_and_a_file_cut_while_it_loads(probe, tmp_path):
    file = tiny_models.write_gguf(tmp_path / "m.gguf", SMALL)
    total = sum(len(tensor.data) for tensor in tiny_models.gguf_tensors(SMALL).values())
    done, totals = zip(*probe("load", file)["reports"], strict=True)
    assert list(done) == sorted(set(done))
    assert set(totals) == {done[-1]} == {total}
    assert "cancelled" in probe("cancel", file, status=1)["error"]
    error = probe("cut", file, status=1)["error"]
    assert str(file) in error
    assert "truncated after it was opened" in error


def test_a_file_that_changes_while_it_loads(probe, tmp_path):
    file = tiny_models.write_gguf(tmp_path / "m.gguf", SMALL)
    assert probe("touch", file, status=1)["error"] == f"{file} changed while the model was loading"


@pytest.mark.parametrize("tied", [False, True])
def test_a_range_reads_only_its_weights(probe, tmp_path, tied):
    spec = Spec(layers=3, tied=tied)
    file = tiny_models.write_gguf(tmp_path / "m.gguf", spec)
    sizes = {name: len(tensor.data) for name, tensor in tiny_models.gguf_tensors(spec).items()}
    head = "token_embd." if tied else "output."
    for first, count, prefixes in (
        (0, 1, ("token_embd.", "blk.0.")),
        (1, 1, ("blk.1.",)),
        (1, 2, ("blk.1.", "blk.2.", "output_norm.", head)),
        (0, 3, ("",)),
    ):
        total = sum(size for name, size in sizes.items() if name.startswith(prefixes))
        assert probe("load", file, first, count, 1)["reports"][-1] == [total, total]
    assert probe("load", file, 0, 0, 1)["reports"] == []
    assert "m has 3" in probe("load", file, 2, 2, 1, status=1)["error"]


def test_the_loaded_digest_covers_what_was_read_on_any_number_of_threads(probe, tmp_path):
    spec = Spec(vocab=5000)  # enough rows to share out
    metadata, tensors = tiny_models.gguf_metadata(spec), tiny_models.gguf_tensors(spec)

    def digests(threads=1):
        file = gguf_writer.write(tmp_path / "m.gguf", metadata, tensors)
        return [probe("load", file, layer, 1, threads)["loaded"] for layer in range(2)]

    def swap_halves(name):
        data = tensors[name].data
        tensors[name] = tensors[name]._replace(data=data[len(data) // 2 :] + data[: len(data) // 2])

    before = digests()
    assert digests(threads=3) == digests(threads=7) == before
    for name, layer in (("token_embd.weight", 0), ("blk.1.attn_q.weight", 1), ("blk.0.ffn_norm.weight", 0)):
        swap_halves(name)
        after = digests()
        assert [a != b for a, b in zip(after, before, strict=True)] == [layer == 0, layer == 1], name
        before = after


def test_no_damaged_header_byte_crashes_the_reader(probe, folder, tmp_path):
    file = tiny_models.write_gguf(tmp_path / "m.gguf", SMALL)
    head, _ = gguf_writer.header(tiny_models.gguf_metadata(SMALL), tiny_models.gguf_tensors(SMALL))
    weights, config = folder / "model.safetensors", folder / "config.json"
    for model, damaged, size in (
        (file, file, len(head)),
        (folder, weights, 8 + struct.unpack_from("<Q", weights.read_bytes())[0]),
        (folder, config, config.stat().st_size),
    ):
        outcome = probe("damage", model, damaged, size)
        assert outcome["unclear"] == []
        assert outcome["opened"] + outcome["refused"] == 2 * size
        assert outcome["refused"] > size / 2
