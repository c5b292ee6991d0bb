/* Text in aligned columns. */
#pragma once

#include <stddef.h>
#include <stdio.h>

struct grid {
    size_t columns;
    char **cells;
    size_t count;
};

/* Adds the next cell, going along each row in turn. */
void grid_add(struct grid *grid, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Starts a grid with a row of headings, which end with NULL. */
struct grid grid_with(const char *const *headings);

/* Prints it and frees it. */
void grid_print(struct grid *grid, FILE *out);
