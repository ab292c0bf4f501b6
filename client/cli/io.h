/* client/cli/io.h: what the commands read and print. */
#ifndef LKS_CLIENT_CLI_IO_H
#define LKS_CLIENT_CLI_IO_H

#include <stdio.h>

#include "client/lib/json.h"
#include "proto/buffer.h"

/* Reads a whole file, or standard input for "-". text->data is not NULL afterwards; the caller frees it. */
bool lks_read_input(const char *path, lks_buffer *text, lks_error *err);
void lks_drop_byte_order_mark(lks_buffer *text);

/* Prints UTF-8 with its control characters spelled out (^[ for escape), but for tabs and line ends. */
void lks_print_inert(const char *text, size_t size, FILE *stream);
void lks_print_json(const json_t *value);
/* Fails if anything printed so far did not reach standard output. */
bool lks_flush_output(lks_error *err);

typedef struct {
    char text[256];
} lks_label;

/* "1.50 GiB" */
lks_label lks_size_label(uint64_t bytes);
/* A string from a reply, made safe for one line of a terminal. */
lks_label lks_text_label(const json_t *object, const char *key);

#endif
