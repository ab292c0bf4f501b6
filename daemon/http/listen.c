/* The listening sockets. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/http/internal.h"

/* Between bind and listen a socket looks stale, so daemons that start together take turns. Anyone can lock
 * a shared folder, so the wait is bounded. Returns a descriptor to close, or -1. */
static int lock_folder_of(struct sockaddr_un address) {
    int folder = open(dirname(address.sun_path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (int tries = 0; folder >= 0 && tries < 200; tries++) {
        if (flock(folder, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
            break;
        uv_sleep(5);
    }
    return folder;
}

static int open_unix_socket(void) {
    return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static bool fail_on_path(const char *path, const char *cause, lks_error *err) {
    return lks_fail(err, LKS_EIO, "cannot listen on %s: %s", path, cause);
}

static bool clear_path(const struct sockaddr_un *address, lks_error *err) {
    const char *path = address->sun_path;
    struct stat file;
    if (lstat(path, &file) != 0)
        return true;
    if (!S_ISSOCK(file.st_mode))
        return fail_on_path(path, "it exists and is not a socket", err);
    int probe = open_unix_socket();
    if (probe < 0)
        return fail_on_path(path, strerror(errno), err);
    int answer = connect(probe, (const struct sockaddr *)address, sizeof *address) == 0 ? 0 : errno;
    close(probe);
    if (answer == 0 || answer == EAGAIN)
        return fail_on_path(path, "another daemon is already serving there", err);
    if (answer != ECONNREFUSED && answer != ENOENT)
        return fail_on_path(path, strerror(answer), err);
    return unlink(path) == 0 || errno == ENOENT || fail_on_path(path, strerror(errno), err);
}

/* The socket is bound here and not by libuv, which on closing would unlink whatever then has the name. */
static bool bind_and_listen(lks_http_server *server, const struct sockaddr_un *address, lks_error *err) {
    const char *path = address->sun_path;
    int fd = open_unix_socket();
    if (fd < 0)
        return fail_on_path(path, strerror(errno), err);
    int status = uv_pipe_open(&server->unix_listener, fd);
    if (status != 0) {
        close(fd);
        return fail_on_path(path, uv_strerror(status), err);
    }
    if (bind(fd, (const struct sockaddr *)address, sizeof *address) != 0 ||
        lstat(path, &server->socket_file) != 0)
        return fail_on_path(path, strerror(errno), err);
    memcpy(server->address.socket, path, sizeof server->address.socket);
    /* Nobody can connect before listen, so the mode is never too wide while it matters. */
    if (chmod(path, 0600) != 0 || listen(fd, SOMAXCONN) != 0)
        return fail_on_path(path, strerror(errno), err);
    status = uv_listen((uv_stream_t *)&server->unix_listener, SOMAXCONN, lks_http_accept);
    return status == 0 || fail_on_path(path, uv_strerror(status), err);
}

bool lks_http_listen_unix(lks_http_server *server, const char *path, lks_error *err) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(path);
    if (length == 0 || length >= sizeof address.sun_path)
        return lks_fail(err, LKS_EINVAL, "a socket's path must have 1 to %zu bytes, and this one has %zu: %s",
                        sizeof address.sun_path - 1, length, path);
    memcpy(address.sun_path, path, length + 1);
    int lock = lock_folder_of(address);
    bool listening = clear_path(&address, err) && bind_and_listen(server, &address, err);
    if (lock >= 0)
        close(lock);
    return listening;
}

static int record_tcp_address(lks_http_server *server) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } bound = {0};
    int size = sizeof bound;
    int status = uv_tcp_getsockname(&server->tcp_listener, &bound.any, &size);
    if (status != 0)
        return status;
    lks_http_address *address = &server->address;
    if (bound.any.sa_family == AF_INET6) {
        address->port = ntohs(bound.v6.sin6_port);
        address->loopback = IN6_IS_ADDR_LOOPBACK(&bound.v6.sin6_addr);
        return uv_ip6_name(&bound.v6, address->host, sizeof address->host);
    }
    address->port = ntohs(bound.v4.sin_port);
    address->loopback = ntohl(bound.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return uv_ip4_name(&bound.v4, address->host, sizeof address->host);
}

/* A name with both kinds of address gets IPv4, which every client can reach. */
static const struct sockaddr *choose_address(const struct addrinfo *found) {
    while (found->ai_family != AF_INET && found->ai_next)
        found = found->ai_next;
    return found->ai_addr;
}

bool lks_http_listen_tcp(lks_http_server *server, const char *host, unsigned port, lks_error *err) {
    char service[16];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found = NULL;
    int status = getaddrinfo(host, service, &hints, &found);
    if (status != 0)
        return lks_fail(err, LKS_EIO, "cannot listen on %s: %s", host, gai_strerror(status));
    status = uv_tcp_bind(&server->tcp_listener, choose_address(found), 0);
    freeaddrinfo(found);
    if (status == 0)
        status = uv_listen((uv_stream_t *)&server->tcp_listener, SOMAXCONN, lks_http_accept);
    if (status == 0)
        status = record_tcp_address(server);
    return status == 0 ||
           lks_fail(err, LKS_EIO, "cannot listen on %s port %u: %s", host, port, uv_strerror(status));
}

void lks_http_close_listeners(lks_http_server *server) {
    /* Someone may have removed our socket and put another in its place. */
    struct stat file;
    if (server->address.socket[0] && lstat(server->address.socket, &file) == 0 &&
        file.st_dev == server->socket_file.st_dev && file.st_ino == server->socket_file.st_ino)
        unlink(server->address.socket);
    uv_close((uv_handle_t *)&server->unix_listener, NULL);
    uv_close((uv_handle_t *)&server->tcp_listener, NULL);
}
