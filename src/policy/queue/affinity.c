#include "policy/queue/affinity.h"

#include <string.h>

/* Returns the key's index, or `cache->count` if it is not there. */
static uint32_t find(const struct affinity_cache *cache, uint64_t key)
{
    uint32_t index = 0;

    while (index < cache->count && cache->keys[index] != key)
        index++;
    return index;
}

void affinity_record(struct affinity_cache *cache, uint64_t key, uint32_t keys_max, uint64_t now_ns)
{
    uint32_t index = find(cache, key);

    if (index == cache->count && cache->count < keys_max)
        cache->count++;
    memmove(cache->keys + 1, cache->keys, units_min(index, cache->count - 1) * sizeof key);
    cache->keys[0] = key;
    cache->used_ns = now_ns;
}

static bool has_less_to_lose(const struct affinity_cache *this, const struct affinity_cache *that)
{
    return this->count != that->count ? this->count < that->count : this->used_ns < that->used_ns;
}

/* Returns the consumers for which a key's requests are reserved, or 0 for all. */
static uint64_t reserve(uint64_t key, uint64_t waited_ns, struct affinity_consumers consumers,
                        uint64_t now_ns)
{
    const struct affinity_consumer *emptiest = NULL;
    uint64_t holders = 0, idle = 0;

    for (size_t i = 0; i < consumers.count; i++) {
        const struct affinity_consumer *each = &consumers.items[i];
        if (find(each->cache, key) < each->cache->count)
            holders |= each->bit;
        if (each->is_idle)
            idle |= each->bit;
        if (each->is_idle && (!emptiest || has_less_to_lose(each->cache, emptiest->cache)))
            emptiest = each;
    }
    if (!holders && emptiest) {
        affinity_record(emptiest->cache, key, consumers.keys_max, now_ns);
        holders = emptiest->bit;
    }
    return waited_ns < AFFINITY_WAIT_IDLE_NS ? holders : holders | idle;
}

void affinity_assign(struct affinity_waiter *waiters, size_t count,
                     struct affinity_consumers consumers, uint64_t now_ns)
{
    for (size_t first = 0; first < count; first++) {
        uint64_t key = waiters[first].key, waited_ns = 0;
        size_t earliest = 0;
        while (waiters[earliest].key != key)
            earliest++;
        if (earliest < first) /* This key has been assigned already. */
            continue;
        for (size_t i = first; i < count; i++)
            if (waiters[i].key == key)
                waited_ns += waiters[i].waited_ns;

        uint64_t reserved = consumers.count > 1 ? reserve(key, waited_ns, consumers, now_ns) : 0;
        for (size_t i = first; i < count; i++)
            if (waiters[i].key == key)
                waiters[i].excluded =
                    reserved && waiters[i].waited_ns < AFFINITY_WAIT_MAX_NS ? ~reserved : 0;
    }
}
