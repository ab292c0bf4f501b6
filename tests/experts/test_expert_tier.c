/* Tiers of random shapes under random use. */
#include "tests/engine/check.h"

#include <sys/param.h>

#include "proto/error.h"
#include "worker/experts/tier.h"

#define MOST_LAYERS 5
#define MOST_EXPERTS 40

typedef struct {
    uint64_t seed, budget;
    size_t sizes[MOST_LAYERS];
    double heat[MOST_LAYERS * MOST_EXPERTS];
    uint32_t n_ids;
    lks_expert_tier tier;
} trial;

static void open_trial(trial *self) {
    lks_expert_census census = {.expert_bytes = self->sizes};
    census.n_layers = 1 + random_below(&self->seed, MOST_LAYERS);
    census.n_experts = 4 + random_below(&self->seed, MOST_EXPERTS - 3);
    self->n_ids = census.n_layers * census.n_experts;
    size_t largest = 0, all = 0;
    for (uint32_t i = 0; i < census.n_layers; i++) {
        self->sizes[i] = (size_t)LKS_EXPERT_ALIGNMENT * (1 + 3 * random_below(&self->seed, 3));
        largest = MAX(largest, self->sizes[i]);
        all += self->sizes[i] * census.n_experts;
    }
    uint32_t least = 1 + random_below(&self->seed, 4);
    uint64_t budgets[] = {0, all - 1, all, random_below(&self->seed, (uint32_t)(2 * all))};
    self->budget = budgets[random_below(&self->seed, LKS_COUNT(budgets))];
    self->budget = MAX(self->budget, least * largest);
    assert_true(lks_tier_open(&self->tier, &census, self->heat, self->budget, least));
    assert_true(self->budget >= all ? self->tier.n_slots == self->n_ids : self->tier.n_transit >= least);
    assert_true(self->tier.bytes <= self->budget);
}

static void check_slots(const trial *self) {
    const lks_expert_tier *tier = &self->tier;
    uint32_t n_found = 0;
    for (uint32_t id = 0; id < self->n_ids; id++) {
        const lks_expert_slot *slot = lks_tier_find(tier, id);
        if (!slot)
            continue;
        size_t end = slot + 1 < tier->slots + tier->n_slots ? slot[1].offset : tier->bytes;
        assert_true(slot->expert == id && slot->offset + self->sizes[id / tier->census.n_experts] <= end);
        n_found++;
    }
    for (uint32_t i = 0; i < tier->n_slots; i++)
        n_found -= tier->slots[i].expert != LKS_NO_EXPERT;
    assert_int_equal(n_found, 0);
}

/* A refusal must end with some release, or a layer would wait for ever. */
static void take(trial *self, uint32_t id, bool may_evict) {
    lks_expert_tier *tier = &self->tier;
    lks_expert_slot before[MOST_LAYERS * MOST_EXPERTS * 2] = {0};
    assert_true(tier->n_slots <= LKS_COUNT(before));
    for (uint32_t i = 0; i < tier->n_slots; i++)
        before[i] = tier->slots[i];
    const lks_expert_slot *slot = lks_tier_take(tier, id, may_evict);
    assert_true(slot ? slot == lks_tier_find(tier, id) && slot->holds == 1 : tier->n_transit > 0);
    for (uint32_t i = 0; i < tier->n_slots; i++) {
        uint32_t old = before[i].expert;
        bool is_transit = lks_tier_is_transit(tier, &tier->slots[i]);
        assert_true(slot || !is_transit || before[i].holds > 0);
        if (old != LKS_NO_EXPERT && old != tier->slots[i].expert)
            assert_true(before[i].holds == 0 &&
                        (is_transit || (may_evict && self->heat[old] < self->heat[id])));
    }
}

static void test_random_use(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 200; seed++) {
        trial self = {.seed = seed};
        open_trial(&self);
        for (uint32_t turn = 0; turn < 600; turn++) {
            uint32_t id = random_below(&self.seed, self.n_ids), choice = random_below(&self.seed, 8);
            lks_expert_slot *slot = lks_tier_find(&self.tier, id);
            self.heat[id] += choice % 2;
            if (!slot)
                take(&self, id, choice % 2);
            else if (slot->holds == 0 && choice == 0)
                lks_tier_forget(&self.tier, slot);
            slot = &self.tier.slots[random_below(&self.seed, self.tier.n_slots)];
            if (slot->holds > 0)
                lks_tier_release(&self.tier, slot);
            check_slots(&self);
        }
        lks_tier_close(&self.tier);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_random_use)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
