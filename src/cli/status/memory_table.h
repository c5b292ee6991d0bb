/* Prints the result of memory_accounting_report() as a table, and what each replica costs. */
#pragma once

#include <jansson.h>

void memory_table_print(json_t *report);
