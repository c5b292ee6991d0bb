#include "telemetry/exposition.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

bool exposition_is_name(const char *name, bool colons)
{
    return strspn(name, colons ? LETTERS ":" : LETTERS) &&
           !name[strspn(name, colons ? LETTERS ":0123456789" : LETTERS "0123456789")];
}

static void add_escaped(struct buffer *out, const char *text, const char *special)
{
    for (;; text++) {
        size_t plain = strcspn(text, special);
        buffer_add(out, (struct bytes){text, plain});
        text += plain;
        if (!*text)
            return;
        buffer_add_format(out, "\\%c", *text == '\n' ? 'n' : *text);
    }
}

void exposition_add_label(struct buffer *labels, const char *name, const char *value)
{
    buffer_add_format(labels, "%s%s=\"", buffer_size(labels) ? "," : "", name);
    add_escaped(labels, value, "\\\n\"");
    buffer_add(labels, BYTES("\""));
}

void exposition_add_head(struct buffer *out, const char *name, const char *kind, const char *help)
{
    buffer_add_format(out, "# HELP %s ", name);
    add_escaped(out, help, "\\\n");
    buffer_add_format(out, "\n# TYPE %s %s\n", name, kind);
}

void exposition_add_value(struct buffer *out, const char *name, struct bytes labels, double value)
{
    if (labels.size)
        buffer_add_format(out, "%s{%.*s} %.15g\n", name, BYTES_ARGS(labels), value);
    else
        buffer_add_format(out, "%s %.15g\n", name, value);
}

void exposition_add_bucket(struct buffer *out, const char *name, struct bytes labels, double bound,
                           double count)
{
    char text[32] = "+Inf";

    /* Use enough digits to round-trip, since 0.3 and 0.1 + 0.2 may both be bounds. */
    for (int digits = 15; digits <= 17 && strtod(text, NULL) != bound; digits++)
        snprintf(text, sizeof text, "%.*g", digits, bound);
    buffer_add_format(out, "%s_bucket{%.*s%sle=\"%s\"} %.15g\n", name, BYTES_ARGS(labels),
                      labels.size ? "," : "", text, count);
}

void exposition_end_histogram(struct buffer *out, const char *name, struct bytes labels,
                              double count, double sum)
{
    exposition_add_bucket(out, name, labels, INFINITY, count);
    buffer_add(out, bytes_from(name));
    exposition_add_value(out, "_sum", labels, sum);
    buffer_add(out, bytes_from(name));
    exposition_add_value(out, "_count", labels, count);
}
