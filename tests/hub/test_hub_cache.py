"""Resolving, listing and removing."""

import shutil

import pytest

from hub.hub_user import NAME, WEIGHTS, checkpoint, contents, ggufs, noise, sharded
from hub.mock_hub import Fault


def size(files):
    return sum(map(len, files.values()))


@pytest.mark.parametrize("left_out", [(), ("tokenizer.json", "tokenizer_config.json")])
def test_a_cached_model_needs_no_network(user, left_out):
    user.hub.publish(NAME, {name: data for name, data in checkpoint().items() if name not in left_out})
    folder = user.resolve()
    user.hub.requests.clear()
    done = user.run("resolve", NAME)
    assert (done.stdout, done.stderr) == (str(folder), "")
    assert not user.hub.requests


def test_offline_never_asks_the_hub(user):
    user.hub.publish(NAME, checkpoint())
    assert "HF_HUB_OFFLINE" in user.error("resolve", HF_HUB_OFFLINE="True")
    assert not user.hub.requests
    assert user.resolve(HF_HUB_OFFLINE="0").is_dir()


@pytest.mark.parametrize(
    ("env", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h/"}, "h/hub"),
        ({"HF_HOME": "~/h", "HF_HUB_CACHE": "my models"}, "my models"),
        ({"HF_HOME": "", "HF_HUB_CACHE": ""}, ".cache/huggingface/hub"),
    ],
)
def test_variables_place_the_cache(user, env, cache):
    user.hub.publish(NAME, checkpoint())
    assert user.pull(HF_ENDPOINT=user.hub.front.url + "/", **env).parents[2] == user.home / cache


def test_a_local_path_wins_and_its_links_are_kept(user):
    user.hub.publish(NAME, checkpoint())
    user.pull()
    (user.home / NAME).mkdir(parents=True)
    (user.home / "link").symlink_to(NAME)
    assert user.resolve() == user.home / NAME
    assert user.run("resolve", "link//").stdout == str(user.home / "link")


