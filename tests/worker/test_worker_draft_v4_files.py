"""The one line that refuses a drafter of DeepSeek V4's that cannot be used."""

from dataclasses import replace

import pytest

from oracle.cases import DROP, changed
from support import gguf_writer, tiny_models, tiny_v4, tiny_v4_drafters
from support.gguf_writer import Tensor
from support.tiny_v4_drafters import FORMS, write_drafter
from worker.worker_rig import Rig, WorkerError

TARGET = tiny_v4.Spec(ratios=(0, 128), hash_layers=0, experts=2, chosen=1, heads=2, tokenizer=True)
GGUFS = [(kind, form) for kind in FORMS for form in FORMS[kind] if form != "official"]
VECTOR = Tensor("F32", (96,), bytes(384))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_v4.write_gguf(tmp_path_factory.mktemp("files") / "target", TARGET)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "drafter"


@pytest.fixture
def opened(programs, tmp_path, target, path):
    with Rig(programs, tmp_path) as rig:
        yield lambda model=target, **more: rig.start("cpu", rig.arena(1, 1)).open(model, draft=path, **more)


@pytest.fixture
def refused(opened, path):
    def check(cause, **options):
        with pytest.raises(WorkerError) as caught:
            opened(**options)
        line = str(caught.value)
        assert str(path) in line and "\n" not in line
        assert cause in line.replace(str(path), "")

    return check


def write_changed(path, kind, form, settings=(), tensors=()):
    keys = changed(tiny_v4_drafters.settings(TARGET, kind, form), settings)
    weights = changed(tiny_v4_drafters.tensors(TARGET, kind, form), tensors)
    if form == "official":
        return tiny_v4.write_folder(path, TARGET, keys, weights)
    return gguf_writer.write(path, keys, weights)


@pytest.mark.parametrize(
    ("kind", "form", "made_for", "cause"),
    [
        ("mtp", "ds4", {"hidden": 64}, "hidden size of 64, but target has 96"),
        ("mtp", "ds4", {"heads": 4}, "but the model's settings need"),
        ("mtp", "llama.cpp", {"ratios": (0,)}, "has no layer 2, which would follow those of"),
        ("dspark", "lucebox", {"ratios": (0, 0, 0)}, "output of layer 2, but"),
        ("dspark", "llama.cpp", {"vocab": 400}, "another vocabulary"),
        ("dspark", "ds4", {"vocab": 400}, "markov_w1.weight has shape [400, 32]"),
    ],
)
def test_a_drafter_for_another_target(refused, path, kind, form, made_for, cause):
    write_drafter(path, replace(TARGET, **made_for), kind, form)
    refused(cause)


@pytest.mark.parametrize("kind", FORMS)
def test_a_target_of_another_family(refused, path, tmp_path, kind):
    write_drafter(path, TARGET, kind, "ds4")
    model = tiny_models.write_gguf(tmp_path / "qwen3.gguf", tiny_models.Spec("qwen3"))
    refused("is for a DeepSeek V4 target", model=model)


@pytest.mark.parametrize("write", [tiny_v4.write_gguf, tiny_v4.write_saved])
def test_a_whole_model_is_no_drafter(refused, path, write):
    write(path, TARGET)
    refused("has no MTP or DSpark layers")


@pytest.mark.parametrize(
    ("kind", "form", "settings", "tensors", "cause"),
    [
        ("dspark", "official", {"dspark_block_size": DROP}, {}, "dspark_block_size is missing"),
        ("dspark", "ds4", {"dspark.noise_token_id": 331}, {}, "noise_token_id is 331"),
        ("dspark", "ds4", {"dspark.target_layer_ids": DROP}, {}, "target_layer_ids must list 1 to"),
        ("dspark", "lucebox", {}, {"dflash.dspark.markov.w2": DROP}, "markov.w2 is missing"),
        ("dspark", "llama.cpp", {}, {"blk.2.attn_norm.weight": DROP}, "has no place"),
        ("mtp", "official", {}, {"mtp.0.h_proj.weight": DROP}, "mtp.0.h_proj.weight is missing"),
        ("mtp", "official", {}, {"mtp.0.gate.weight": VECTOR}, "mtp.0.gate.weight has no place"),
        ("mtp", "llama.cpp", {}, {"blk.2.nextn.eh_proj.weight": VECTOR}, "need [96, 192]"),
    ],
)
def test_damaged_files(refused, path, kind, form, settings, tensors, cause):
    write_changed(path, kind, form, settings, tensors)
    refused(cause)


@pytest.mark.parametrize("kind", FORMS)
def test_copies_of_the_targets_tables_are_passed_over(opened, path, kind):
    write_drafter(path, TARGET, kind, "official")
    without = opened().drafter["weight_bytes"]
    write_changed(
        path, kind, "official", tensors={"mtp.0.emb.tok_emb.weight": VECTOR, "mtp.0.head.weight": VECTOR}
    )
    assert opened().drafter["weight_bytes"] == without


@pytest.mark.parametrize(("kind", "form"), GGUFS)
def test_a_drafter_given_as_the_model(lockstep, path, kind, form):
    done = lockstep("run", write_drafter(path, TARGET, kind, form), "Hi", "--worker=cpu", status=1)
    (line,) = done.stderr.splitlines()
    assert f"{path} is a drafter" in line and "--draft" in line
