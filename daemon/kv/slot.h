/* daemon/kv/slot.h: the record of one page's or checkpoint's room in the arena or on a device. */
#ifndef LKS_DAEMON_KV_SLOT_H
#define LKS_DAEMON_KV_SLOT_H

#include "daemon/layout/layout.h"
#include "proto/digest.h"

#define LKS_NO_SLOT UINT32_MAX

typedef struct {
    /* The pool's user keeps these. */
    lks_segments valid;   /* the layers whose rows are all there, and will never change */
    lks_segments filling; /* those that a copy or a read is bringing */
    uint32_t depth;       /* the page's index in its sequence, or that of a checkpoint's last page */
    bool is_private;      /* it may not go to disk */
    bool is_interim;      /* a checkpoint that its sequence's next will replace: not for the disk yet */
    bool has_met_disk;    /* in a mirror: since its last use, the disk has had the page or been offered it */

    /* The pool keeps these. */
    bool has_key;
    lks_digest key;
    uint32_t users; /* sequences */
    uint32_t pins;  /* jobs and copies */
    uint32_t next_in_bucket;

    /* Eviction keeps these. */
    uint8_t worth;     /* log2 of the pages that would be lost with it, and more after each return */
    bool has_returned; /* soon after its eviction */
    bool is_proven;    /* it has shown that it is needed again, so it never gives way early */
    uint32_t older, newer;
    uint64_t last_use;
} lks_slot;

#endif
