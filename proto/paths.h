/* proto/paths.h: where the programs find each other. */
#ifndef LKS_PROTO_PATHS_H
#define LKS_PROTO_PATHS_H

#include <stddef.h>

#include "proto/error.h"

#define LKS_PATH_BYTES 4096
#define LKS_SOCKET_PATH_BYTES 108 /* with the NUL */

/* $XDG_RUNTIME_DIR/lockstep, else lockstep-UID in /tmp, or in /dev/shm if /tmp is read-only. Creates it with
 * mode 0700, and refuses one that is a link, is another user's or is open to others. */
bool lks_runtime_folder(char *path, size_t size, lks_error *err);
/* lockstep.sock in the runtime folder. */
bool lks_default_socket(char *path, size_t size, lks_error *err);
/* Creates a new 0700 folder in the runtime folder, short enough to hold sockets with names of up to 32 bytes.
 * The caller removes it. */
bool lks_private_folder(char *path, size_t size, lks_error *err);
/* The same in two parts. */
bool lks_name_private_folder(char *path, size_t size, lks_error *err);
bool lks_make_private_folder(const char *path, lks_error *err);
/* The program `name` in the folder of the running executable. Fails if it is not there. */
bool lks_sibling_program(char *path, size_t size, const char *name, lks_error *err);
bool lks_worker_program(const char *backend, char path[LKS_PATH_BYTES], lks_error *err);

#endif
