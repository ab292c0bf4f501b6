#include "proto/paths.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

/* Leaves room in a socket's path for "/lockstep", a private folder and a name. */
#define MAX_RUNTIME_BASE 56

static bool join(char *path, size_t size, const char *folder, const char *name, lks_error *err) {
    int length = snprintf(path, size, "%s/%s", folder, name);
    if (length < 0 || (size_t)length >= size)
        return lks_fail(err, LKS_EINVAL, "the path of %s in %s is longer than %zu bytes", name, folder,
                        size - 1);
    return true;
}

/* su and sudo leave another user's XDG_RUNTIME_DIR behind, and containers one that does not exist. */
static const char *usable_xdg_folder(void) {
    const char *folder = secure_getenv("XDG_RUNTIME_DIR");
    struct stat info;
    if (!folder || folder[0] != '/' || strlen(folder) > MAX_RUNTIME_BASE || stat(folder, &info) != 0)
        return NULL;
    return S_ISDIR(info.st_mode) && info.st_uid == geteuid() && access(folder, W_OK) == 0 ? folder : NULL;
}

/* A container with a read-only root still has a /dev/shm, and sockets take none of its space. */
static const char *shared_folder(void) {
    return access("/tmp", W_OK) != 0 && access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp";
}

bool lks_runtime_folder(char *path, size_t size, lks_error *err) {
    const char *xdg = usable_xdg_folder();
    char own_name[32];
    snprintf(own_name, sizeof own_name, "lockstep-%u", (unsigned)geteuid());
    if (!join(path, size, xdg ? xdg : shared_folder(), xdg ? "lockstep" : own_name, err))
        return false;
    struct stat info;
    if ((mkdir(path, 0700) != 0 && errno != EEXIST) || lstat(path, &info) != 0)
        return lks_fail(err, LKS_EIO, "cannot create %s: %s", path, strerror(errno));
    if (!S_ISDIR(info.st_mode))
        return lks_fail(err, LKS_EIO, "%s is not a folder; remove it or set XDG_RUNTIME_DIR", path);
    if (info.st_uid != geteuid())
        return lks_fail(err, LKS_EIO, "%s belongs to user %u; set XDG_RUNTIME_DIR to a folder of your own",
                        path, (unsigned)info.st_uid);
    if (info.st_mode & 077)
        return lks_fail(err, LKS_EIO, "%s is open to other users (mode %03o); it needs mode 700", path,
                        (unsigned)info.st_mode & 0777);
    return true;
}

static bool in_runtime_folder(char *path, size_t size, const char *name, lks_error *err) {
    char folder[LKS_SOCKET_PATH_BYTES];
    return lks_runtime_folder(folder, sizeof folder, err) && join(path, size, folder, name, err);
}

bool lks_default_socket(char *path, size_t size, lks_error *err) {
    return in_runtime_folder(path, size, "lockstep.sock", err);
}

bool lks_name_private_folder(char *path, size_t size, lks_error *err) {
    uint32_t number;
    char name[16];
    if (getrandom(&number, sizeof number, 0) != sizeof number)
        return lks_fail(err, LKS_EIO, "cannot draw a folder's name: %s", strerror(errno));
    snprintf(name, sizeof name, "%08" PRIx32, number);
    return in_runtime_folder(path, size, name, err);
}

bool lks_make_private_folder(const char *path, lks_error *err) {
    return mkdir(path, 0700) == 0 || lks_fail(err, LKS_EIO, "cannot create %s: %s", path, strerror(errno));
}

bool lks_private_folder(char *path, size_t size, lks_error *err) {
    return lks_name_private_folder(path, size, err) && lks_make_private_folder(path, err);
}

bool lks_sibling_program(char *path, size_t size, const char *name, lks_error *err) {
    char self[LKS_PATH_BYTES];
    ssize_t length = readlink("/proc/self/exe", self, sizeof self - 1);
    if (length <= 0)
        return lks_fail(err, LKS_EIO, "cannot find %s: /proc/self/exe: %s", name, strerror(errno));
    self[length] = '\0';
    char *slash = strrchr(self, '/');
    if (slash)
        *slash = '\0';
    if (!join(path, size, self, name, err))
        return false;
    if (access(path, X_OK) != 0)
        return lks_fail(err, LKS_EIO, "cannot run %s: %s", path, strerror(errno));
    return true;
}

bool lks_worker_program(const char *backend, char path[LKS_PATH_BYTES], lks_error *err) {
    char name[32];
    snprintf(name, sizeof name, "lockstep-worker-%s", backend);
    return lks_sibling_program(path, LKS_PATH_BYTES, name, err);
}
