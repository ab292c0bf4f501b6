/* The arena, keys, the page pool and eviction. */
#include "tests/engine/check.h"

#include <sys/stat.h>
#include <unistd.h>

#include "daemon/kv/eviction.h"
#include "daemon/kv/key.h"
#include "daemon/kv/pool.h"
#include "proto/arena.h"
#include "proto/job.h"

#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define POOL 160

static void test_the_arena_is_shared_sealed_and_lazy(void **state) {
    (void)state;
    int fd;
    lks_arena_view first, second;
    struct stat status;
    assert_true(lks_arena_create(&fd, NULL));
    assert_false(lks_arena_map(&first, fd, GIB, NULL));
    assert_true(lks_arena_grow(fd, GIB, NULL));
    assert_int_not_equal(ftruncate(fd, MIB), 0);
    assert_true(lks_arena_map(&first, fd, GIB, NULL));
    assert_true(lks_arena_map(&second, fd, GIB, NULL));
    first.base[GIB - 1] = 42;
    assert_int_equal(second.base[GIB - 1], 42);
    assert_int_equal(fstat(fd, &status), 0);
    assert_true((uint64_t)status.st_blocks * 512 <= 2 * MIB);
    lks_arena_unmap(&first);
    lks_arena_unmap(&second);
    close(fd);
}

/* Keys name what is on disk, so these values may never change. They are from Python's hashlib. */
static void test_keys_are_stable(void **state) {
    (void)state;
    uint32_t tokens[LKS_PAGE_ROWS];
    for (uint32_t i = 0; i < LKS_PAGE_ROWS; i++)
        tokens[i] = 1000 * i;
    lks_digest key = lks_key_of_page(lks_key_of_salt("salt", 4), tokens);
    assert_int_equal(key.low, 0x4A181AD6CAAC4E9Du);
    assert_int_equal(key.high, 0x073685A8A0171FDDu);
    uint64_t number = 7;
    assert_false(lks_same_digest(lks_key_of_loner(number), lks_key_of_salt(&number, sizeof number)));
}

static lks_kv_pool *open_pool(uint32_t n_slots, uint32_t retained) {
    lks_kv_pool *pool;
    assert_true(lks_kv_pool_open(&pool, LKS_PAGES, n_slots, retained, NULL));
    return pool;
}

static void test_a_pinned_slot_is_not_reused(void **state) {
    (void)state;
    lks_kv_pool *pool = open_pool(3, 3);
    uint32_t slot = lks_kv_pool_take(pool);
    lks_kv_pool_pin(pool, slot);
    lks_kv_pool_drop(pool, slot);
    assert_int_equal(lks_kv_pool_counts(pool).available, 2);
    assert_int_equal(lks_kv_pool_counts(pool).draining, 1);
    assert_int_not_equal(lks_kv_pool_take(pool), slot);
    lks_kv_pool_unpin(pool, slot);
    assert_int_equal(lks_kv_pool_counts(pool).draining, 0);
    assert_int_equal(lks_kv_pool_take(pool), slot); /* before the untouched one */
    lks_kv_pool_close(pool);
}

/* A request whose first n_shared pages are those of request 0. */
typedef struct {
    uint32_t number, n_pages, n_shared;
} request;

static lks_digest key_of(request one, uint32_t page) {
    return lks_key_of_loner((uint64_t)(page < one.n_shared ? 0 : one.number) << 32 | page);
}

/* Uses the pool as the scheduler does, and returns the pages that were found. */
static uint32_t serve(lks_kv_pool *pool, request one) {
    uint32_t slots[POOL], n_found = 0;
    while (n_found < one.n_pages &&
           (slots[n_found] = lks_kv_pool_find(pool, key_of(one, n_found))) != LKS_NO_SLOT)
        lks_kv_pool_hold(pool, slots[n_found++]);
    for (uint32_t page = n_found; page < one.n_pages; page++) {
        slots[page] = lks_kv_pool_take(pool);
        lks_kv_pool_at(pool, slots[page])->valid = 1;
        lks_kv_pool_name(pool, slots[page], key_of(one, page));
    }
    for (uint32_t page = one.n_pages; page-- > 0;) {
        lks_eviction_rate(lks_kv_pool_at(pool, slots[page]), page, n_found, one.n_pages);
        lks_kv_pool_drop(pool, slots[page]);
    }
    return n_found;
}

