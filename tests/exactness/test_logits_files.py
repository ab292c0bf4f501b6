"""The promise on the floats themselves, in separate daemons, without digests or the check's comparison."""

import numpy as np
import pytest

from support.tiny_models import QUANT_TYPES, WIDE, Spec, token_ids, write_gguf

SETTINGS = [
    [],
    ["--chunk", "3", "--threads", "2"],
    ["--chunk", "17", "--threads", "3", "--graphs", "off"],
    ["--chunk", "129", "--threads", "1", "--parallel", "1"],
    ["--chunk", "4096", "--ctx", "4096", "--kv-size", "16M"],
]


@pytest.mark.parametrize(
    ("spec", "length"),
    [(Spec("qwen2", context=8192), 2100), (Spec("qwen3", context=8192, types=QUANT_TYPES, **WIDE), 300)],
    ids=["float", "quantized"],
)
def test_no_flag_changes_a_byte(lockstep, worker, tmp_path, spec, length):
    model, out = write_gguf(tmp_path / "model.gguf", spec), tmp_path / "out.npy"
    ids = token_ids(length, spec.vocab)

    def logits(flags, count=length):
        text = " ".join(map(str, ids[:count]))
        lockstep("logits", model, "--worker", worker, "--ids", "-", "--out", out, *flags, input=text)
        return np.load(out)

    reference = logits(["--chunk", "1", "--threads", "1", "--graphs", "off"])
    assert reference.shape == (length, spec.vocab) and np.isfinite(reference).all()
    assert len(np.unique(reference, axis=0)) == length
    for flags in SETTINGS:
        assert np.array_equal(logits(flags).view(np.uint32), reference.view(np.uint32)), flags
    assert np.array_equal(logits([], 65).view(np.uint32), reference[:65].view(np.uint32))
