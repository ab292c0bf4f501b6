"""Runs `lockstep logits`."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from support.daemon import Argument, run_program


def run_logits(lockstep: Path, model: Path, ids: Iterable[int], *flags: Argument) -> NDArray[np.float32]:
    with tempfile.TemporaryDirectory() as scratch:
        ids_file, out = Path(scratch, "ids.txt"), Path(scratch, "logits.npy")
        ids_file.write_text(" ".join(map(str, ids)))
        run_program(lockstep, "logits", model, "--ids", ids_file, "--out", out, *flags)
        logits: NDArray[np.float32] = np.load(out)
    return logits
