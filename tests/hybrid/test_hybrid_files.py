"""Qwen3.5's files, as they are published and as they should not be. Its logits are among oracle/cases.py."""

import json
from dataclasses import replace

import numpy as np
import pytest

from oracle.cases import CASES, DROP, changed, edit_config
from oracle.logits import run_logits
from support import gguf_writer, tiny_hybrid, tiny_models
from support.daemon import run_program
from support.gguf_writer import Tensor
from support.tiny_drafters import write_drafter

SPEC = replace(CASES["qwen3.5"].spec, layers=2, tokenizer=True)
MIXTURE = CASES["qwen3.5-moe"].spec
IDS = tiny_models.token_ids(12, SPEC.vocab)


@pytest.fixture
def logits(programs, worker):
    return lambda model: run_logits(programs.lockstep, model, IDS, "--worker", worker).tobytes()


def write_multimodal(folder, spec, change=lambda tensors: tensors):
    config, tensors = tiny_hybrid.as_multimodal(tiny_models.config(spec), change(tiny_models.weights(spec)))
    tiny_models.write_folder(folder, spec)
    tiny_models.write_safetensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_gguf(folder, extra=(), **changes):
    keys = {f"qwen35.{key}": value for key, value in changes.items()}
    tensors = tiny_models.gguf_tensors(SPEC) | dict.fromkeys(extra, Tensor("F32", (8,), bytes(32)))
    return gguf_writer.write(folder / "m.gguf", changed(tiny_models.gguf_metadata(SPEC), keys), tensors)


def fuse_experts(tensors):
    fused = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for layer in range(MIXTURE.layers):
        root = f"model.layers.{layer}.mlp.experts"
        for name, parts in ("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"]):
            each = [
                tensors[f"{root}.{i}.{part}_proj.weight"] for i in range(MIXTURE.experts) for part in parts
            ]
            rows, cols = each[0].shape
            data = b"".join(tensor.data for tensor in each)
            fused[f"{root}.{name}"] = Tensor("F32", (MIXTURE.experts, len(parts) * rows, cols), data)
    return fused


@pytest.mark.parametrize("spec", [SPEC, replace(SPEC, tied=True)], ids=["untied", "tied"])
def test_a_multimodal_folder_is_its_text_model(logits, tmp_path, spec):
    assert logits(write_multimodal(tmp_path / "a", spec)) == logits(
        tiny_models.write_folder(tmp_path / "b", spec)
    )


def test_fused_experts(logits, tmp_path):
    fused = write_multimodal(tmp_path / "a", MIXTURE, fuse_experts)
    assert logits(fused) == logits(tiny_models.write_folder(tmp_path / "b", MIXTURE))


def test_the_text_models_end_token_stops_a_reply(serve, tmp_path):
    folder = write_multimodal(tmp_path, SPEC)
    config = json.loads((folder / "config.json").read_text())
    edit_config(folder, {"text_config": config["text_config"] | {"eos_token_id": 77}})
    body = {"prompt": "a", "max_tokens": 3, "logit_bias": {"77": 100}}
    assert (
        serve(folder, "--worker=cpu").call("/v1/completions", body)["choices"][0]["finish_reason"] == "stop"
    )


def test_a_gguf_may_list_its_layers_and_end_with_mtp(logits, tmp_path):
    want = logits(write_gguf(tmp_path))
    keys = {"block_count": 3, "nextn_predict_layers": 1, "full_attention_interval": DROP}
    mtp = ["blk.2.attn_norm.weight", "blk.2.nextn.eh_proj.weight"]
    assert (
        logits(write_gguf(tmp_path, mtp, **keys, **{"attention.recurrent_layers": [True, False, False]}))
        == want
    )


def test_rope_scaling_that_is_added_keeps_the_other_rope_keys(logits, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    want = logits(tiny_models.write_folder(tmp_path, replace(SPEC, rope_scaling=yarn)))
    published = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    }
    changes = {"rope_parameters": published, "rope_theta": DROP, "partial_rotary_factor": DROP}
    assert logits(edit_config(tmp_path, changes)) == want


def test_quantizing_as_it_loads(programs, worker, tmp_path):
    model = tiny_models.write_folder(tmp_path, MIXTURE)
    exact, rough = (
        run_logits(programs.lockstep, model, IDS, "--worker", worker, *x) for x in ([], ["--quant=q8_0"])
    )
    assert 0 < np.std(exact - rough) < 0.06 * exact.std()


def refusal(programs, model, *flags):
    done = run_program(programs.lockstep, "run", model, "a", "--worker=cpu", *flags, status=1)
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"linear_num_key_heads": 4}, "6 value heads cannot share 4 key heads"),
        ({"linear_key_head_dim": 20}, "keys are 20 wide"),
        ({"linear_value_head_dim": 256}, "linear_value_head_dim is 256"),
        ({"linear_conv_kernel_dim": 3}, "conv1d.weight has shape [320, 1, 4]"),
        ({"partial_rotary_factor": 0.1}, "RoPE is to turn 3 elements"),
        ({"partial_rotary_factor": 1e30}, "from 2 to 32"),
        ({"layer_types": ["linear_attention"]}, "1 entries for 2 layers"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, '"sliding_attention" is not supported'),
        ({"layer_types": ["linear_attention"] * 2}, "layers.1.linear_attn.in_proj_qkv.weight is missing"),
        ({"text_config": 3}, "text_config is 3"),
        ({"architectures": ["Qwen3_5ForSequenceClassification"]}, "does not generate text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config(programs, tmp_path, changes, cause):
    assert cause in refusal(programs, edit_config(tiny_models.write_folder(tmp_path, SPEC), changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ssm.state_size": DROP}, "qwen35.ssm.state_size is missing"),
        ({"nextn_predict_layers": 2}, "nextn_predict_layers is 2"),
        ({"attention.recurrent_layers": [True]}, "1 entries for 2 layers"),
        ({"extra": ["blk.2.attn_norm.weight"]}, "blk.2.attn_norm.weight has no place"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_gguf(programs, tmp_path, changes, cause):
    assert cause in refusal(programs, write_gguf(tmp_path, **changes))


def test_it_takes_a_dflash_drafter_but_cannot_be_one(programs, tmp_path):
    model = write_gguf(tmp_path)
    run_program(
        programs.lockstep, "run", model, "a", "--max-tokens=2", "--draft", write_drafter(tmp_path / "d", SPEC)
    )
    assert "a whole qwen35 model cannot be a drafter" in refusal(programs, model, "--draft", model)
