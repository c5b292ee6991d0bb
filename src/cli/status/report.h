/* Prints a report from a running server: as text or JSON, and once or every second. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct report {
    json_t *(*fetch)(void *context); /* Returns NULL after logging an error. */
    void (*print)(json_t *json);
    void *context;
    bool as_json, watches;
};

/* Returns the exit status. With `watches`, it runs until a fetch fails or Ctrl-C ends the process,
 * and on a terminal each report replaces the last. */
int report_show(const struct report *report);
