/* Sections: the header of a model's GGUF, and that of its drafter. */
#include "tests/fuzz/model.h"

static void run(span input) {
    write_file("model.gguf", take_section(&input));
    write_file("drafter.gguf", input);
    add_tensor_data("model.gguf", "model.gguf");
    add_tensor_data("drafter.gguf", "drafter.gguf");
    try_model("model.gguf", input.size > 0 ? "drafter.gguf" : NULL);
}

const fuzz_target gguf_target = {"gguf", .run = run};
