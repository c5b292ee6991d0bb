#include "telemetry/events.h"

#include "base/log.h"

#include <stdlib.h>
#include <time.h>

void events_add(struct events *events, char *text)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    double time_s = (double)now.tv_sec + (double)now.tv_nsec / 1e9;
    if (!events->recent)
        events->recent = json_array();
    json_array_append_new(events->recent, json_pack("{sf ss}", "time", time_s, "text", text));
    if (json_array_size(events->recent) > EVENTS_MAX)
        json_array_remove(events->recent, 0);
    log_info("%s", text);
    free(text);
}

json_t *events_describe(const struct events *events)
{
    return events->recent ? json_copy(events->recent) : json_array();
}

void events_fini(struct events *events)
{
    json_decref(events->recent);
}
