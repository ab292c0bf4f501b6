"""Compares Lockstep's logits with llama.cpp's on tiny GGUFs of Qwen3.5, or of V4 without cache rounding.

Both run on the CPU. llama.cpp has no program that writes every row, so this compiles one against its library.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from oracle import cases, v4_cases
from oracle.logits import run_logits
from support import gguf_writer, tiny_models, tiny_v4
from support.daemon import Programs, run_program
from support.gguf_writer import Tensor

HYBRID_CASES = ("qwen3.5", "qwen3.5-real-heads", "qwen3.5-yarn", "qwen3.5-moe")
# Usage: PROGRAM MODEL OUT ID...
DUMPER = r"""
#include <stdlib.h>
#include "llama.h"

int main(int argc, char **argv) {
    int n_tokens = argc - 3;
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = 512;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = model ? llama_init_from_model(model, params) : NULL;
    struct llama_batch batch = llama_batch_init(n_tokens, 0, 1);
    for (int i = 0; i < n_tokens; i++, batch.n_tokens++) {
        batch.token[i] = atoi(argv[3 + i]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = batch.logits[i] = 1;
        batch.seq_id[i][0] = 0;
    }
    FILE *out = fopen(argv[2], "wb");
    if (!context || !out || llama_decode(context, batch) != 0)
        return 1;
    size_t count = (size_t)n_tokens * llama_vocab_n_tokens(llama_model_get_vocab(model));
    return fwrite(llama_get_logits(context), sizeof(float), count, out) != count || fclose(out) != 0;
}
"""


def build_dumper(checkout: Path, libraries: Path, program: Path) -> Path:
    includes = [f"-I{checkout / folder}" for folder in ("include", "ggml/include")]
    links = [f"-L{libraries}", f"-Wl,-rpath,{libraries.resolve()}", "-lllama"]
    command = ["cc", "-xc", "-", "-o", str(program), *includes, *links]
    subprocess.run(command, input=DUMPER, text=True, check=True)
    return program


def write_model(path: Path, spec: tiny_v4.Spec) -> Path:
    """llama.cpp would round the inputs of F16 and BF16 matrices to those types, so they become F32."""
    tensors = tiny_v4.gguf_tensors(spec)
    for name, tensor in tensors.items():
        if tensor.type in ("F16", "BF16"):
            values = gguf.dequantize(
                np.frombuffer(tensor.data, np.uint8), gguf.GGMLQuantizationType[tensor.type]
            )
            tensors[name] = Tensor("F32", tensor.shape, values.tobytes())
    return gguf_writer.write(path, tiny_v4.gguf_metadata(spec), tensors)


def peer_logits(dumper: Path, model: Path, ids: list[int]) -> NDArray[np.float32]:
    run_program(dumper, model, dumper.with_name("logits"), *ids)
    return np.fromfile(dumper.with_name("logits"), np.float32).reshape(len(ids), -1)


def compare_hybrid(lockstep: Path, dumper: Path, name: str) -> bool:
    case = cases.CASES[name]
    model = tiny_models.write_gguf(dumper.with_name("model.gguf"), case.spec)
    ours, theirs = run_logits(lockstep, model, case.ids, "--worker=cpu"), peer_logits(dumper, model, case.ids)
    rms, worst = cases.errors(ours, theirs)
    n_equal = int((ours.argmax(1) == theirs.argmax(1)).sum())
    print(f"{name}: rms {rms:.1e}, worst {worst:.1e}; {n_equal} of {case.tokens} greedy tokens are equal")
    return rms < cases.FLOAT_TOLERANCE and worst < cases.FLOAT_TOLERANCE * cases.WORST_LOGIT_FACTOR


def compare(lockstep: Path, dumper: Path, name: str, spec: tiny_v4.Spec) -> bool:
    model = write_model(dumper.with_name("model.gguf"), spec)
    with np.load(v4_cases.REFERENCES) as references:
        ids = references[f"{name}.ids"].tolist()
    ours = run_logits(lockstep, model, ids, "--worker=cpu", "--kv-rounding=off")
    theirs = peer_logits(dumper, model, ids)
    typical, worst = v4_cases.errors(ours, theirs)
    n_equal = int((ours.argmax(1) == theirs.argmax(1)).sum())
    print(
        f"{name}: typical {typical:.1e}, worst {worst:.1e}; {n_equal} of {len(ids)} greedy tokens are equal"
    )
    return typical < v4_cases.INT8_TYPICAL if name in v4_cases.QUANTIZED_CASES else worst < v4_cases.F32_WORST


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of llama.cpp")
    parser.add_argument("--libraries", type=Path, help="holds libllama.so (default: CHECKOUT/build/bin)")
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).resolve().parents[2] / "build")
    parser.add_argument("--family", choices=["deepseek4", "qwen3.5"], default="deepseek4")
    args = parser.parse_args()
    lockstep, specs = Programs(args.build_dir).lockstep, v4_cases.FLOAT_CASES | v4_cases.QUANTIZED_CASES
    with tempfile.TemporaryDirectory() as scratch:
        dumper = build_dumper(
            args.checkout, args.libraries or args.checkout / "build/bin", Path(scratch, "dump")
        )
        if args.family == "qwen3.5":
            different = [name for name in HYBRID_CASES if not compare_hybrid(lockstep, dumper, name)]
        else:
            different = [name for name, spec in specs.items() if not compare(lockstep, dumper, name, spec)]
    if different:
        sys.exit(f"the error is above the limit for {', '.join(different)}")


if __name__ == "__main__":
    main()
