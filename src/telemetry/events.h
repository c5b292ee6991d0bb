/* The most recent things that were done or waited for, each with its reason. Zeroed means empty. */
#pragma once

#include <jansson.h>

enum { EVENTS_MAX = 200 };

struct events {
    struct event {
        double time_s; /* Since 1970. */
        char *text;
    } recent[EVENTS_MAX];
    size_t count; /* Ever. */
};

/* Logs it too. Takes `text`. */
void events_add(struct events *events, char *text);

/* Oldest first. */
json_t *events_describe(const struct events *events);

void events_fini(struct events *events);
