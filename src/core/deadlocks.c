#include "core/deadlocks.h"

#include "base/alloc.h"
#include "base/units.h"
#include "core/consumer.h"
#include "core/replica.h"
#include "core/request.h"
#include "policy/queue/deadlock.h"

#include <stdlib.h>

/* How long a call waits before it can count as deadlocked: its caller may time out and recover. */
#define GRACE_NS SECONDS(2)

struct entry {
    uint64_t id; /* The first field, so that bsearch() can compare an id with an entry. */
    struct request *request;
    size_t pool;
};

/* Declared calls have no cycle, so a deadlock needs an unanswered call that was not declared. */
static bool could_deadlock(const struct deployments *deployments)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        LIST_EACH (call, &deployment->planned->callers, struct plan_call, of_callee)
            if (!call->is_declared && call->unanswered)
                return true;
    return false;
}

/* Returns a stuck lane's slots, or UINT64_MAX if it is not stuck or may soon get more. */
static uint64_t count_fixed_slots(const struct deployment *deployment, unsigned lane,
                                  uint64_t now_ns)
{
    const struct plan_deployment *planned = deployment->planned;
    const struct job *first = queue_first_offered(&deployment->dispatch.queue, lane);
    bool may_grow =
        deployment_awake_processes(deployment) < planned->resources.scaling.max_replicas;
    uint64_t grace_ns =
        units_after(GRACE_NS, may_grow ? planned->resources.scaling.up_delay_ns : 0);
    uint64_t slots = 0;

    if (!first || now_ns < units_after(first->arrived_ns, grace_ns) ||
        planned->counts[PLAN_STARTING])
        return UINT64_MAX;
    LIST_EACH (replica, &deployment->replicas, struct replica, link)
        CONSUMERS_EACH (consumer, replica)
            slots += replica_is_awake(replica) ? deployment->spec->lanes[lane].slots : 0;
    return slots ? slots : UINT64_MAX;
}

/* Returns the id of the request that made this call, or 0. */
static uint64_t parent_id(const struct request *request)
{
    struct bytes value;
    char digits[24] = {0};

    if (request->call && stream_find_header(request->stream, BYTES("parent"), &value) &&
        value.size < sizeof digits)
        memcpy(digits, value.data, value.size);
    return strtoull(digits, NULL, 10);
}

static struct deadlock_job describe(const struct entry *entry, const struct entry *all,
                                    size_t count)
{
    const struct consumer *consumer = entry->request->consumer;
    uint64_t id = parent_id(entry->request);
    const struct entry *parent = bsearch(&id, all, count, sizeof *all, units_compare);

    return (struct deadlock_job){
        .pool = consumer && !replica_is_awake(consumer->replica) ? DEADLOCK_NONE : entry->pool,
        .parent = parent && parent->request->consumer ? (size_t)(parent - all) : DEADLOCK_NONE,
        .is_running = consumer,
    };
}

static void notify_caller(const struct request *call, const struct request *parent)
{
    char *reason = alloc_format(
        "%s cannot take this call: all of its slots are held by requests that wait for calls, in a "
        "circle. Raise its max_ongoing_requests, or call a method of its own directly.",
        call->deployment->label);

    if (parent->consumer->channel)
        channel_send_control(parent->consumer->channel,
                             json_pack("{ss sI ss ss ss}", "op", "deadlock", "request",
                                       (json_int_t)parent->id, "app", call->deployment->app->name,
                                       "deployment", call->deployment->spec->name, "reason",
                                       reason),
                             -1);
    free(reason);
}

static bool is_stuck_call(const struct deadlock_job *job)
{
    return job->is_deadlocked && !job->is_running;
}

/* Picks one caller to notify, since its slot may be all that the others need. Callers take turns,
 * as one that does not await its call frees nothing. Ties go to the youngest call's caller. */
static struct request *choose_caller(const struct entry *entries, const struct deadlock_job *jobs,
                                     size_t count)
{
    struct request *chosen = NULL;
    uint64_t youngest_ns = 0;

    for (size_t i = 0; i < count; i++) {
        if (!is_stuck_call(&jobs[i]))
            continue;
        struct request *caller = entries[jobs[i].parent].request;
        uint64_t arrived_ns = entries[i].request->job.arrived_ns;
        if (!chosen || caller->deadlock_notified_ns < chosen->deadlock_notified_ns ||
            (caller->deadlock_notified_ns == chosen->deadlock_notified_ns &&
             arrived_ns > youngest_ns)) {
            chosen = caller;
            youngest_ns = arrived_ns;
        }
    }
    return chosen;
}

static void notify_next_caller(const struct entry *entries, const struct deadlock_job *jobs,
                               size_t count, size_t pool_count, uint64_t now_ns)
{
    struct request *caller = choose_caller(entries, jobs, count);

    if (!caller)
        return;
    bool *is_notified = alloc_zeroed(pool_count, sizeof *is_notified);
    caller->deadlock_notified_ns = now_ns;
    for (size_t i = 0; i < count; i++)
        if (is_stuck_call(&jobs[i]) && entries[jobs[i].parent].request == caller &&
            !is_notified[entries[i].pool]) {
            is_notified[entries[i].pool] = true;
            notify_caller(entries[i].request, caller);
        }
    free(is_notified);
}

void deadlocks_break(struct deployments *deployments, uint64_t now_ns)
{
    size_t count = 0, pool_count = 0;

    if (!could_deadlock(deployments))
        return;
    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        count += deployment->dispatch.queue.waiting + deployment->dispatch.queue.running;
        pool_count += deployment->spec->lane_count;
    }
    struct entry *entries = alloc_zeroed(count, sizeof *entries);
    struct deadlock_job *jobs = alloc_zeroed(count, sizeof *jobs);
    struct deadlock_pool *pools = alloc_zeroed(pool_count, sizeof *pools);

    count = pool_count = 0;
    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        LIST_EACH (job, &deployment->dispatch.queue.by_age, struct job, by_age)
            entries[count++] =
                (struct entry){request_of(job)->id, request_of(job), pool_count + job->lane};
        for (unsigned lane = 0; lane < deployment->spec->lane_count; lane++)
            pools[pool_count++].slots = count_fixed_slots(deployment, lane, now_ns);
    }
    qsort(entries, count, sizeof *entries, units_compare);
    for (size_t i = 0; i < count; i++)
        jobs[i] = describe(&entries[i], entries, count);
    deadlock_mark(jobs, count, pools, pool_count);
    notify_next_caller(entries, jobs, count, pool_count, now_ns);
    free(entries);
    free(jobs);
    free(pools);
}
