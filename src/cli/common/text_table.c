#include "cli/common/text_table.h"

#include "base/alloc.h"

#include <stdlib.h>

void text_table_add(struct text_table *table, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    table->cells = alloc_resize(table->cells, (table->count + 1) * sizeof *table->cells);
    table->cells[table->count++] = alloc_vformat(format, arguments);
    va_end(arguments);
}

struct text_table text_table_with(const char *const *headings)
{
    struct text_table table = {0};
    for (; headings[table.columns]; table.columns++)
        text_table_add(&table, "%s", headings[table.columns]);
    return table;
}

static int count_characters(const char *utf8)
{
    int count = 0;
    for (; *utf8; utf8++)
        count += (*utf8 & 0xc0) != 0x80;
    return count;
}

void text_table_print(struct text_table *table, FILE *out)
{
    int *widths = alloc_zeroed(table->columns, sizeof *widths);

    for (size_t i = 0; i < table->count; i++) {
        int width = count_characters(table->cells[i]);
        if (width > widths[i % table->columns])
            widths[i % table->columns] = width;
    }
    for (size_t i = 0; i < table->count; i++) {
        int padding = widths[i % table->columns] - count_characters(table->cells[i]) + 2;
        if ((i + 1) % table->columns)
            fprintf(out, "%s%*s", table->cells[i], padding, "");
        else
            fprintf(out, "%s\n", table->cells[i]);
        free(table->cells[i]);
    }
    free(table->cells);
    free(widths);
}
