#include "cli/common/table.h"

#include "base/alloc.h"

#include <stdlib.h>

void text_table_add(struct text_table *grid, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    grid->cells = alloc_resize(grid->cells, (grid->count + 1) * sizeof *grid->cells);
    grid->cells[grid->count++] = alloc_vformat(format, arguments);
    va_end(arguments);
}

struct text_table text_table_with(const char *const *headings)
{
    struct text_table grid = {0};
    for (; headings[grid.columns]; grid.columns++)
        text_table_add(&grid, "%s", headings[grid.columns]);
    return grid;
}

static int count_characters(const char *utf8)
{
    int count = 0;
    for (; *utf8; utf8++)
        count += (*utf8 & 0xc0) != 0x80;
    return count;
}

void text_table_print(struct text_table *grid, FILE *out)
{
    int *widths = alloc_zeroed(grid->columns, sizeof *widths);

    for (size_t i = 0; i < grid->count; i++) {
        int width = count_characters(grid->cells[i]);
        if (width > widths[i % grid->columns])
            widths[i % grid->columns] = width;
    }
    for (size_t i = 0; i < grid->count; i++) {
        int padding = widths[i % grid->columns] - count_characters(grid->cells[i]) + 2;
        if ((i + 1) % grid->columns)
            fprintf(out, "%s%*s", grid->cells[i], padding, "");
        else
            fprintf(out, "%s\n", grid->cells[i]);
        free(grid->cells[i]);
    }
    free(grid->cells);
    free(widths);
}
