/* A table of text in aligned columns, filled cell by cell and row by row. */
#pragma once

#include "base/buffer.h"

#include <stdio.h>

struct text_table {
    size_t columns, count;
    struct buffer *cells;
};

/* Starts a table with a row of headings, which end with NULL. */
struct text_table text_table_with(const char *const *headings);

/* Adds the next cell. Returns its text, which the caller may extend until it adds another cell. */
struct buffer *text_table_add(struct text_table *table, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Prints the table and frees it. */
void text_table_print(struct text_table *table, FILE *out);
