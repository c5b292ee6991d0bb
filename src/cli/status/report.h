/* Prints a report from a running server: as text or JSON, and once or again and again. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct screen {
    json_t *(*fetch)(void *context); /* Returns NULL once it has said why. */
    void (*print)(json_t *report);
    void *context;
    bool as_json, watches;
};

/* Returns the exit status. A watch fetches once a second until that fails. On a terminal, each
 * report takes the place of the last. Ctrl-C ends the process, and leaves the last on the screen.
 */
int screen_show(const struct screen *screen);
