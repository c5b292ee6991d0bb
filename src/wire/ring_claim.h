/* A consumer's side of the ring, which ring_memory.h describes. */
#pragma once

#include "wire/ring_memory.h"

#include <stdbool.h>

struct ring_consumer {
    struct ring_memory *memory;
    unsigned ring_index, lane_count;
};

struct ring_capacity {
    uint32_t lanes;    /* A bit for each lane with a free slot. */
    uint32_t running;  /* Slots in use. A busy consumer leaves requests to idle ones. */
    bool was_notified; /* The core chose this consumer, so it leaves nothing to others. */
};

struct ring_outcome {
    bool claimed;
    unsigned lane;
    bool must_notify_core; /* Send WIRE_RING_CHANGED. */
};

/* Claims the oldest eligible offer and copies it to `entry`, or else sets RING_ASLEEP. */
struct ring_outcome ring_claim(struct ring_consumer *consumer, struct ring_capacity capacity,
                               struct ring_entry *entry);

unsigned ring_count_claimable(const struct ring_consumer *consumer, unsigned lane);

/* Whether any other consumer may claim. */
bool ring_has_other_consumers(const struct ring_consumer *consumer);
