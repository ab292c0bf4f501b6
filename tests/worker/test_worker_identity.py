"""How a worker tells one model's files from another's: the stamp, the loaded digest and the content hash."""

import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from engine.engine_rig import wait_for
from support.tiny_models import Spec, write_folder, write_gguf
from worker.worker_rig import WorkerError

SPEC = Spec()
PAGE_BYTES = 2 * 2 * 2 * 64 * 16 * 2
MAX_MEMOS = 64


@pytest.fixture
def memos(tmp_path):
    (tmp_path / "hashes").mkdir()
    return tmp_path / "hashes"


@pytest.fixture
def start(rig):
    return lambda model: rig.start("cpu", rig.arena(1, PAGE_BYTES)).open(model)


@pytest.fixture
def identify(start, memos):
    def run(model, folder=memos):
        worker = start(model).load(hash_folder=folder)
        found = {"stamp": worker.model["stamp"], "loaded": worker.loaded, "hash": worker.await_hash()}
        assert worker.quit() == 0
        assert "warning" not in worker.log()
        (found["how"],) = (how for how in ("hashed", "remembered") if f"debug: {how} the" in worker.log())
        return found

    return run


@pytest.fixture
def model(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", SPEC)
    yield path
    path.unlink()  # some tests make it huge, though sparse


def differences(a, b):
    return {key for key in a if a[key] != b[key]} - {"how"}


def flip_a_bit_unseen(path):
    """Of the last weight, keeping the file's size and modification time."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_only_the_stamp_depends_on_names_and_times(identify, model, tmp_path):
    first, again = identify(model), identify(model)
    assert (first["how"], again["how"], differences(first, again)) == ("hashed", "remembered", set())
    assert differences(first, identify(shutil.copy2(model, tmp_path / "other.gguf"))) == {"stamp"}
    model.touch()
    touched = identify(model)
    assert (touched["how"], differences(first, touched)) == ("hashed", {"stamp"})
    flip_a_bit_unseen(model)
    assert differences(touched, identify(model)) == {"stamp", "loaded", "hash"}


def test_every_shard_and_the_settings_count(identify, tmp_path):
    folder = write_folder(tmp_path / "tiny", SPEC, shards=2)
    first = identify(folder)
    (folder / "generation_config.json").write_text("{}")
    assert differences(first, identify(folder)) == set()

    index_path = folder / "model.safetensors.index.json"
    index = json.loads(index_path.read_text())["weight_map"]
    for shard in set(index.values()):
        (folder / shard).rename(folder / f"new-{shard}")
    index_path.write_text(json.dumps({"weight_map": {key: f"new-{index[key]}" for key in reversed(index)}}))
    previous = identify(folder)
    assert differences(first, previous) == {"stamp"}

    config = folder / "config.json"
    for path in (*folder.glob("*.safetensors"), config):
        if path == config:
            config.write_text(config.read_text().replace("10000.0", "20000.0"))
        else:
            flip_a_bit_unseen(path)
        now = identify(folder)
        assert differences(previous, now) == {"stamp", "loaded", "hash"}, path
        previous = now


def test_a_ggufs_settings_count(identify, model, tmp_path):
    other = write_gguf(tmp_path / "other.gguf", replace(SPEC, norm_eps=1e-6))
    assert differences(identify(model), identify(other)) == {"stamp", "loaded", "hash"}


def test_settings_that_change_before_the_load_are_an_error(start, tmp_path):
    folder = write_folder(tmp_path / "tiny", SPEC)
    worker = start(folder)
    os.utime(folder / "config.json", (1, 1))
    with pytest.raises(WorkerError, match=r"config\.json changed while the model was loading"):
        worker.load()


def test_a_damaged_or_unwritable_memo_costs_only_time(identify, model, memos, tmp_path):
    first = identify(model)
    (memo,) = memos.iterdir()
    sound = memo.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in (8, 16, 40)]
    for damaged in (b"", sound[:-1], *flipped):
        memo.write_bytes(damaged)
        assert identify(model) == first
        assert memo.read_bytes() == sound
    assert identify(model, tmp_path / "missing") == first


def test_old_memos_make_room(identify, model, memos):
    for age, name in enumerate([*(f"weights-{i}" for i in range(100)), "unrelated"]):
        (memos / name).touch()
        os.utime(memos / name, (0, 1000 - age))
    identify(model)
    assert len(list(memos.glob("weights-*"))) == MAX_MEMOS
    assert all((memos / name).exists() for name in ("weights-0", f"weights-{MAX_MEMOS - 2}", "unrelated"))
    assert identify(model)["how"] == "remembered"


def test_a_file_is_not_read_in_the_tick_of_its_last_change(identify, rig, model, memos):
    worker = rig.start("cpu", rig.arena(1, PAGE_BYTES))
    model.touch()
    worker.open(model).load(hash_folder=memos).await_hash()
    assert time.time() - model.stat().st_ctime > 0.025


def test_a_slow_hash_follows_ready(start, model, memos):
    os.truncate(model, 3 << 29)
    worker = start(model).load(hash_folder=memos)
    assert worker.hash is None
    assert worker.await_hash() == start(model).load(hash_folder=memos).hash
    descriptors = Path(f"/proc/{worker.process.pid}/fd").iterdir()
    assert model not in [path.readlink() for path in descriptors]


def test_neither_a_step_nor_quit_waits_for_the_hash(start, model, memos):
    os.truncate(model, 1 << 40)
    worker = start(model).load(hash_folder=memos)
    assert worker.step([(0, [1], [0])])
    assert worker.quit() == 0
    assert (worker.log(), list(memos.iterdir())) == ("", [])


def test_the_hash_of_a_changed_file_is_dropped(start, model, memos):
    worker = start(model)
    os.utime(model, (1, 1))
    worker.load(range(0), hash_folder=memos)  # without layers, only the hash can notice
    wait_for(lambda: "changed while it was being hashed" in worker.log())
    assert worker.quit() == 0
    assert (worker.hash, worker.copies.reader.read(), list(memos.iterdir())) == (None, b"", [])
