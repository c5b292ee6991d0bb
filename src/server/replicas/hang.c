#include "server/replicas/hang.h"

#include "base/alloc.h"
#include "server/requests/request.h"
#include "server/updates/live.h"

/* What any call gets to act on its cancellation, unless the limit itself is less. */
#define GRACE_NS SECONDS(10)
#define GRACE_MIN_NS SECONDS(2)

/* No request has this id. A member answers its cancellation as soon as its event loop turns. */
#define PROBE_ID UINT64_MAX
#define PROBE_AFTER_NS SECONDS(1)

struct cancelled_call {
    uint64_t id, due_ns;
};

/* Linear in the number of its cancelled calls, which its slots limit. */
static struct cancelled_call *find(const struct replica *replica, uint64_t id)
{
    for (size_t i = 0; i < replica->cancelled_count; i++)
        if (replica->cancelled[i].id == id)
            return &replica->cancelled[i];
    return NULL;
}

void hang_note_cancelled(struct replica *replica, uint64_t id, uint64_t started_ns)
{
    uint64_t limit_ns = replica->deployment->spec->hang_timeout_ns;
    uint64_t grace_ns = units_max(GRACE_MIN_NS, units_min(GRACE_NS, limit_ns));

    if (replica->cancelled_count == SPEC_SLOTS_MAX || find(replica, id))
        return;
    size_t count = ++replica->cancelled_count;
    replica->cancelled = alloc_resize(replica->cancelled, count * sizeof *replica->cancelled);
    replica->cancelled[count - 1] = (struct cancelled_call){
        id, units_max(units_after(started_ns, limit_ns), uv_hrtime() + grace_ns)};
}

void hang_note_ended(struct replica *replica, uint64_t id)
{
    struct cancelled_call *call = find(replica, id);

    if (call)
        *call = replica->cancelled[--replica->cancelled_count];
}

static bool ignores_work(const struct member *member, uint64_t now_ns)
{
    uint64_t limit_ns = member->replica->deployment->spec->hang_timeout_ns;
    uint32_t sign = member->sign->state;

    return (sign == RING_WOKEN || sign == RING_LATE) && !member_running(member) &&
           now_ns >= units_after(member->woken_ns, limit_ns);
}

/* A call that blocks once its reply has begun, or ended, is never cancelled. */
static void probe(struct member *member, uint64_t now_ns)
{
    if (member->replica->state != PLAN_AWAKE) {
        member->probed_ns = 0;
    } else if (!member->probed_ns && member_running(member) &&
               now_ns >= member->used_ns + PROBE_AFTER_NS) {
        member->probed_ns = now_ns;
        member_send(member, WIRE_CANCEL, PROBE_ID, BYTES(""));
    }
}

static bool ignores_probe(const struct member *member, uint64_t now_ns)
{
    uint64_t limit_ns = units_max(GRACE_MIN_NS, member->replica->deployment->spec->hang_timeout_ns);
    return member->probed_ns && now_ns >= units_after(member->probed_ns, limit_ns);
}

static bool has_hung(const struct replica *replica, uint64_t now_ns)
{
    uint64_t limit_ns = units_max(GRACE_MIN_NS, replica->deployment->spec->hang_timeout_ns);

    if (replica->configuring_count && now_ns >= units_after(replica->configuring_ns, limit_ns))
        return true;
    for (size_t i = 0; i < replica->cancelled_count; i++)
        if (now_ns >= replica->cancelled[i].due_ns)
            return true;
    MEMBERS_EACH (member, replica)
        if (ignores_work(member, now_ns) || ignores_probe(member, now_ns))
            return true;
    return false;
}

void hang_check(struct replica *replica, uint64_t now_ns)
{
    uint64_t limit_ns = replica->deployment->spec->hang_timeout_ns;

    LIST_EACH (request, &replica->requests, struct request, in_replica) {
        if (now_ns < units_after(request->started_ns, limit_ns))
            break;
        if (!request->status)
            request_fail(request, 504, "%s gave no reply in %g s. --hang-timeout sets this limit.",
                         replica->deployment->label, units_seconds(limit_ns));
    }
    MEMBERS_EACH (member, replica)
        probe(member, now_ns);
    if (replica->state == PLAN_AWAKE && has_hung(replica, now_ns)) {
        live_note_loss(replica, "has hung");
        replica_retire(replica, "has hung");
        if (list_empty(&replica->requests))
            process_kill(replica->process);
    }
}
