#include "launch/preload.h"

#include "base/units.h"

enum { PENDING_MAX = 4096 };

static void keep_first(struct preloads *preloads, size_t count)
{
    while (json_array_size(preloads->pending) > count)
        json_array_remove(preloads->pending, json_array_size(preloads->pending) - 1);
}

void preloads_add(struct preloads *preloads, uint64_t replica_number, bool may_become_recorder,
                  json_t *imports)
{
    if (may_become_recorder && replica_number > preloads->last_recorder)
        preloads->recorder = replica_number;
    if (replica_number == preloads->recorder && !preloads->is_stopped &&
        json_array_size(preloads->pending) + json_array_size(imports) <= PENDING_MAX)
        json_array_extend(preloads->pending, imports);
}

void preloads_commit(struct preloads *preloads)
{
    for (; preloads->in_progress; preloads->in_progress--)
        json_array_remove(preloads->pending, 0);
}

void preloads_stop(struct preloads *preloads, size_t safe_count)
{
    preloads->is_stopped = true;
    keep_first(preloads, safe_count < preloads->in_progress ? safe_count : 0);
}

void preloads_exclude(struct preloads *preloads, size_t safe_count)
{
    keep_first(preloads, safe_count + 1);
    preloads->last_recorder = units_max(preloads->last_recorder, preloads->recorder);
    preloads->recorder = 0;
}

void preloads_reset(struct preloads *preloads)
{
    preloads->recorder = 0;
    preloads->is_stopped = false;
    preloads->in_progress = 0;
    json_array_clear(preloads->pending);
}
