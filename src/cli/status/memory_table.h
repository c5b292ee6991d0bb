/* The report of memory_accounting_report(), for people. */
#pragma once

#include <jansson.h>

void memory_table_print(json_t *report);
