#include "client/cli/io.h"

#include <errno.h>
#include <string.h>

#include "proto/utf8.h"

#define MAX_INPUT_BYTES ((size_t)1 << 30)

static bool read_stream(FILE *stream, const char *name, lks_buffer *text, lks_error *err) {
    char piece[16384];
    while (!feof(stream)) {
        size_t size = fread(piece, 1, sizeof piece, stream);
        if (ferror(stream))
            return lks_fail(err, LKS_EIO, "cannot read %s: %s", name, strerror(errno));
        if (!lks_buffer_append(text, piece, size))
            return lks_out_of_memory(err);
        if (text->size > MAX_INPUT_BYTES)
            return lks_fail(err, LKS_EINVAL, "%s is longer than %zu bytes", name, MAX_INPUT_BYTES);
    }
    return true;
}

bool lks_read_input(const char *path, lks_buffer *text, lks_error *err) {
    if (strcmp(path, "-") == 0)
        return read_stream(stdin, "standard input", text, err);
    FILE *file = fopen(path, "rbe");
    if (!file)
        return lks_fail(err, LKS_EIO, "cannot read %s: %s", path, strerror(errno));
    bool ok = read_stream(file, path, text, err);
    fclose(file);
    return ok;
}

void lks_drop_byte_order_mark(lks_buffer *text) {
    if (text->size >= 3 && memcmp(text->data, "\xEF\xBB\xBF", 3) == 0)
        lks_buffer_consume(text, 3);
}

void lks_print_inert(const char *text, size_t size, FILE *stream) {
    const unsigned char *bytes = (const unsigned char *)text;
    for (size_t i = 0; i < size; i++) {
        unsigned byte = bytes[i];
        if (byte == '\r') /* Half of a line end; alone, it would let later text hide earlier text. */
            continue;
        if (byte == 0xC2 && i + 1 < size && bytes[i + 1] < 0xA0) /* C1 controls, among them CSI */
            fprintf(stream, "^[%c", bytes[++i] - 0x40);
        else if ((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7F)
            fprintf(stream, "^%c", (int)(byte ^ 0x40));
        else
            fputc((int)byte, stream);
    }
}

void lks_print_json(const json_t *value) {
    json_dumpf(value, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6));
    putchar('\n');
}

bool lks_flush_output(lks_error *err) {
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           lks_fail(err, LKS_EIO, "cannot write to standard output: %s", strerror(errno));
}

lks_label lks_size_label(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < LKS_COUNT(units); unit++)
        amount /= 1024;
    int decimals = unit == 0 || amount >= 100 ? 0 : amount >= 10 ? 1 : 2;
    lks_label label;
    snprintf(label.text, sizeof label.text, "%.*f %s", decimals, amount, units[unit]);
    return label;
}

lks_label lks_text_label(const json_t *object, const char *key) {
    lks_label label;
    snprintf(label.text, sizeof label.text, "%s", lks_json_text(object, key));
    lks_utf8_clean_line(label.text);
    return label;
}
