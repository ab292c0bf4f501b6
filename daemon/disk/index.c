#include "daemon/disk/index.h"

#include <stdlib.h>
#include <xxhash.h>

#define NO_POSITION UINT32_MAX
#define SHORT_GAP 2    /* in length classes: a quarter as long is short, and over half as long is not */
#define SHORT_SHARE 16 /* Short requests go first once they hold one part in this many of the limit. */

/* ---- Heaps ---- */

/* A request gives all its pages one time, and a page's predecessors are used whenever it is. So in this order
 * no page comes before its successor. */
static bool goes_before(const lks_disk_entry *a, const lks_disk_entry *b) {
    return a->use.time != b->use.time ? a->use.time < b->use.time : a->depth > b->depth;
}

static void heap_put(lks_disk_heap *heap, uint32_t position, lks_disk_node *node) {
    heap->items[position] = node;
    node->position = position;
}

static void heap_settle(lks_disk_heap *heap, uint32_t at, lks_disk_node *node) {
    for (; at > 0 && goes_before(&node->entry, &heap->items[(at - 1) / 2]->entry); at = (at - 1) / 2)
        heap_put(heap, at, heap->items[(at - 1) / 2]);
    for (uint32_t child; (child = 2 * at + 1) < heap->count; at = child) {
        if (child + 1 < heap->count &&
            goes_before(&heap->items[child + 1]->entry, &heap->items[child]->entry))
            child++;
        if (!goes_before(&heap->items[child]->entry, &node->entry))
            break;
        heap_put(heap, at, heap->items[child]);
    }
    heap_put(heap, at, node);
}

/* Without memory the node stays outside, and cannot be evicted until it next changes. */
static void heap_add(lks_disk_heap *heap, lks_disk_node *node) {
    if (heap->count == heap->capacity) {
        uint32_t capacity = heap->capacity ? 2 * heap->capacity : 16;
        lks_disk_node **items = realloc(heap->items, capacity * sizeof(lks_disk_node *));
        if (!items)
            return;
        heap->items = items;
        heap->capacity = capacity;
    }
    heap->bytes += lks_disk_cost(&node->entry);
    heap_settle(heap, heap->count++, node);
}

static void heap_remove(lks_disk_heap *heap, lks_disk_node *node) {
    lks_disk_node *last = heap->items[--heap->count];
    if (last != node)
        heap_settle(heap, node->position, last);
    heap->bytes -= lks_disk_cost(&node->entry);
    node->position = NO_POSITION;
}

static lks_disk_heap *heap_of(lks_entry_index *index, const lks_disk_node *node) {
    lks_disk_use use = node->entry.use;
    return node->state == LKS_DISK_STORED ? &index->stored[use.length_class][use.was_read] : &index->expected;
}

static bool takes_space(const lks_disk_node *node) {
    return node->state == LKS_DISK_STORED || node->state == LKS_DISK_WRITING;
}

static void enter(lks_entry_index *index, lks_disk_node *node) {
    if (node->state == LKS_DISK_STORED || node->state == LKS_DISK_EXPECTED)
        heap_add(heap_of(index, node), node);
    if (takes_space(node)) {
        index->bytes += lks_disk_cost(&node->entry);
        index->entries++;
    }
}

static void leave(lks_entry_index *index, lks_disk_node *node) {
    if (node->position != NO_POSITION)
        heap_remove(heap_of(index, node), node);
    if (takes_space(node)) {
        index->bytes -= lks_disk_cost(&node->entry);
        index->entries--;
    }
}

/* ---- Tables ---- */

static lks_disk_node **bucket_of(const lks_disk_table *table, lks_digest model, lks_digest key) {
    lks_digest name[] = {model, key};
    return &table->buckets[XXH3_64bits(name, sizeof name) & (table->n_buckets - 1)];
}

static void table_add(lks_disk_table *table, lks_disk_node *node) {
    lks_disk_node **bucket = bucket_of(table, node->entry.model, node->entry.key);
    node->next = *bucket;
    *bucket = node;
    table->count++;
}

static bool table_make_room(lks_disk_table *table) {
    if (table->count < table->n_buckets)
        return true;
    lks_disk_table larger = {.n_buckets = table->n_buckets ? 2 * table->n_buckets : 8};
    if (!(larger.buckets = calloc(larger.n_buckets, sizeof(lks_disk_node *))))
        return false;
    for (uint32_t i = 0; i < table->n_buckets; i++)
        for (lks_disk_node *node = table->buckets[i], *next; node; node = next) {
            next = node->next;
            table_add(&larger, node);
        }
    free(table->buckets);
    *table = larger;
    return true;
}

