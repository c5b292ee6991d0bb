/* Helpers for what commands print. */
#pragma once

#include "base/buffer.h"

#include <jansson.h>

/* Prints `json` indented, with `digits` significant digits for each real number. Takes `json`. */
static inline void output_json(FILE *out, json_t *json, size_t digits)
{
    json_dumpf(json, out, JSON_INDENT(2) | JSON_REAL_PRECISION(digits));
    fputc('\n', out);
    json_decref(json);
}

/* Escapes a user's text so that it cannot drive a terminal. The result lasts until the next call.
 */
static inline const char *output_escape(const char *text)
{
    static struct buffer escaped;

    buffer_clear(&escaped);
    buffer_add_escaped(&escaped, bytes_from(text));
    buffer_add(&escaped, BYTES("\0"));
    return escaped.memory;
}
