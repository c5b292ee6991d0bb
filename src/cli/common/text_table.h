/* Text in aligned columns. */
#pragma once

#include <stddef.h>
#include <stdio.h>

struct text_table {
    size_t columns;
    char **cells;
    size_t count;
};

/* Adds the next cell, going along each row in turn. */
void text_table_add(struct text_table *table, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Starts a table with a row of headings, which end with NULL. */
struct text_table text_table_with(const char *const *headings);

/* Prints it and frees it. */
void text_table_print(struct text_table *table, FILE *out);
