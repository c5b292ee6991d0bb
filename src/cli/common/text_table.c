#include "cli/common/text_table.h"

#include "base/alloc.h"
#include "base/units.h"

#include <locale.h>
#include <stdlib.h>
#include <wchar.h>

struct buffer *text_table_add(struct text_table *table, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = alloc_vformat(format, arguments);
    va_end(arguments);

    table->cells = alloc_resize(table->cells, (table->count + 1) * sizeof *table->cells);
    table->cells[table->count] = (struct buffer){text, 0, strlen(text), strlen(text)};
    return &table->cells[table->count++];
}

struct text_table text_table_with(const char *const *headings)
{
    struct text_table table = {0};
    for (; headings[table.columns]; table.columns++)
        text_table_add(&table, "%s", headings[table.columns]);
    return table;
}

/* Returns the terminal columns that a cell takes, or its bytes if the C library cannot tell. */
static size_t measure(const struct buffer *cell)
{
    struct bytes text = buffer_bytes(cell);
    wchar_t *wide = alloc_zeroed(text.size, sizeof *wide);
    size_t count = mbsnrtowcs(wide, &text.data, text.size, text.size, &(mbstate_t){0});
    int width = count == (size_t)-1 ? -1 : wcswidth(wide, count);

    free(wide);
    return width < 0 ? text.size : (size_t)width;
}

void text_table_print(struct text_table *table, FILE *out)
{
    /* Cells are UTF-8 whatever the user's locale is, and the rest of the program needs "C". */
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL), before = uselocale(utf8);
    size_t *widths = alloc_zeroed(table->columns, sizeof *widths);

    for (size_t i = 0; i < table->count; i++)
        widths[i % table->columns] =
            units_max(widths[i % table->columns], measure(&table->cells[i]));
    for (size_t i = 0; i < table->count; i++) {
        struct buffer *cell = &table->cells[i];
        bool is_last = (i + 1) % table->columns == 0;
        int padding = is_last ? 0 : (int)(widths[i % table->columns] - measure(cell)) + 2;
        fprintf(out, "%.*s%*s", BYTES_ARGS(buffer_bytes(cell)), padding, is_last ? "\n" : "");
        buffer_fini(cell);
    }
    uselocale(before);
    if (utf8)
        freelocale(utf8);
    free(table->cells);
    free(widths);
}
