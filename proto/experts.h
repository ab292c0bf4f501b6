/* proto/experts.h: what a worker reports of experts that stream. */
#ifndef LKS_PROTO_EXPERTS_H
#define LKS_PROTO_EXPERTS_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { LKS_READING_NOTHING, LKS_READING_URING, LKS_READING_PREAD, LKS_READING_BUFFERED } lks_reading;

/* Zero unless experts stream. */
typedef struct {
    uint32_t cache_slots, ram_slots;
    lks_reading reading;
    bool is_pinned;
} lks_expert_setup;

/* A step that wants an expert, for any number of rows, counts one hit or one miss. */
typedef struct {
    uint64_t hits, misses;
    uint64_t ram_hits; /* copies to the device that needed no read */
    uint64_t bytes_read, bytes_sent, waves;
} lks_expert_counts;

static inline void lks_add_expert_counts(lks_expert_counts *sum, const lks_expert_counts *more) {
    sum->hits += more->hits;
    sum->misses += more->misses;
    sum->ram_hits += more->ram_hits;
    sum->bytes_read += more->bytes_read;
    sum->bytes_sent += more->bytes_sent;
    sum->waves += more->waves;
}

#endif
