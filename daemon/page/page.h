/* daemon/page/page.h: the page at /, whose files are compiled into the daemon as they are. */
#ifndef LKS_DAEMON_PAGE_PAGE_H
#define LKS_DAEMON_PAGE_PAGE_H

#include "daemon/http/server.h"

typedef struct {
    const char *name, *text;
} lks_page_file;

extern const lks_page_file lks_page_files[]; /* ended by one without a name */

/* Answers a request for / or /page/NAME. Returns false, and does nothing, if there is no such file. */
bool lks_send_page_file(lks_http_exchange *exchange);

#endif
