#include "daemon/page/page.h"

#include <stdio.h>
#include <string.h>

#define FOLDER "/page/"
/* Even if a model's text became markup, it could run nothing and reach no other host. */
#define POLICY                                                                                               \
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "           \
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

bool lks_send_page_file(lks_http_exchange *exchange) {
    const char *path = lks_http_path(exchange);
    const char *name = strncmp(path, FOLDER, strlen(FOLDER)) == 0 ? path + strlen(FOLDER) : "index.html";
    for (const lks_page_file *file = lks_page_files; file->name; file++) {
        if (strcmp(file->name, name) != 0)
            continue;
        char headers[400];
        snprintf(headers, sizeof headers,
                 "Content-Type: text/%s; charset=utf-8\r\nCache-Control: "
                 "no-cache\r\nContent-Security-Policy: " POLICY "\r\n",
                 strstr(name, ".js")    ? "javascript"
                 : strstr(name, ".css") ? "css"
                                        : "html");
        lks_http_respond(exchange, 200, headers, file->text, strlen(file->text));
        return true;
    }
    return false;
}
