/* tests/fuzz/fuzz.h: what the fuzz targets share. */
#ifndef LKS_TESTS_FUZZ_FUZZ_H
#define LKS_TESTS_FUZZ_FUZZ_H

#include <stdint.h>

#include "proto/buffer.h"
#include "proto/error.h"

typedef struct {
    const char *data; /* not ended by NUL */
    size_t size;
} span;

typedef struct {
    const char *name;
    void (*run)(span input);
    void (*write_seeds)(void); /* for a format that only C code writes; otherwise NULL */
} fuzz_target;

extern const fuzz_target config_target, disk_target, gguf_target, http_target, jinja_target, message_target,
    reply_target, request_target, safetensors_target, schema_target, tokenizer_target;

/* ---- check.c ---- */

void fail_check(const char *file, int line, const char *condition) __attribute__((noreturn));
#define CHECK(condition) ((condition) ? (void)0 : fail_check(__FILE__, __LINE__, #condition))

bool is_utf8(const char *bytes, size_t size);
bool are_equal(const lks_buffer *a, const lks_buffer *b);
/* Returns `ok`. A refusal must have a code, and one line of text. */
bool accepted(bool ok, const lks_error *err);

/* ---- input.c ---- */

#define DIVIDER "\n~~~~~\n"

/* Takes the bytes up to the next divider, or all that are left. */
span take_section(span *input);
/* 0 once none is left. */
uint8_t take_byte(span *input);
/* In memory of exactly this size, so that a read past the end shows. The caller frees it. */
char *exact_copy(span bytes);
/* Empty bytes give a zeroed buffer. */
lks_buffer buffer_of(span bytes);

/* In the current folder, which belongs to the run. Empty bytes only remove the file. */
void write_file(const char *name, span bytes);
void write_seed(const lks_buffer *bytes);

#endif
