#include "server/hang.h"

#include "base/alloc.h"
#include "server/request.h"

/* What any call gets to act on its cancellation, unless the limit itself is less. */
#define GRACE_NS SECONDS(10)
#define GRACE_MIN_NS SECONDS(2)

struct cancelled_call {
    uint64_t id, due_ns;
};

void hang_note_cancelled(struct replica *replica, uint64_t id, uint64_t started_ns)
{
    uint64_t limit_ns = replica->deployment->spec->hang_timeout_ns;
    uint64_t grace_ns = units_max(GRACE_MIN_NS, units_min(GRACE_NS, limit_ns));
    size_t count = ++replica->cancelled_count;

    replica->cancelled = alloc_resize(replica->cancelled, count * sizeof *replica->cancelled);
    replica->cancelled[count - 1] = (struct cancelled_call){
        id, units_max(units_after(started_ns, limit_ns), uv_hrtime() + grace_ns)};
}

/* Linear in the number of its cancelled calls, which its slots limit. */
void hang_note_ended(struct replica *replica, uint64_t id)
{
    for (size_t i = 0; i < replica->cancelled_count; i++) {
        if (replica->cancelled[i].id == id) {
            replica->cancelled[i] = replica->cancelled[--replica->cancelled_count];
            return;
        }
    }
}

static bool ignores_work(const struct member *member, uint64_t now_ns)
{
    uint64_t limit_ns = member->replica->deployment->spec->hang_timeout_ns;
    uint32_t sign = member->sign->state;

    return (sign == RING_WOKEN || sign == RING_LATE) && !member_running(member) &&
           now_ns >= units_after(member->woken_ns, limit_ns);
}

static bool has_hung(const struct replica *replica, uint64_t now_ns)
{
    for (size_t i = 0; i < replica->cancelled_count; i++)
        if (now_ns >= replica->cancelled[i].due_ns)
            return true;
    MEMBERS_EACH (member, replica)
        if (ignores_work(member, now_ns))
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
    if (replica->state == PLAN_AWAKE && has_hung(replica, now_ns)) {
        replica_retire(replica, "has hung");
        if (list_empty(&replica->requests))
            process_kill(replica->process);
    }
}
