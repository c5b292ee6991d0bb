#include "telemetry/batches.h"

#include "base/alloc.h"
#include "base/units.h"

#include <stdlib.h>
#include <string.h>

void batches_fini(struct batches *batches)
{
    for (unsigned i = 0; i < batches->count; i++) {
        free(batches->stats[i].name);
        free(batches->stats[i].off_because);
    }
}

static const char *read_text(json_t *message, const char *key)
{
    json_t *text = json_object_get(message, key);
    return json_string_length(text) <= BATCHES_TEXT_BYTES_MAX ? json_string_value(text) : NULL;
}

static uint64_t read_count(json_t *message, const char *key)
{
    json_int_t count = json_integer_value(json_object_get(message, key));
    return count > 0 && count <= UINT32_MAX ? (uint64_t)count : 0;
}

static struct batch_stats *find_or_add(struct batches *batches, const char *name)
{
    for (unsigned i = 0; i < batches->count; i++)
        if (!strcmp(batches->stats[i].name, name))
            return &batches->stats[i];
    if (batches->count == BATCHES_NAMES_MAX)
        return NULL;
    batches->stats[batches->count].name = alloc_string(name);
    return &batches->stats[batches->count++];
}

void batches_on_message(struct batches *batches, json_t *message)
{
    const char *name = read_text(message, "name"), *off_because = read_text(message, "off_because");
    struct batch_stats *stats = name ? find_or_add(batches, name) : NULL;

    if (!stats)
        return;
    stats->batches += read_count(message, "batches");
    stats->calls += read_count(message, "calls");
    batches->runs += read_count(message, "batches");
    batches->calls += read_count(message, "calls");
    stats->rows += read_count(message, "rows");
    stats->largest_rows = units_max(stats->largest_rows, read_count(message, "largest_rows"));
    stats->rows_max = read_count(message, "rows_max");
    if (off_because)
        alloc_replace(&stats->off_because, alloc_string(off_because));
}

json_t *batches_describe(const struct batches *batches)
{
    json_t *all = json_array();

    for (unsigned i = 0; i < batches->count; i++) {
        const struct batch_stats *stats = &batches->stats[i];
        json_array_append_new(
            all,
            json_pack("{ss sI sI sI sI sI ss?}", "name", stats->name, "batches",
                      (json_int_t)stats->batches, "calls", (json_int_t)stats->calls, "rows",
                      (json_int_t)stats->rows, "largest_rows", (json_int_t)stats->largest_rows,
                      "rows_max", (json_int_t)stats->rows_max, "off_because", stats->off_because));
    }
    return all;
}
