#include "sim/event_queue.h"

#include "base/alloc.h"

#include <stdbool.h>
#include <stdlib.h>

void agenda_fini(struct agenda *agenda)
{
    free(agenda->heap);
}

static bool precedes(const struct agenda_event *a, const struct agenda_event *b)
{
    return a->due_ns != b->due_ns ? a->due_ns < b->due_ns : a->order < b->order;
}

static void put(struct agenda *agenda, struct agenda_event *event, size_t place)
{
    agenda->heap[place] = event;
    event->place = place;
}

/* Moves the hole at `place` up or down to where `event` belongs, and fills it. */
static void sift(struct agenda *agenda, struct agenda_event *event, size_t place)
{
    struct agenda_event **heap = agenda->heap;

    for (; place > 1 && precedes(event, heap[place / 2]); place /= 2)
        put(agenda, heap[place / 2], place);
    for (size_t child; (child = 2 * place) <= agenda->count; place = child) {
        child += child < agenda->count && precedes(heap[child + 1], heap[child]);
        if (precedes(event, heap[child]))
            break;
        put(agenda, heap[child], place);
    }
    put(agenda, event, place);
}

void agenda_set(struct agenda *agenda, struct agenda_event *event, uint64_t due_ns)
{
    if (agenda->count + 1 >= agenda->capacity) {
        agenda->capacity = 2 * agenda->capacity + 16;
        agenda->heap = alloc_resize(agenda->heap, agenda->capacity * sizeof *agenda->heap);
    }
    event->due_ns = due_ns;
    event->order = agenda->added++;
    sift(agenda, event, event->place ? event->place : ++agenda->count);
}

void agenda_cancel(struct agenda *agenda, struct agenda_event *event)
{
    if (!event->place)
        return;
    struct agenda_event *last = agenda->heap[agenda->count--];
    if (last != event)
        sift(agenda, last, event->place);
    event->place = 0;
}
