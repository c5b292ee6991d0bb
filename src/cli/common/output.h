/* What commands print: JSON, tables, and text that came from a user. */
#pragma once

#include "base/buffer.h"

#include <jansson.h>

/* Prints `json` indented, with `digits` significant digits for each real number. Takes `json`. */
void output_json(FILE *out, json_t *json, size_t digits);

/* Escapes text so that it cannot drive a terminal. The result lasts until the next call. */
const char *output_escape(const char *text);

/* Prints lines of tab-separated cells in aligned columns, as `column -t` does. Frees `table`. */
void output_table(FILE *out, struct buffer *table);