@pytest.mark.parametrize(
    "path",
    ["model.gguf", "models/m.gguf", "./models/m", "../m", "a/b/c", "/no/such", "~/m", "models/m/", "qwen3"],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(user, path):
    assert user.error("resolve", path).startswith(f"{path}: no such file or folder")
    assert not user.hub.requests


def test_what_may_be_a_path_or_a_name_gets_both_answers(user):
    error = user.error("resolve", "models/lama")
    assert "not found on" in error and "no such file or folder" in error
    (user.home / "models").mkdir()
    assert "no such file or folder" in user.error("resolve", "models/lama", HF_HUB_OFFLINE="1")
    (user.home / "models" / "lama").symlink_to("unplugged")
    assert "cannot follow the link" in user.error("resolve", "models/lama")
    assert "MODEL is empty" in user.error("resolve", "")


def test_an_update_fetches_the_changes_and_a_failed_one_keeps_the_old_model(user):
    user.hub.publish(NAME, checkpoint())
    old = user.pull()
    newer = checkpoint() | {WEIGHTS: noise("newer"), "tokenizer_config.json": b"{ }"}
    user.hub.publish(NAME, newer)
    user.hub.requests.clear()
    user.hub.faults[WEIGHTS] = [Fault(status=404)]
    user.error()
    assert user.resolve() == old
    new = user.pull()
    assert contents(new) == newer and contents(old) == checkpoint()
    assert user.resolve() == new
    assert {r.path.rpartition("/")[2] for r in user.hub.downloads()} == {WEIGHTS, "tokenizer_config.json"}


def test_a_quant_from_an_older_commit_stays_usable(user):
    user.hub.publish(NAME, ggufs("m-Q8_0"))
    old = user.pull()
    user.hub.publish(NAME, ggufs("m-Q8_0", "m-Q4_0"))
    user.pull(f"{NAME}:Q4_0")
    assert user.resolve(f"{NAME}:Q8_0", HF_HUB_OFFLINE="1") == old
    assert list(user.listed()) == [f"{NAME}:Q4_0", f"{NAME}:Q8_0"]


def test_another_branch_is_not_taken_for_main(user):
    user.hub.publish(NAME, checkpoint())
    user.pull()
    (user.folder / "refs" / "main").rename(user.folder / "refs" / "step1000")
    assert user.listed() == {}


def test_a_cache_copied_without_links_works(user):
    user.hub.publish(NAME, checkpoint())
    folder = user.pull().relative_to(user.cache)
    shutil.copytree(user.cache, user.home / "copy", ignore=shutil.ignore_patterns("blobs"))
    assert user.resolve(HF_HUB_CACHE="copy", HF_HUB_OFFLINE="1") == user.home / "copy" / folder


def test_ls_shows_a_multimodal_model_whose_text_model_runs(user):
    for name, architecture in ("a/qwen", "Qwen3_5Moe"), ("a/t5", "T5"):
        user.hub.publish(name, checkpoint(f"{architecture}ForConditionalGeneration"))
        user.pull(name)
    assert list(user.listed()) == ["a/qwen"]


def test_ls_shows_complete_text_models_under_names_that_resolve(user):
    assert user.listed() == {}
    shards = sharded("a.safetensors", "b.safetensors")
    quants = ggufs("m-Q8_0-00001-of-00002", "m-Q8_0-00002-of-00002", "a-Q4_0", "b-Q4_0")
    for name, files in {
        "z/z": shards,
        "a/bert": checkpoint("BertModel"),
        "a/cut": shards,
        "q/q": quants,
    }.items():
        user.hub.publish(name, files)
    for name in ("z/z", "a/bert", "q/q:q8_0", "q/q:a-Q4_0", "q/q:b-Q4_0"):
        user.pull(name)
    (user.pull("a/cut") / "b.safetensors").resolve().unlink()
    (user.cache / "datasets--a--b" / "snapshots").mkdir(parents=True)
    (user.cache / "models--a--empty").mkdir()
    expected = {"q/q:Q8_0": 2000, "q/q:a-Q4_0": 1000, "q/q:b-Q4_0": 1000, "z/z": size(shards)}
    assert list(user.listed().items()) == list(expected.items())
    assert len({user.resolve(name, HF_HUB_OFFLINE="1") for name in expected}) == len(expected)


def test_ls_shows_drafters(user):
    drafters = {"a/dflash": "DFlashDraftModel", "a/dspark": "Qwen3DSparkModel"}
    for name, architecture in drafters.items():
        user.hub.publish(name, checkpoint(architecture))
        user.pull(name)
    assert list(user.listed()) == list(drafters)


def test_rm_removes_one_model_and_follows_no_link(user):
    for name in (NAME, f"{NAME}2"):
        user.hub.publish(name, checkpoint())
        user.pull(name)
    (user.home / "mine").mkdir()
    (user.home / "mine" / "notes").write_text("keep")
    (user.folder / "snapshots" / "link").symlink_to(user.home / "mine")
    others = {path: data for path, data in contents(user.home).items() if "--model/" not in path}
    assert int(user.run("rm", NAME).stdout) == size(checkpoint()) + 40  # and refs/main
    assert contents(user.home) == others
    assert not user.folder.exists()
    assert "is not in the cache" in user.error("rm")


def test_rm_of_a_quant_keeps_the_others_and_shared_blobs(user):
    files = ggufs("s/m-Q8_0-00001-of-00002", "s/m-Q8_0-00002-of-00002", "m-Q4_K_M")
    files["m-Q4_K.gguf"] = files["m-Q4_K_M.gguf"]
    user.hub.publish(NAME, files)
    for quant in ("Q8_0", "Q4_K", "Q4_K_M"):
        user.pull(f"{NAME}:{quant}")
    assert "choose from Q4_K, Q4_K_M, Q8_0" in user.error("rm", f"{NAME}:Q4")
    assert user.run("rm", f"{NAME}:q8_0").stdout == "2000"
    assert user.run("rm", f"{NAME}:Q4_K").stdout == "0"
    assert user.listed() == {f"{NAME}:Q4_K_M": 1000}
    user.run("rm", f"{NAME}:Q4_K_M")
    assert not user.folder.exists()


@pytest.mark.parametrize("name", ["", "owner", "owner/", "owner/..", "./owner", "owner--model/x", f"{NAME}:"])
def test_rm_takes_only_model_names(user, name):
    user.hub.publish(NAME, checkpoint())
    user.pull()
    before = contents(user.home)
    assert "is not a model name" in user.error("rm", name)
    assert contents(user.home) == before


def test_the_commands_pull_ls_and_rm(user, lockstep):
    user.hub.publish(NAME, ggufs("m-Q8_0"))
    lockstep("pull", NAME, env=user.env())
    assert f"{NAME}:Q8_0" in lockstep("ls", env=user.env()).stdout
    lockstep("rm", f"{NAME}:q8_0", env=user.env())
    assert user.listed() == {}
    assert "owner/typo" in lockstep("pull", "owner/typo", env=user.env(), status=1).stderr
