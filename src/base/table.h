/* Ids for pointers, so that a late message about something that is gone finds nothing.
 *
 * Every operation is O(1). An id is never 0, and comes round again only after 2^32 reuses of its
 * row. Zeroed means empty. */
#pragma once

#include <stdint.h>

struct table {
    struct table_row *rows;
    uint32_t count, capacity; /* Of rows. */
    uint32_t items;
    uint32_t first_free; /* An index plus one, or 0. */
};

void table_fini(struct table *table);
uint64_t table_add(struct table *table, void *item);
void table_remove(struct table *table, uint64_t id);

/* NULL for any id that is not in the table. */
void *table_find(const struct table *table, uint64_t id);
