#include "core/seat.h"

#include "base/alloc.h"
#include "core/departure.h"
#include "policy/planner/protection.h"

#define RESUME_TIMEOUT_NS SECONDS(30)
#define REST_TIMEOUT_NS SECONDS(10)
#define PARK_AGAIN_NS SECONDS(2)
#define PARK_AFTER_REFUSAL_NS SECONDS(30)
enum { PARK_AGAIN_FACTOR = 4, RECOVER_AGAIN_MS = 1000 };

static struct gpus *gpus_of(const struct replica *replica)
{
    return &replica->deployment->deployments->loader->gpus;
}

static struct replica *replica_of(struct gpu_client *tenant)
{
    return CONTAINER_OF(tenant, struct replica, gpu);
}

/* ---- Starting ---- */

/* As it gets ready to park, it empties its caches. */
static uint64_t worked_ns(struct gpu_client *tenant)
{
    const struct replica *replica = replica_of(tenant);

    if (replica_running(replica) || replica->planned->has_background_work || replica->state == PLAN_PARKING)
        return NEVER;
    return replica->used_ns;
}

void seat_admit(struct replica *replica)
{
    const struct deployment *deployment = replica->deployment;

    replica->is_tenant = replica->planned->gpu_mask;
    if (!replica->is_tenant)
        return;
    gpu_client_register(gpus_of(replica), &replica->gpu, replica->planned->gpu_mask,
               deployment->has_loaded_on_gpu ? &deployment->loaded_gpu_bytes : NULL);
    replica->gpu.worked_ns = worked_ns;
}

static void on_turn(struct gpu_client *tenant, const char *error)
{
    (void)error;
    replica_order(replica_of(tenant));
}

bool seat_take_turn(struct replica *replica)
{
    if (!replica->is_tenant)
        return true;
    if (template_spare_gpus(replica->deployment->template) != replica->gpu.gpu_mask)
        return gpu_client_request_turn(&replica->gpu, on_turn);
    gpu_client_take_over(&replica->gpu);
    return true;
}

void seat_watch_turn(struct replica *replica)
{
    if (!replica->gpu.has_waited_for_turn || replica->state != PLAN_STARTING)
        return;
    if (!replica->has_told_of_turn)
        events_add(&replica->deployment->deployments->events,
                   alloc_format(REPLICA_NAME
                                " waits for another to load on its GPU: the driver has no "
                                "figure for each process, so new ones are measured one at a time",
                                REPLICA_NAME_ARGS(replica)));
    replica->has_told_of_turn = true;

    const struct plan_deployment *caller = plan_waiting_caller(replica->deployment->planned);
    if (caller && caller->counts[PLAN_STARTING] && !caller->demand.running)
        gpu_client_expedite(&replica->gpu);
}

void seat_identify(struct replica *replica)
{
    if (replica->is_tenant)
        gpu_client_set_pid(&replica->gpu, replica->process->pid);
}

/* ---- Going ---- */

/* The plan keeps the highest figure that it has had, which may have included another's bytes. The
 * deployment's other replicas raise it again if they have more. */
static void heed_correction(struct replica *replica)
{
    struct deployment *deployment = replica->deployment;

    if (!replica->gpu.is_corrected || !replica->is_scanned)
        return;
    replica->gpu.loaded_bytes = units_min(replica->gpu.loaded_bytes, replica->gpu.bytes);
    deployment->loaded_gpu_bytes = replica->gpu.loaded_bytes;
    deployment->planned->gpu_bytes = 0;
    LIST_EACH (other, &deployment->replicas, struct replica, link)
        replica_note_measured(other);
}

/* ---- Failures ---- */

static void tell_event(struct replica *replica, const char *doing, const char *error,
                       const char *outcome)
{
    events_add(&replica->deployment->deployments->events,
               alloc_format(REPLICA_NAME " could not be %s: %s. %s", REPLICA_NAME_ARGS(replica),
                            doing, error, outcome));
}

static void give_up(struct replica *replica, const char *doing, const char *error)
{
    struct plan_deployment *planned = replica->deployment->planned;
    bool would_recur = !replica->gpu.is_transient_failure;
    bool can_drain = replica->gpu.is_intact && replica->state == PLAN_PARKING;

    if (would_recur) /* State that the driver has lost once is not put at risk again. */
        planned->park_not_before_ns =
            planned->resources.keeps_state ? NEVER : uv_hrtime() + PLAN_NO_PARKING_NS;
    tell_event(replica, doing, error,
               would_recur && !planned->resources.keeps_state
                   ? "It is stopped instead, as others will be for 10 minutes"
                   : "It is stopped instead");
    replica->has_rested &= !can_drain;
    replica_stop(replica, !can_drain);
}

/* Its memory is on its GPUs, and it is taken to be awake without waiting for its word. */
static void reopen(struct replica *replica)
{
    replica->has_rested = false;
    plan_on_reopened(replica->planned, uv_hrtime());
    consumers_send_control(replica, json_pack("{ss}", "op", "resume"));
    departure_call_off(replica);
}

static gpu_done on_recovered;

static void recover(uv_timer_t *timer)
{
    gpu_client_recover(&((struct replica *)timer)->gpu, on_recovered);
}

static void on_recovered(struct gpu_client *tenant, const char *error)
{
    struct replica *replica = replica_of(tenant);

    if (replica->state == PLAN_STOPPING)
        return;
    if (!error)
        reopen(replica);
    else if (tenant->is_transient_failure)
        uv_timer_start(&replica->timer, recover, RECOVER_AGAIN_MS, 0);
    else
        give_up(replica, "kept", error);
}

