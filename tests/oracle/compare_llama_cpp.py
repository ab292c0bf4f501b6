"""Compares Lockstep's logits with llama.cpp's on tiny GGUFs of DeepSeek V4, with cache rounding off.

Both run on the CPU. llama.cpp has no program that writes every row, so this compiles one against its library.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from oracle import v4_cases
from oracle.logits import run_logits
from support import gguf_writer, tiny_v4
from support.daemon import Programs, run_program
from support.gguf_writer import Tensor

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


def compare(lockstep: Path, dumper: Path, name: str, spec: tiny_v4.Spec) -> bool:
    model, out = write_model(dumper.with_name("model.gguf"), spec), dumper.with_name("logits")
    with np.load(v4_cases.REFERENCES) as references:
        ids = references[f"{name}.ids"].tolist()
    ours = run_logits(lockstep, model, ids, "--worker=cpu", "--kv-rounding=off")
    run_program(dumper, model, out, *ids)
    theirs = np.fromfile(out, np.float32).reshape(ours.shape)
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
    args = parser.parse_args()
    lockstep, specs = Programs(args.build_dir).lockstep, v4_cases.FLOAT_CASES | v4_cases.QUANTIZED_CASES
    with tempfile.TemporaryDirectory() as scratch:
        dumper = build_dumper(
            args.checkout, args.libraries or args.checkout / "build/bin", Path(scratch, "dump")
        )
        different = [name for name, spec in specs.items() if not compare(lockstep, dumper, name, spec)]
    if different:
        sys.exit(f"the error is above the limit for {', '.join(different)}")


if __name__ == "__main__":
    main()
