#include "cli/common/output.h"

#include "base/alloc.h"

#include <locale.h>
#include <stdlib.h>
#include <wchar.h>

enum { COLUMNS_MAX = 16, GAP = 2 };

void output_json(FILE *out, json_t *json, size_t digits)
{
    json_dumpf(json, out, JSON_INDENT(2) | JSON_REAL_PRECISION(digits));
    fputc('\n', out);
    json_decref(json);
}

const char *output_escape(const char *text)
{
    static struct buffer escaped;

    buffer_clear(&escaped);
    buffer_add_escaped(&escaped, bytes_from(text));
    buffer_add(&escaped, BYTES("\0"));
    return escaped.memory;
}

/* Returns the terminal columns that a cell takes, or its bytes if the C library cannot tell. */
static int measure(struct bytes cell)
{
    wchar_t *wide = alloc_zeroed(cell.size, sizeof *wide);
    size_t count = mbsnrtowcs(wide, &cell.data, cell.size, cell.size, &(mbstate_t){0});
    int width = count == (size_t)-1 ? -1 : wcswidth(wide, count);

    free(wide);
    return width < 0 ? (int)cell.size : width;
}

void output_table(FILE *out, struct buffer *table)
{
    /* Cells are UTF-8 whatever the user's locale is, and the rest of the program needs "C". */
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL), before = uselocale(utf8);
    int widths[COLUMNS_MAX] = {0};
    struct bytes line, cell;

    for (struct bytes rest = buffer_bytes(table); bytes_split(&rest, '\n', &line);)
        for (size_t i = 0; i < COLUMNS_MAX && bytes_split(&line, '\t', &cell); i++)
            widths[i] = measure(cell) > widths[i] ? measure(cell) : widths[i];
    for (struct bytes rest = buffer_bytes(table); bytes_split(&rest, '\n', &line); fputc('\n', out))
        for (size_t i = 0; i < COLUMNS_MAX && bytes_split(&line, '\t', &cell); i++)
            fprintf(out, "%.*s%*s", BYTES_ARGS(cell),
                    line.size ? widths[i] - measure(cell) + GAP : 0, "");
    uselocale(before);
    if (utf8)
        freelocale(utf8);
    buffer_fini(table);
}
