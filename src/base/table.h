/* Maps ids to pointers, so that a late message about something that is gone finds nothing.
 *
 * Every operation is O(1). An id is never 0, and repeats only after 2^32 reuses of its
 * row. Zeroed means empty. */
#pragma once

#include <stdint.h>

struct table {
    struct table_row *rows;
    uint32_t count, capacity; /* Rows ever used, and rows allocated. */
    uint32_t items;           /* Rows in use. */
    uint32_t first_free;      /* The first free row's index plus one, or 0. */
};

void table_fini(struct table *table);
uint64_t table_add(struct table *table, void *item);
void table_remove(struct table *table, uint64_t id);

/* Returns NULL for any id that is not in the table. */
void *table_find(const struct table *table, uint64_t id);
