"""The drafters that load, and the one line that refuses each of the others."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

from oracle.cases import DROP, changed, edit_config
from support import gguf_writer, tiny_drafters, tiny_models
from support.gguf_writer import Tensor, Typed
from support.tiny_drafters import FORMS, DraftSpec, write_drafter
from support.tiny_models import Spec, write_folder, write_gguf
from worker.worker_rig import Job, Rig, WorkerError, page_bytes

TARGET = Spec("qwen3", layers=6, tokenizer=True)
DRAFT = DraftSpec()
JOB = Job(0, tiny_models.token_ids(20, TARGET.vocab), [0], drafter_reads=True, n_wanted=15)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 2097259104\n"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("files") / "target", TARGET)


@pytest.fixture
def start(programs, tmp_path, target):
    with Rig(programs, tmp_path) as rig:

        def run(drafter, spec=DRAFT, model=target, quant=""):
            stage = rig.start("cpu", rig.arena(1, page_bytes(TARGET, spec)))
            return stage.open(model, draft=drafter, quant=quant).load(has_drafter=True)

        yield run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "drafter"


@pytest.fixture
def refused(start, path):
    def check(*causes, **options):
        with pytest.raises(WorkerError) as caught:
            start(path, **options)
        line = str(caught.value)
        assert str(path) in line and "\n" not in line
        for cause in causes:
            assert cause in line.replace(str(path), "")

    return check


def write_changed(path, form, settings=(), tensors=(), draft=DRAFT):
    weights = changed(tiny_drafters.tensors(TARGET, draft, form), tensors)
    if form != "folder":
        metadata = changed(tiny_drafters.gguf_metadata(TARGET, draft, form), settings)
        return gguf_writer.write(path, metadata, weights)
    edit_config(write_drafter(path, TARGET, draft), dict(settings))
    tiny_models.write_safetensors(path / "model.safetensors", weights)
    return path


def zeros(*shape):
    return Tensor("F32", shape, bytes(4 * int(np.prod(shape))))


def test_the_ways_to_write_a_drafters_config_give_the_same_bits(start, path):
    want = start(write_drafter(path, TARGET)).run([JOB]).draft_logits
    own = {"mask_token_id": TARGET.vocab - 1}
    published = {
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "attention_dropout": 0.0,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "dtype": "bfloat16",
        "dflash_config": own | {"target_layer_ids": [1, 3]},
        "rope_theta": 50000,
        "transformers_version": "4.57.3",
        "use_cache": True,
    }
    for settings in (
        published,
        {"torch_dtype": "bfloat16", "eos_token_id": [0, 2], "tie_word_embeddings": True},
        dict.fromkeys(["layer_types", "rope_scaling", "sliding_window", "use_sliding_window"], DROP),
        {"rope_theta": DROP, "rope_parameters": {"rope_type": "default", "rope_theta": 50000}},
        {"block_size": DROP, "dflash_config": own | {"block_size": 16}, "is_causal": False},
        {"sliding_window": 8, "use_sliding_window": True},  # which no layer has
    ):
        assert start(write_changed(path, "folder", settings)).run([JOB]).draft_logits == want, settings


@pytest.mark.parametrize(("depth", "layers", "taps"), [(6, 1, (3,)), (7, 3, (1, 2, 4)), (9, 3, (1, 4, 6))])
def test_default_taps_round_halves_to_even(programs, tmp_path, depth, layers, taps):
    spec, draft = Spec(layers=depth), DraftSpec(layers=layers)
    model = write_gguf(tmp_path / "target.gguf", spec)
    with Rig(programs, tmp_path) as rig:
        defaulted, stated = (
            rig.start("cpu", rig.arena(1, page_bytes(spec, draft)))
            .open(
                model, draft=write_drafter(tmp_path / "drafter", spec, replace(draft, target_layer_ids=ids))
            )
            .load(has_drafter=True)
            .run([JOB])
            for ids in (None, taps)
        )
    assert defaulted.draft_logits == stated.draft_logits


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
@pytest.mark.parametrize("kind", ["dflash", "model"])
def test_quant_applies_to_the_drafter(start, tmp_path, kind, quant):
    def quantized(tensor):
        if len(tensor.shape) == 1:
            return tensor
        values = np.frombuffer(tensor.data, np.float32).reshape(tensor.shape)
        blocks = gguf.quantize(values, gguf.GGMLQuantizationType[quant.upper()])
        return Tensor(quant.upper(), tensor.shape, blocks.tobytes())

    if kind == "dflash":
        spec, metadata = DRAFT, tiny_drafters.gguf_metadata(TARGET, DRAFT)
        tensors = tiny_drafters.tensors(TARGET, DRAFT, "gguf")
    else:
        spec = replace(TARGET, layers=1)
        metadata, tensors = tiny_models.gguf_metadata(spec), tiny_models.gguf_tensors(spec)
    floats = gguf_writer.write(tmp_path / "floats.gguf", metadata, tensors)
    blocks = gguf_writer.write(
        tmp_path / "blocks.gguf", metadata, {k: quantized(t) for k, t in tensors.items()}
    )
    at_load, beforehand = (start(file, spec, quant=quant) for file in (floats, blocks))
    assert at_load.run([JOB]).draft_logits == beforehand.run([JOB]).draft_logits
    assert at_load.drafter["weight_bytes"] == beforehand.drafter["weight_bytes"] < floats.stat().st_size / 3


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("made_for", "spec", "causes"),
    [
        (replace(TARGET, hidden=64), DRAFT, ["hidden size of 64, but target has 96"]),
        (TARGET, DraftSpec(target_layer_ids=(1, 6)), ["output of layer 6, but target has layers 0 to 5"]),
        (TARGET, DraftSpec(target_layer_ids=(-1, 2)), ["output of layer -1"]),
        (TARGET, DraftSpec(mask_token=331), ["mask_token_id is 331", "0 to 330"]),
        (TARGET, DraftSpec(block_size=1), ["block_size is 1", "from 2"]),
        (
            replace(TARGET, vocab=400, tokenizer=False),
            DRAFT,
            ["vocabulary of 400 tokens, but target has 331"],
        ),
    ],
    ids=["width", "late-tap", "early-tap", "mask", "block", "vocabulary"],
)
def test_a_drafter_that_does_not_suit(refused, path, form, made_for, spec, causes):
    write_drafter(path, made_for, spec, form)
    refused(*causes)


@pytest.mark.parametrize(
    ("form", "settings", "cause"),
    [
        ("folder", {"num_target_layers": 36}, "target of 36 layers, but target has 6"),
        ("folder", {"dflash_config": DROP}, "mask_token_id is missing"),
        ("folder", {"block_size": DROP}, "block_size is missing"),
        ("folder", {"dflash_config": {"mask_token_id": 5, "target_layer_ids": []}}, "must list 1 to"),
        ("folder", {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [1, 2.5]}}, "layer 2.5"),
        ("folder", {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [1]}}, "[96, 192]"),
        ("folder", {"architectures": ["Gemma4DSparkModel"]}, '"Gemma4DSparkModel" is not supported'),
        (
            "folder",
            {"architectures": ["LlamaForCausalLMEagle3"]},
            '"LlamaForCausalLMEagle3" is not supported',
        ),
        ("folder", {"architectures": ["MedusaModel"]}, '"MedusaModel" does not generate text'),
        ("folder", {"is_causal": True}, "causal mask"),
        ("gguf", {"dflash.attention.causal": True}, "causal mask"),
        ("gguf", {"dflash.target_layers": Typed("f", [2.5, 4])}, "layer 1.5"),
        ("gguf", {"tokenizer.ggml.mask_token_id": DROP}, "mask_token_id is missing"),
        ("lucebox", {"general.architecture": "gemma4-dflash-draft"}, '"gemma4-dflash-draft" is not'),
        ("lucebox", {"general.architecture": "deepseek4-dflash-draft"}, "is for a DeepSeek V4 target"),
    ],
)
def test_bad_settings(refused, path, form, settings, cause):
    write_changed(path, form, settings)
    refused(cause)


@pytest.mark.parametrize(
    ("form", "tensors", "cause"),
    [
        ("folder", {"fc.weight": DROP}, "fc.weight is missing"),
        ("gguf", {"enc.output_norm.weight": DROP}, "enc.output_norm.weight is missing"),
        ("lucebox", {"blk.1.attn_k_norm.weight": DROP}, "blk.1.attn_k_norm.weight is missing"),
        ("folder", {"lm_head.weight": zeros(100, 96)}, "lm_head.weight has no place"),
        ("gguf", {"markov_w1.weight": zeros(331, 32)}, "markov_w2.weight is missing"),
        ("folder", {"norm.weight": Tensor("F32", (96,), b"\xff" * 384)}, "norm.weight"),
    ],
    ids=["no-fc", "no-feature-norm", "no-key-norm", "own-head", "half-a-markov-head", "nan"],
)
def test_bad_tensors(refused, path, form, tensors, cause):
    write_changed(path, form, tensors=tensors)
    refused(cause)


@pytest.mark.parametrize(
    ("form", "settings", "tensors", "cause"),
    [
        ("folder", {"markov_head_type": "rnn"}, {}, 'markov_head_type "rnn" is not supported'),
        ("folder", {"markov_rank": DROP}, {}, "markov_rank is missing"),
        ("folder", {"markov_rank": 0}, {}, "has no place"),
        ("folder", {}, {"markov_head.markov_w1.weight": DROP}, "markov_w1.weight is missing"),
        ("gguf", {"dflash.sample_from_anchor": False}, {}, "whose anchor gives no draft"),
        (
            "gguf",
            {},
            {"markov_w2.weight": zeros(331, 16)},
            "[331, 16], but the model's settings need [331, 32]",
        ),
        ("gguf", {}, {"markov_w1.weight": zeros(331)}, "markov_w1.weight has shape [331]"),
        ("gguf", {}, {"markov_w1.weight": zeros(300, 32)}, "need [331, 32]"),
    ],
)
def test_a_bad_dspark(refused, path, form, settings, tensors, cause):
    write_changed(path, form, settings, tensors, DraftSpec(predicts_next=True, markov_rank=32))
    refused(cause)


@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda whole: whole[:-100], "truncated"), (lambda _: LFS_POINTER, "Git LFS pointer")],
    ids=["truncated", "lfs"],
)
def test_a_failed_download(refused, path, form, damage, cause):
    write_drafter(path, TARGET, form=form)
    file = path / "model.safetensors" if form == "folder" else path
    file.write_bytes(damage(file.read_bytes()))
    refused("cannot use the drafter", cause)


@pytest.mark.parametrize("form", FORMS)
def test_a_drafter_given_as_the_model(lockstep, path, form):
    done = lockstep("run", write_drafter(path, TARGET, form=form), "Hi", "--worker=cpu", status=1)
    (line,) = done.stderr.splitlines()
    assert f"{path} is a drafter" in line and "--draft" in line


class TestVocabularies:
    SMALL = replace(TARGET, layers=1)

    def write_renamed(self, path, form, index):
        metadata = tiny_models.gguf_metadata(self.SMALL)
        tokens = metadata["tokenizer.ggml.tokens"]
        if form == "folder":
            file = write_folder(path, self.SMALL) / "tokenizer.json"
            file.write_text(file.read_text().replace(json.dumps(tokens[index]), '"renamed"'))
            return path
        metadata["tokenizer.ggml.tokens"] = [*tokens[:index], "renamed", *tokens[index + 1 :]]
        if form == "dflash":
            return write_changed(path, "gguf", {"tokenizer.ggml.tokens": metadata["tokenizer.ggml.tokens"]})
        return gguf_writer.write(path, metadata, tiny_models.gguf_tensors(self.SMALL))

    @pytest.mark.parametrize("form", ["folder", "gguf", "dflash"])
    def test_another_ordinary_token_is_refused(self, refused, path, form):
        self.write_renamed(path, form, 300)
        refused("another vocabulary than target: token 300 differs")

    @pytest.mark.parametrize("form", ["folder", "gguf"])
    def test_another_special_token_is_not(self, start, path, form):
        assert len(start(self.write_renamed(path, form, 1), self.SMALL).run([JOB]).drafts) == JOB.n_wanted

    def test_without_a_tokenizer_the_widths_must_agree(self, refused, path):
        write_gguf(path, replace(self.SMALL, vocab=332, tokenizer=False))
        refused("vocabulary of 332 tokens, but target has 331")

    def padded(self, path, spec):
        """Rows past the tokenizer's, which most models have."""
        write_folder(path, replace(spec, vocab=2000))
        (path / "tokenizer.json").write_text(json.dumps(tiny_models.tokenizer_files(spec)["tokenizer.json"]))
        return path

    def test_a_drafter_never_proposes_its_own_padding(self, start, path):
        result = start(self.padded(path, self.SMALL), self.SMALL).run([JOB])
        logits = np.frombuffer(result.draft_logits, np.float32).reshape(-1, 2000)
        assert logits.argmax(1).max() >= TARGET.vocab
        assert result.drafts == logits[:, : TARGET.vocab].argmax(1).tolist()

    def test_a_drafter_reads_the_targets_padding(self, start, path, tmp_path):
        stage = start(write_gguf(path, self.SMALL), self.SMALL, self.padded(tmp_path / "wide", TARGET))
        result = stage.run([replace(JOB, tokens=[5, 1999, 6])])
        assert len(result.drafts) == JOB.n_wanted and max(result.drafts) < TARGET.vocab
