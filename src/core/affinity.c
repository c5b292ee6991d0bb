#include "core/affinity.h"

#include "base/url.h"
#include "core/replica.h"

/* Hashes an affinity key with FNV-1a. A collision costs at most one extra load of a model. */
static uint64_t hash(struct bytes text)
{
    uint64_t sum = 0xcbf29ce484222325;

    for (size_t i = 0; i < text.size; i++)
        sum = (sum ^ (unsigned char)text.data[i]) * 0x100000001b3;
    return text.size ? sum : 0;
}

/* Matches header names, with a hyphen for any underscore, since proxies drop names with those. */
static bool is_spelling_of(struct bytes name, struct bytes wanted)
{
    size_t same = 0;

    while (same < name.size && same < wanted.size &&
           (name.data[same] == wanted.data[same] ||
            (name.data[same] == '-' && wanted.data[same] == '_')))
        same++;
    return same == name.size && same == wanted.size;
}

uint64_t affinity_key_of(const struct request *request)
{
    static struct buffer scratch;
    bool is_call = request->kind == WIRE_KIND_CALL;
    struct bytes wanted =
        bytes_from(is_call ? "affinity" : request->deployment->spec->affinity_header);
    struct bytes pairs = request->stream->request->headers, name, value;

    while (bytes_take_pair(&pairs, &name, &value))
        if (is_spelling_of(name, wanted))
            return hash(is_call ? url_decode(value, &scratch) : value);
    return 0;
}

static struct affinity_consumers list_consumers(const struct deployment *deployment)
{
    static struct affinity_consumer items[RING_CONSUMERS_MAX];
    size_t count = 0;

    for (unsigned ring_index = 0; ring_index < deployment->ring_index_count; ring_index++) {
        struct consumer *consumer = deployment->consumers[ring_index];
        if (consumer && replica_is_awake(consumer->replica) && !consumer->status->is_closed)
            items[count++] = (struct affinity_consumer){
                &consumer->held, ring_consumer_bit(ring_index), !consumer_running(consumer)};
    }
    return (struct affinity_consumers){items, count, deployment->spec->affinity_keys};
}

static uint64_t update_lane(struct deployment *deployment, unsigned lane)
{
    struct dispatch *dispatch = &deployment->dispatch;
    struct affinity_waiter waiters[RING_ENTRIES];
    uint64_t tickets[RING_ENTRIES], now_ns = uv_hrtime(), excluded_by_all = UINT64_MAX;
    size_t count = 0;

    LIST_EACH (job, &dispatch->queue.lanes[lane].offered, struct job, in_lane) {
        const struct request *request = request_of(job);
        if (request->affinity) {
            waiters[count] = (struct affinity_waiter){.key = request->affinity,
                                                      .waited_ns = now_ns - job->arrived_ns};
            tickets[count++] = request->ticket;
        } else {
            excluded_by_all = 0;
        }
    }
    if (count)
        affinity_assign(waiters, count, list_consumers(deployment), now_ns);
    for (size_t i = 0; i < count; i++) {
        ring_exclude(&dispatch->ring, lane, tickets[i], waiters[i].excluded);
        excluded_by_all &= waiters[i].excluded;
    }
    return excluded_by_all;
}

uint64_t affinity_update_offers(struct deployment *deployment)
{
    uint64_t excluded_by_all = UINT64_MAX;

    for (unsigned lane = 0; lane < deployment->spec->lane_count; lane++)
        excluded_by_all &= update_lane(deployment, lane);
    return excluded_by_all;
}
