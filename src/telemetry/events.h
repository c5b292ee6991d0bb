/* The server's latest decisions and waits, with their reasons, for status. Zeroed means empty. */
#pragma once

#include <jansson.h>

enum { EVENTS_MAX = 200 };

struct events {
    json_t *recent; /* An array of {"time", "text"}, oldest first. The time is since 1970. */
};

/* Records an event and logs it. Takes `text`. */
void events_add(struct events *events, char *text);

json_t *events_describe(const struct events *events);
void events_fini(struct events *events);
