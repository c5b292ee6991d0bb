/* A replica's side of the ring, which ring_memory.h describes. */
#pragma once

#include "wire/ring_memory.h"

#include <stdbool.h>

struct ring_claimant {
    struct ring_memory *memory;
    unsigned place, lane_count;
};

struct ring_wish {
    uint32_t lanes;   /* A bit for each with a free slot. */
    uint32_t running; /* A replica with work running leaves requests to idle ones, */
    bool was_woken;   /* unless the core, which prefers those too, has chosen it. */
};

struct ring_outcome {
    bool claimed;
    unsigned lane;
    bool tell_core; /* Send WIRE_LOOK. */
};

/* Maps the memory. Returns 0 or a negative errno. */
int ring_claimant_init(struct ring_claimant *claimant, int fd, unsigned place, unsigned lane_count);

/* Claims the oldest offer that it may and copies it to `entry`, or else goes to sleep. */
struct ring_outcome ring_claim(struct ring_claimant *claimant, struct ring_wish wish,
                               struct ring_entry *entry);

void ring_show_running(struct ring_claimant *claimant, uint32_t running);

/* Call it before any of the user's code sees a request. Until then, the core gives the request to
 * another replica if this one dies. */
void ring_show_started(struct ring_claimant *claimant, uint64_t id);

/* Corrects what a sleeper's sign says. It may only take lanes away, or a wake could be lost. */
void ring_show_lanes(struct ring_claimant *claimant, uint32_t lanes);

/* It is ready for more in these lanes, although it runs one of their requests. */
void ring_show_overlap(struct ring_claimant *claimant, uint32_t lanes);

unsigned ring_count_open(const struct ring_claimant *claimant, unsigned lane);

/* Whether any other replica may claim. */
bool ring_has_others(const struct ring_claimant *claimant);