static void test_like_requests_lose_their_oldest_tail_first(void **state) {
    (void)state;
    lks_kv_pool *pool = open_pool(POOL, POOL);
    for (uint32_t number = 1; number <= 3; number++)
        serve(pool, (request){number, 60, 0});
    assert_int_equal(serve(pool, (request){2, 60, 0}), 60);
    assert_int_equal(serve(pool, (request){1, 60, 0}), 40);
    lks_kv_pool_close(pool);
}

static void test_side_requests_cannot_flush_a_conversation(void **state) {
    (void)state;
    static const struct {
        request side;
        uint32_t repeats;
    } bursts[] = {{{0, 1, 0}, 1}, {{0, 8, 0}, 1}, {{0, 3, 0}, 2}, {{0, 42, 40}, 1}};
    for (size_t b = 0; b < LKS_COUNT(bursts); b++) {
        lks_kv_pool *pool = open_pool(POOL, POOL);
        request conversation = {0, 140, 0}, side = bursts[b].side;
        serve(pool, conversation);
        for (side.number = 1; side.number < 2000; side.number++)
            for (uint32_t i = 0; i < bursts[b].repeats; i++)
                serve(pool, side);
        assert_int_equal(serve(pool, conversation), conversation.n_pages);
        lks_kv_pool_close(pool);
    }
}

/* Each comes back only after the others have pushed it out. */
static void test_nor_can_side_requests_that_come_round_again(void **state) {
    (void)state;
    static const struct {
        uint32_t n_pages, n_requests, rounds;
    } bursts[] = {{1, 100, 6}, {2, 40, 5}, {4, 30, 4}};
    for (size_t b = 0; b < LKS_COUNT(bursts); b++) {
        lks_kv_pool *pool = open_pool(POOL, POOL);
        request conversation = {0, 140, 0};
        serve(pool, conversation);
        for (uint32_t i = 0; i < bursts[b].rounds * bursts[b].n_requests; i++)
            serve(pool, (request){1 + i % bursts[b].n_requests, bursts[b].n_pages, 0});
        assert_int_equal(serve(pool, conversation), conversation.n_pages);
        lks_kv_pool_close(pool);
    }
}

static void test_a_conversation_that_has_ended_gives_way_to_live_ones(void **state) {
    (void)state;
    lks_kv_pool *pool = open_pool(POOL, POOL);
    serve(pool, (request){0, 150, 0});
    serve(pool, (request){0, 150, 0});
    uint32_t n_found = 0;
    for (uint32_t round = 0; round < 5; round++) {
        n_found = 0;
        for (uint32_t number = 1; number <= 10; number++)
            n_found += serve(pool, (request){number, 12, 0});
    }
    assert_int_equal(n_found, 120);
    lks_kv_pool_close(pool);
}

static void test_the_cache_alone_does_not_grow_past_its_share(void **state) {
    (void)state;
    lks_kv_pool *pool = open_pool(POOL, 20);
    for (uint32_t number = 1; number <= 9; number++)
        serve(pool, (request){number, 10, 0});
    assert_int_equal(lks_kv_pool_counts(pool).cached, 20);
    serve(pool, (request){0, POOL, 0});
    assert_int_equal(lks_kv_pool_counts(pool).cached, POOL);
    lks_kv_pool_close(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_arena_is_shared_sealed_and_lazy),
        cmocka_unit_test(test_keys_are_stable),
        cmocka_unit_test(test_a_pinned_slot_is_not_reused),
        cmocka_unit_test(test_like_requests_lose_their_oldest_tail_first),
        cmocka_unit_test(test_side_requests_cannot_flush_a_conversation),
        cmocka_unit_test(test_nor_can_side_requests_that_come_round_again),
        cmocka_unit_test(test_a_conversation_that_has_ended_gives_way_to_live_ones),
        cmocka_unit_test(test_the_cache_alone_does_not_grow_past_its_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
