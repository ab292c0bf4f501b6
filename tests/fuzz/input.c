/* Cuts an input into its parts, and puts them where a parser looks for them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"

span take_section(span *input) {
    span section = *input;
    const char *found = memmem(input->data, input->size, DIVIDER, strlen(DIVIDER));
    section.size = found ? (size_t)(found - input->data) : input->size;
    size_t used = section.size + (found ? strlen(DIVIDER) : 0);
    *input = (span){input->data + used, input->size - used};
    return section;
}

uint8_t take_byte(span *input) {
    if (input->size == 0)
        return 0;
    input->size--;
    return (uint8_t)*input->data++;
}

char *exact_copy(span bytes) {
    char *copy = malloc(bytes.size > 0 ? bytes.size : 1);
    CHECK(copy);
    return memcpy(copy, bytes.data, bytes.size);
}

lks_buffer buffer_of(span bytes) {
    lks_buffer buffer = {0};
    CHECK(bytes.size == 0 || lks_buffer_append(&buffer, bytes.data, bytes.size));
    return buffer;
}

void write_file(const char *name, span bytes) {
    unlink(name);
    if (bytes.size == 0)
        return;
    FILE *file = fopen(name, "wb");
    CHECK(file && fwrite(bytes.data, 1, bytes.size, file) == bytes.size && fclose(file) == 0);
}

void write_seed(const lks_buffer *bytes) {
    static unsigned count;
    char name[16];
    snprintf(name, sizeof name, "%u", count++);
    write_file(name, (span){bytes->data, bytes->size});
}
