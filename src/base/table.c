#include "base/table.h"

#include "base/alloc.h"

#include <assert.h>
#include <stdlib.h>

struct table_row {
    void *item;
    uint32_t generation, next_free;
};

void table_fini(struct table *table)
{
    free(table->rows);
    *table = (struct table){0};
}

uint64_t table_add(struct table *table, void *item)
{
    if (!table->first_free) {
        if (table->count == table->capacity) {
            table->capacity = table->capacity ? 2 * table->capacity : 64;
            table->rows = alloc_resize(table->rows, table->capacity * sizeof *table->rows);
        }
        table->rows[table->count++] = (struct table_row){0};
        table->first_free = table->count;
    }
    uint32_t number = table->first_free;
    struct table_row *row = &table->rows[number - 1];
    table->first_free = row->next_free;
    row->item = item;
    table->items++;
    return (uint64_t)row->generation << 32 | number;
}

void *table_find(const struct table *table, uint64_t id)
{
    uint32_t index = (uint32_t)id - 1;
    if (index >= table->count || table->rows[index].generation != id >> 32)
        return NULL;
    return table->rows[index].item;
}

void table_remove(struct table *table, uint64_t id)
{
    assert(table_find(table, id));
    struct table_row *row = &table->rows[(uint32_t)id - 1];
    *row = (struct table_row){.generation = row->generation + 1, .next_free = table->first_free};
    table->first_free = (uint32_t)id;
    table->items--;
}
