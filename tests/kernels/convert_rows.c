/* usage: convert_rows decode|quantize|check GGUF_TYPE_ID COLS. Converts rows from standard input to standard
 * output, between the file's layout and f32. Exit status 1 is a row that was refused. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/quant/quantize.h"

#define MAX_COLS 4096

int main(int argc, char **argv) {
    static float wide[MAX_COLS];
    static uint8_t packed[MAX_COLS * sizeof(float)];
    const lks_type_info *info = argc == 4 ? lks_type_find((uint32_t)strtoul(argv[2], NULL, 10)) : NULL;
    size_t cols = info ? strtoul(argv[3], NULL, 10) : 0;
    if (cols == 0 || cols > MAX_COLS)
        return 2;
    size_t row_bytes = lks_row_bytes(info->type, cols);
    if (strcmp(argv[1], "decode") == 0) {
        while (fread(packed, row_bytes, 1, stdin) == 1) {
            lks_row_to_f32(info->type, packed, cols, wide);
            if (fwrite(wide, sizeof(float), cols, stdout) != cols)
                return 2;
        }
        return 0;
    }
    if (strcmp(argv[1], "check") == 0) {
        while (fread(packed, row_bytes, 1, stdin) == 1)
            if (!lks_row_is_finite(info->type, packed, cols))
                return 1;
        return 0;
    }
    while (fread(wide, sizeof(float), cols, stdin) == cols) {
        if (!lks_quantize_row(info->type, wide, cols, packed))
            return 1;
        if (fwrite(packed, row_bytes, 1, stdout) != 1)
            return 2;
    }
    return 0;
}