static void fail_park(struct replica *replica, const char *error)
{
    struct plan_deployment *planned = replica->deployment->planned;
    uint64_t now_ns = uv_hrtime();

    if (!protection_must_keep(replica->planned)) {
        give_up(replica, "parked", error);
        return;
    }
    /* A try keeps it from its requests, and one that reaches the checkpoint may ruin it. */
    uint64_t pause_ns = replica->gpu.is_transient_failure  ? PARK_AGAIN_NS
                        : replica->gpu.is_intact ? PARK_AFTER_REFUSAL_NS
                                                      : PLAN_NO_PARKING_NS;
    planned->park_not_before_ns =
        units_max(planned->park_not_before_ns,
                  now_ns + pause_ns + PARK_AGAIN_FACTOR * (now_ns - replica->since_ns));
    tell_event(replica, "parked", error, "It keeps its seat");
    if (replica->gpu.is_intact)
        reopen(replica);
    else
        gpu_client_recover(&replica->gpu, on_recovered);
}

static void fail_wake(struct replica *replica, const char *error)
{
    if (!protection_must_keep(replica->planned) || !replica->gpu.is_transient_failure) {
        give_up(replica, "woken", error);
        return;
    }
    tell_event(replica, "woken", error, "It will be tried again");
    if (replica->gpu.is_intact) {
        plan_on_still_parked(replica->planned, uv_hrtime());
        replica_follow_plan(replica);
    } else {
        gpu_client_recover(&replica->gpu, on_recovered);
    }
}

/* ---- Parking ---- */

static void on_parked(struct gpu_client *tenant, const char *error)
{
    struct replica *replica = replica_of(tenant);
    uint64_t now_ns = uv_hrtime();

    if (replica->state != PLAN_PARKING)
        return;
    if (error) {
        fail_park(replica, error);
    } else {
        heed_correction(replica);
        plan_on_parked(replica->planned, now_ns - replica->since_ns, now_ns);
        replica_follow_plan(replica);
    }
}

static void checkpoint_if_ready(struct replica *replica)
{
    if (replica->state == PLAN_PARKING && replica->has_rested && !replica->is_measuring) {
        replica->since_ns = uv_hrtime();
        gpu_client_park(&replica->gpu, on_parked);
    }
}

/* It rests only once the work that its requests left has ended. Parking pauses that work. */
static void on_rest_overdue(uv_timer_t *timer)
{
    activity_note_work((struct replica *)timer, uv_hrtime());
    seat_note_rested((struct replica *)timer);
}

void seat_park(struct replica *replica)
{
    if (replica->planned->ignores_background_work) {
        seat_note_rested(replica);
        return;
    }
    consumers_send_control(replica, json_pack("{ss}", "op", "quiesce"));
    uv_timer_start(&replica->timer, on_rest_overdue, units_ms_until(REST_TIMEOUT_NS, 0), 0);
}

void seat_note_rested(struct replica *replica)
{
    if (replica->state != PLAN_PARKING || replica->has_rested || replica->planned->may_reopen)
        return;
    replica->has_rested = true;
    uv_timer_stop(&replica->timer);
    checkpoint_if_ready(replica);
}

/* ---- Measuring ---- */

static void on_measured(struct gpu_client *tenant, const char *error)
{
    struct replica *replica = replica_of(tenant);

    (void)error; /* With no figure from the driver, the framework's own is all there is. */
    replica->is_measuring = false;
    replica_note_measured(replica);
    deployment_on_change(replica->deployment);
    checkpoint_if_ready(replica);
}

void seat_measure(struct replica *replica)
{
    replica->is_measuring = replica->is_tenant;
    if (replica->is_tenant)
        gpu_client_measure(&replica->gpu, on_measured);
}

uint64_t seat_settle_bytes(struct replica *replica)
{
    struct deployment *deployment = replica->deployment;

    if (replica->gpu.is_measured && !deployment->has_loaded_on_gpu) {
        deployment->has_loaded_on_gpu = true;
        deployment->loaded_gpu_bytes = replica->gpu.loaded_bytes;
    }
    return replica->is_tenant ? units_max(replica->gpu.bytes, replica->gpu_peak_bytes) : 0;
}

/* ---- Waking ---- */

static void on_resume_overdue(uv_timer_t *timer)
{
    struct replica *replica = (struct replica *)timer;

    if (protection_must_keep(replica->planned))
        reopen(replica); /* Its work may be holding up its event loop. If not, it has hung. */
    else
        give_up(replica, "woken", "it did not answer once its memory was back");
}

static void on_restored(struct gpu_client *tenant, const char *error)
{
    struct replica *replica = replica_of(tenant);

    if (replica->state != PLAN_WAKING)
        return;
    if (error) {
        fail_wake(replica, error);
    } else if (replica->planned->has_background_work) {
        replica->activity.watched_ns = 0;
        reopen(replica);
    } else {
        replica->has_rested = false;
        if (!replica->awaits_admission)
            consumers_open(replica);
        consumers_send_control(replica, json_pack("{ss}", "op", "resume"));
        uv_timer_start(&replica->timer, on_resume_overdue, units_ms_until(RESUME_TIMEOUT_NS, 0), 0);
    }
}

void seat_wake(struct replica *replica)
{
    replica_follow_plan(replica);
    gpu_client_wake(&replica->gpu, on_restored);
}

/* ---- Leaving ---- */

void seat_note_leaving(struct replica *replica)
{
    if (replica->is_tenant)
        gpu_client_on_stopping(&replica->gpu);
}

static void on_released(struct gpu_client *tenant, const char *error)
{
    (void)error; /* Memory that stays in use counts as another program's from now on. */
    heed_correction(replica_of(tenant));
    replica_free(replica_of(tenant));
}

void seat_release(struct replica *replica)
{
    if (replica->is_tenant)
        gpu_client_release(&replica->gpu, on_released);
    else
        replica_free(replica);
}
