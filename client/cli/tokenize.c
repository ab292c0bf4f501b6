#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/commands.h"
#include "client/cli/io.h"
#include "client/cli/session.h"

bool lks_command_tokenize(const lks_options *options, lks_error *err) {
    lks_buffer text = {0};
    lks_session session = {0};
    uint32_t *ids = NULL;
    size_t count = 0;
    bool ok = lks_read_input("-", &text, err) && lks_session_open(&session, options, err) &&
              lks_tokenize(session.channel, text.data, text.size, false, &ids, &count, err);
    lks_session_close(&session);
    for (size_t i = 0; i < count; i++)
        printf("%s%" PRIu32, i ? " " : "", ids[i]);
    if (ok)
        putchar('\n');
    free(ids);
    lks_buffer_free(&text);
    return ok;
}
