#include "spec/settings.h"

#include "base/units.h"
#include "spec/spec.h"

#include <math.h>
#include <stddef.h>

#define NUMBER(name, low, high) {#name, offsetof(struct settings, name), low, high}

static const struct number {
    const char *name;
    size_t offset;
    double low, high;
} numbers[] = {
    NUMBER(replicas, 1, SPEC_REPLICAS_MAX),
    NUMBER(max_replicas, 1, SPEC_REPLICAS_MAX),
    NUMBER(replicas_per_process, 1, GROUPING_SIZE_MAX),
    NUMBER(num_cpus, 0, 1e5),
    NUMBER(num_gpus, 0.0001, 64),
    NUMBER(max_ongoing_requests, 1, SPEC_SLOTS_MAX),
    NUMBER(max_queued_requests, 0, 1e9),
    NUMBER(request_timeout_s, 0.001, 1e9),
    NUMBER(drain_timeout_s, 0, 1e9),
    NUMBER(retries, 0, 1),
    NUMBER(max_memory_bytes, 0, 0x1p62),
    NUMBER(max_requests, 1, 1e15),
    NUMBER(hang_timeout_s, 0.1, 1e9),
};

json_t *settings_encode(const struct settings *settings)
{
    json_t *flags = json_object();

    for (const struct number *number = numbers; number < numbers + COUNT_OF(numbers); number++) {
        double value = *(const double *)((const char *)settings + number->offset);
        if (value >= 0)
            json_object_set_new(flags, number->name, json_real(value));
    }
    if (settings->share_weights)
        json_object_set_new(flags, "share_weights", json_true());
    if (settings->auto_batch)
        json_object_set_new(flags, "auto_batch", json_true());
    if (settings->no_access_log)
        json_object_set_new(flags, "no_access_log", json_true());
    return flags;
}

void settings_find_range(const struct settings *settings, const void *number, double *low,
                         double *high)
{
    for (const struct number *each = numbers; each < numbers + COUNT_OF(numbers); each++) {
        if ((const char *)settings + each->offset == number) {
            *low = fmax(*low, each->low);
            *high = each->high;
        }
    }
}

const char *settings_decode(struct settings *settings, json_t *flags)
{
    for (const struct number *number = numbers; number < numbers + COUNT_OF(numbers); number++) {
        json_t *given = json_object_get(flags, number->name);
        double value = json_number_value(given);
        if (given && (!json_is_number(given) || value < number->low || value > number->high))
            return number->name;
        if (given)
            *(double *)((char *)settings + number->offset) = value;
    }
    settings->share_weights |= json_is_true(json_object_get(flags, "share_weights"));
    settings->auto_batch |= json_is_true(json_object_get(flags, "auto_batch"));
    settings->no_access_log |= json_is_true(json_object_get(flags, "no_access_log"));
    return NULL;
}
