#include "proto/private.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void lks_private_report(const lks_error *failure) {
    if (failure)
        printf("%d %s\n", (int)(failure->code == LKS_OK ? LKS_EINTERNAL : failure->code), failure->text);
    else
        printf("%d ready\n", LKS_OK);
    fflush(stdout);
}

bool lks_private_parse(const char *line, lks_error *err) {
    char *text = NULL;
    long code = strtol(line, &text, 10);
    if (text == line || *text != ' ' || code < LKS_OK || code > LKS_EINTERNAL)
        return lks_fail(err, LKS_EINTERNAL, "lockstepd gave an unreadable report: %s", line);
    if (code == LKS_OK)
        return true;
    text++;
    return lks_fail(err, (lks_code)code, "%.*s", (int)strcspn(text, "\n"), text);
}