lks_disk_node *lks_entry_index_find(const lks_entry_index *index, lks_digest model, lks_digest key) {
    const lks_disk_table *table = &index->tables[lks_disk_shard(key)];
    lks_disk_node *node = table->n_buckets ? *bucket_of(table, model, key) : NULL;
    while (node && !(lks_same_digest(node->entry.key, key) && lks_same_digest(node->entry.model, model)))
        node = node->next;
    return node;
}

lks_disk_node *lks_entry_index_set(lks_entry_index *index, lks_disk_entry entry, lks_disk_state state) {
    lks_disk_node *node = lks_entry_index_find(index, entry.model, entry.key);
    if (node) {
        leave(index, node);
        node->entry = entry;
    } else {
        if (index->expected.count >= LKS_DISK_MAX_EXPECTED)
            lks_entry_index_remove(index, index->expected.items[0]);
        lks_disk_table *table = &index->tables[lks_disk_shard(entry.key)];
        if (!table_make_room(table) || !(node = malloc(sizeof *node)))
            return NULL;
        *node = (lks_disk_node){.entry = entry, .position = NO_POSITION};
        table_add(table, node);
    }
    node->state = (uint8_t)state;
    enter(index, node);
    return node;
}

void lks_entry_index_remove(lks_entry_index *index, lks_disk_node *node) {
    lks_disk_table *table = &index->tables[lks_disk_shard(node->entry.key)];
    lks_disk_node **link = bucket_of(table, node->entry.model, node->entry.key);
    while (*link != node)
        link = &(*link)->next;
    *link = node->next;
    table->count--;
    leave(index, node);
    if (node->needs_touch)
        LIST_REMOVE(node, touches);
    free(node);
}

void lks_entry_index_keep_listed(lks_entry_index *index, unsigned shard) {
    const lks_disk_table *table = &index->tables[shard];
    for (uint32_t i = 0; i < table->n_buckets; i++)
        for (lks_disk_node *node = table->buckets[i], *next; node; node = next) {
            next = node->next;
            if (node->state == LKS_DISK_STORED && !node->is_listed)
                lks_entry_index_remove(index, node);
            else
                node->is_listed = false;
        }
}

void lks_entry_index_add_touch(lks_entry_index *index, lks_disk_node *node) {
    if (!node->needs_touch)
        LIST_INSERT_HEAD(&index->touches, node, touches);
    node->needs_touch = true;
}

lks_disk_node *lks_entry_index_take_touch(lks_entry_index *index) {
    lks_disk_node *node = LIST_FIRST(&index->touches);
    if (node) {
        LIST_REMOVE(node, touches);
        node->needs_touch = false;
    }
    return node;
}

void lks_entry_index_free(lks_entry_index *index) {
    for (unsigned shard = 0; shard < LKS_DISK_SHARDS; shard++) {
        lks_disk_table *table = &index->tables[shard];
        for (uint32_t i = 0; i < table->n_buckets; i++)
            for (lks_disk_node *node = table->buckets[i], *next; node; node = next) {
                next = node->next;
                free(node);
            }
        free(table->buckets);
    }
    for (unsigned length = 0; length < LKS_DISK_LENGTH_CLASSES; length++) {
        free(index->stored[length][false].items);
        free(index->stored[length][true].items);
    }
    free(index->expected.items);
}

/* ---- Eviction ---- */

static lks_disk_node *earlier(lks_disk_node *best, const lks_disk_heap *heap) {
    return heap->count > 0 && (!best || goes_before(&heap->items[0]->entry, &best->entry)) ? heap->items[0]
                                                                                           : best;
}

/* The oldest page that was never read back and whose request was much shorter, if such pages have had their
 * share. */
static lks_disk_node *shorter_victim(const lks_entry_index *index, const lks_disk_node *than,
                                     uint64_t limit) {
    lks_disk_node *oldest = NULL;
    uint64_t bytes = 0;
    for (unsigned length = 0; length + SHORT_GAP <= than->entry.use.length_class; length++) {
        oldest = earlier(oldest, &index->stored[length][false]);
        bytes += index->stored[length][false].bytes;
    }
    return bytes >= limit / SHORT_SHARE ? oldest : NULL;
}

lks_disk_node *lks_entry_index_victim(const lks_entry_index *index, const lks_disk_entry *newcomer,
                                      uint64_t limit, uint64_t now) {
    lks_disk_node *victim = NULL;
    for (unsigned length = 0; length < LKS_DISK_LENGTH_CLASSES; length++)
        victim = earlier(earlier(victim, &index->stored[length][false]), &index->stored[length][true]);
    if (!victim || (newcomer && !goes_before(&victim->entry, newcomer)))
        return NULL;
    while (victim->entry.use.time + LKS_DISK_STALE_MS > now) {
        lks_disk_node *shorter = shorter_victim(index, victim, limit);
        /* However short a request is, it does not push out its own pages. */
        if (!shorter || (newcomer && shorter->entry.use.time >= newcomer->use.time))
            break;
        victim = shorter;
    }
    return victim;
}
