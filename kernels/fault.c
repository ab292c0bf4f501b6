#include <stdarg.h>
#include <stdio.h>

#include "kernels/backend.h"

bool lks_fault_set(lks_fault *fault, lks_status status, const char *format, ...) {
    fault->status = status;
    va_list args;
    va_start(args, format);
    vsnprintf(fault->text, sizeof fault->text, format, args);
    va_end(args);
    return false;
}
