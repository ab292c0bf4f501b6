#include "daemon/text/grammar/formats.h"

#include <string.h>

#include "proto/error.h"

#define DATE                                                                                                 \
    "([1-9]\\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|"      \
    "([1-9]\\d(0[48]|[2468][048]|[13579][26])|2000)-02-29)"
#define HOURS_AND_MINUTES "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOURS_AND_MINUTES ":[0-5]\\d(\\.\\d{1,6})?(Z|[+-]" HOURS_AND_MINUTES ")"
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9]|-[a-zA-Z0-9]){0,19}"
#define HOST LABEL "(\\." LABEL "){0,5}"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define URI_TEXT "([-\\w.~!$&'()*+,;=:@/?]|%[0-9a-fA-F]{2})*"

const char *lks_format_pattern(const char *format) {
    static const char *const patterns[][2] = {
        {"date", DATE "$"},
        {"time", TIME "$"},
        {"date-time", DATE "T" TIME "$"},
        {"duration",
         "P(\\d{1,4}[YMWD]|(\\d{1,4}D)?T(\\d{1,4}H(\\d{1,4}M)?|\\d{1,4}M(\\d{1,4}S)?|\\d{1,6}S))$"},
        {"email", "[-\\w+]{1,20}(\\.[-\\w+]{1,20}){0,2}@" LABEL "(\\." LABEL "){0,2}\\.[a-z]{2,12}$"},
        {"hostname", HOST "$"},
        {"ipv4", OCTET "(\\." OCTET "){3}$"},
        {"ipv6", "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}$"},
        {"uri", "[a-z]{2,10}://" HOST "(:[1-9]\\d{0,3})?(/" URI_TEXT ")?(#" URI_TEXT ")?$"},
        {"uuid4", "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"},
        {"binary", ""},
        {"password", ""},
        {"path", ""},
        {"file-path", ""},
        {"directory-path", ""},
        {"uuid", "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"},
    };
    for (size_t i = 0; i < LKS_COUNT(patterns); i++)
        if (strcmp(patterns[i][0], format) == 0)
            return patterns[i][1];
    return NULL;
}
