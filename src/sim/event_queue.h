/* What is due to happen, soonest first. Pure.
 *
 * Events that are due together keep the order in which they were added, so a run can be replayed.
 * The caller owns the events. Zeroed means empty, and for an event, not on the agenda. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct agenda_event {
    void (*happen)(struct agenda_event *event); /* Yours. */
    uint64_t due_ns, order;
    size_t place; /* An index of the heap, which begins at 1; or 0. */
};

struct agenda {
    struct agenda_event **heap;
    size_t count, capacity;
    uint64_t added;
};

void agenda_fini(struct agenda *agenda);

/* Adds the event, or moves it. */
void agenda_set(struct agenda *agenda, struct agenda_event *event, uint64_t due_ns);

/* It need not be on the agenda. */
void agenda_cancel(struct agenda *agenda, struct agenda_event *event);

static inline struct agenda_event *agenda_first(const struct agenda *agenda)
{
    return agenda->count ? agenda->heap[1] : NULL;
}
