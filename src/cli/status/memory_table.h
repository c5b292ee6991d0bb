/* The report of memory_tally(), for people. */
#pragma once

#include <jansson.h>

void memory_table_print(json_t *report);
