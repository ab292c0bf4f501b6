/* Sections: a Hugging Face folder's config.json and safetensors header, the same two of a drafter, and the
 * folder's index, generation_config.json and tokenizer_config.json. */
#include <sys/stat.h>

#include "tests/fuzz/model.h"

/* A header that starts as JSON gets its length in front, which few mutations would keep right. */
static void write_safetensors(const char *name, span header) {
    lks_buffer file = {0};
    if (header.size > 0 && header.data[0] == '{')
        lks_buffer_append(&file, &(uint64_t){header.size}, sizeof(uint64_t));
    lks_buffer_append(&file, header.data, header.size);
    write_file(name, (span){file.data, file.size});
    lks_buffer_free(&file);
}

static void run(span input) {
    mkdir("model", 0700);
    mkdir("drafter", 0700);
    write_file("model/config.json", take_section(&input));
    span header = take_section(&input), drafter_config = take_section(&input);
    write_file("drafter/config.json", drafter_config);
    write_safetensors("drafter/model.safetensors", take_section(&input));
    span index = take_section(&input), nothing = {"", 0};
    write_file("model/model.safetensors.index.json", index);
    write_safetensors("model/model.safetensors", index.size > 0 ? nothing : header);
    write_safetensors("model/shard.safetensors", index.size > 0 ? header : nothing);
    write_file("model/generation_config.json", take_section(&input));
    write_file("model/tokenizer_config.json", input);
    add_tensor_data("model", index.size > 0 ? "model/shard.safetensors" : "model/model.safetensors");
    add_tensor_data("drafter", "drafter/model.safetensors");
    try_model("model", drafter_config.size > 0 ? "drafter" : NULL);
}

const fuzz_target safetensors_target = {"safetensors", .run = run};
