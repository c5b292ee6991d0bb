#include "policy/queue/affinity.h"

#include <string.h>

/* Returns `held->count` if it is not there. */
static uint32_t find(const struct affinity_cache *held, uint64_t key)
{
    uint32_t index = 0;

    while (index < held->count && held->keys[index] != key)
        index++;
    return index;
}

void affinity_record(struct affinity_cache *held, uint64_t key, uint32_t keys_max, uint64_t now_ns)
{
    uint32_t index = find(held, key);

    if (index == held->count && held->count < keys_max)
        held->count++;
    memmove(held->keys + 1, held->keys, units_min(index, held->count - 1) * sizeof key);
    held->keys[0] = key;
    held->used_ns = now_ns;
}

static bool has_less_to_lose(const struct affinity_cache *this, const struct affinity_cache *that)
{
    return this->count != that->count ? this->count < that->count : this->used_ns < that->used_ns;
}

/* The replicas that a key's requests are kept for, or 0 for any. */
static uint64_t favour(uint64_t key, uint64_t waited_ns, struct affinity_consumers replicas,
                       uint64_t now_ns)
{
    const struct affinity_consumer *newcomer = NULL;
    uint64_t holders = 0, idle = 0;

    for (size_t i = 0; i < replicas.count; i++) {
        const struct affinity_consumer *each = &replicas.items[i];
        if (find(each->held, key) < each->held->count)
            holders |= each->bit;
        if (each->is_idle)
            idle |= each->bit;
        if (each->is_idle && (!newcomer || has_less_to_lose(each->held, newcomer->held)))
            newcomer = each;
    }
    if (!holders && newcomer) {
        affinity_record(newcomer->held, key, replicas.keys_max, now_ns);
        holders = newcomer->bit;
    }
    return waited_ns < AFFINITY_PATIENCE_NS ? holders : holders | idle;
}

static bool is_first_of_its_key(const struct affinity_waiter *waiters, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (waiters[i].key == waiters[index].key)
            return false;
    return true;
}

void affinity_assign(struct affinity_waiter *waiters, size_t count,
                     struct affinity_consumers replicas, uint64_t now_ns)
{
    for (size_t first = 0; first < count; first++) {
        if (!is_first_of_its_key(waiters, first))
            continue;
        uint64_t key = waiters[first].key, waited_ns = 0;
        for (size_t i = first; i < count; i++)
            if (waiters[i].key == key)
                waited_ns += waiters[i].waited_ns;

        uint64_t favoured = replicas.count > 1 ? favour(key, waited_ns, replicas, now_ns) : 0;
        for (size_t i = first; i < count; i++)
            if (waiters[i].key == key)
                waiters[i].excluded =
                    favoured && waiters[i].waited_ns < AFFINITY_WAIT_MAX_NS ? ~favoured : 0;
    }
}
