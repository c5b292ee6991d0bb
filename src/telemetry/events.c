#include "telemetry/events.h"

#include "base/alloc.h"
#include "base/log.h"

#include <stdlib.h>
#include <time.h>

void events_add(struct events *events, char *text)
{
    struct event *event = &events->recent[events->count++ % EVENTS_MAX];
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    event->time_s = (double)now.tv_sec + (double)now.tv_nsec / 1e9;
    alloc_replace(&event->text, text);
    log_info("%s", text);
}

json_t *events_describe(const struct events *events)
{
    json_t *all = json_array();

    for (size_t i = events->count > EVENTS_MAX ? events->count - EVENTS_MAX : 0; i < events->count;
         i++) {
        const struct event *event = &events->recent[i % EVENTS_MAX];
        json_array_append_new(all,
                              json_pack("{sf ss}", "time", event->time_s, "text", event->text));
    }
    return all;
}

void events_fini(struct events *events)
{
    for (size_t i = 0; i < EVENTS_MAX; i++)
        free(events->recent[i].text);
}
