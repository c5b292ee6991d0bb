/* Prints a server's /explain as text, for `hotdesk explain` and `hotdesk bench`. */
#pragma once

#include <jansson.h>

/* Prints the time of each deployment's mean request, as a table. */
void explanation_print_times(json_t *explanation);

/* Prints each finding as a paragraph, and nothing if there are none. */
void explanation_print_findings(json_t *explanation);
