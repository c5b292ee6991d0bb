#include "sim/event_queue.h"

#include "base/alloc.h"

#include <stdbool.h>
#include <stdlib.h>

void event_queue_fini(struct event_queue *events)
{
    free(events->heap);
}

static bool precedes(const struct sim_event *a, const struct sim_event *b)
{
    return a->due_ns != b->due_ns ? a->due_ns < b->due_ns : a->order < b->order;
}

static void put(struct event_queue *events, struct sim_event *event, size_t place)
{
    events->heap[place] = event;
    event->place = place;
}

/* Moves the hole at `place` up or down to where `event` belongs, and fills it. */
static void sift(struct event_queue *events, struct sim_event *event, size_t place)
{
    struct sim_event **heap = events->heap;

    for (; place > 1 && precedes(event, heap[place / 2]); place /= 2)
        put(events, heap[place / 2], place);
    for (size_t child; (child = 2 * place) <= events->count; place = child) {
        child += child < events->count && precedes(heap[child + 1], heap[child]);
        if (precedes(event, heap[child]))
            break;
        put(events, heap[child], place);
    }
    put(events, event, place);
}

void event_queue_set(struct event_queue *events, struct sim_event *event, uint64_t due_ns)
{
    if (events->count + 1 >= events->capacity) {
        events->capacity = 2 * events->capacity + 16;
        events->heap = alloc_resize(events->heap, events->capacity * sizeof *events->heap);
    }
    event->due_ns = due_ns;
    event->order = events->added++;
    sift(events, event, event->place ? event->place : ++events->count);
}

void event_queue_cancel(struct event_queue *events, struct sim_event *event)
{
    if (!event->place)
        return;
    struct sim_event *last = events->heap[events->count--];
    if (last != event)
        sift(events, last, event->place);
    event->place = 0;
}
