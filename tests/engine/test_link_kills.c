/* A link must close at once, wherever in a message its worker was killed. The program is its own worker. */
#include "tests/engine/check.h"

#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/link.h"

#define KILLS 300
#define HANG_SECONDS 30

static const lks_pinned_message message = {1};

static int flood(const char *folder) {
    lks_link *link;
    if (lks_link_dial(&link, folder, LKS_JOBS_SOCKET, NULL))
        while (lks_link_send(link, LKS_MESSAGE_PINNED, &message, NULL)) {
        }
    return EXIT_FAILURE;
}

static void test_a_link_closes_after_its_worker_is_killed(void **state) {
    (void)state;
    for (int round = 0; round < KILLS; round++) {
        char folder[] = "/tmp/lks-link-XXXXXX", program[] = "/proc/self/exe";
        lks_link *link;
        lks_message_kind kind;
        pid_t pid;
        alarm(HANG_SECONDS);
        assert_non_null(mkdtemp(folder));
        assert_true(lks_link_listen(&link, folder, LKS_JOBS_SOCKET, NULL));
        assert_int_equal(posix_spawn(&pid, program, NULL, NULL, (char *[]){program, folder, NULL}, environ),
                         0);
        bool is_polled = round % 2;
        lks_link_set_polled(link, is_polled);
        for (int left = 1 + round % 23; left > 0;) {
            if (!is_polled || !lks_link_poll(link))
                poll(&(struct pollfd){.fd = lks_link_fd(link), .events = POLLIN}, 1, is_polled ? 1 : -1);
            left -= lks_link_receive(link, false, &kind, NULL) == LKS_LINK_MESSAGE;
        }
        kill(pid, SIGKILL);
        assert_int_equal(waitpid(pid, NULL, 0), pid);
        lks_link_poll(link);
        assert_int_not_equal(lks_link_receive(link, false, &kind, NULL), LKS_LINK_BROKEN);
        assert_true(lks_link_send(link, LKS_MESSAGE_PINNED, &message, NULL));
        lks_link_close(link);
        lks_link_remove_folder(folder);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_a_link_closes_after_its_worker_is_killed)};
    return argc > 1 ? flood(argv[1]) : cmocka_run_group_tests(tests, NULL, NULL);
}
