/* Output that is printed again and again, for `--watch`. */
#pragma once

#include <stdbool.h>

/* Calls `print` once a second until it returns false. On a terminal, each call's output takes the
 * place of the last. Ctrl-C ends the process, and leaves the last on the screen. */
void screen_watch(bool (*print)(void *context), void *context);
