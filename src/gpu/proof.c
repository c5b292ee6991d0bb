#include "gpu/proof.h"

#include "base/alloc.h"
#include "base/log.h"
#include "gpu/clients.h"

#include <stdlib.h>

#define ROOM_BYTES GIB(1) /* A context takes 300 to 700 MiB. */
#define RETRY_FIRST_NS SECONDS(1)

enum { RETRY_DOUBLINGS_MAX = 9 };
enum { FAILURES_MAX = 8 }; /* Of attempts that had a context, and yet settled nothing. */

/* ---- Ending ---- */

void proof_rule_out(struct gpus *gpus, const char *why)
{
    gpus->proof.is_settled = true;
    alloc_replace(&gpus->parking_obstacle, alloc_string(why));
    driver_dismiss(&gpus->parker);
}

static void on_released(struct gpu_client *tenant, const char *error)
{
    struct gpu_proof *proof = &tenant->gpus->proof;

    (void)error;
    proof->is_running = false;
    proof->not_before_ns =
        uv_hrtime() + (RETRY_FIRST_NS << units_min(proof->attempts++, RETRY_DOUBLINGS_MAX));
}

static void end_attempt(struct gpus *gpus)
{
    driver_dismiss(&gpus->proof.subject);
    gpu_client_release(&gpus->proof.tenant, on_released);
}

static void fail(struct gpus *gpus, const char *doing, const char *error, bool is_final)
{
    struct gpu_proof *proof = &gpus->proof;
    char *why = alloc_format("a test process could not be %s: %s", doing, error);

    proof->failures += proof->tenant.pid != 0;
    if (is_final || proof->failures == FAILURES_MAX) {
        log_warning("evictable replicas will be stopped, not parked, because %s", why);
        proof_rule_out(gpus, why);
    } else {
        if (!proof->attempts)
            log_info("replicas will not be parked until another try succeeds, because %s", why);
        alloc_replace(&gpus->parking_obstacle, alloc_string(why));
    }
    free(why);
    end_attempt(gpus);
}

static void fail_operation(struct gpu_client *tenant, const char *doing, const char *error)
{
    bool is_alive = tenant->gpus->proof.subject.helper;

    fail(tenant->gpus, doing, error, is_alive && !tenant->is_transient_failure);
}

/* ---- The steps, last first ---- */

static pid_t pid_in(json_t *answer)
{
    return (pid_t)json_integer_value(json_object_get(answer, "pid"));
}

static void hold_context(struct gpus *gpus, driver_done *done)
{
    const struct gpu *gpu = &gpus->devices[__builtin_ctzll(gpus->proof.tenant.gpu_mask)];

    driver_call(&gpus->proof.subject, json_pack("{ss ss}", "op", "hold", "uuid", gpu->uuid),
                DRIVER_START_NS, done, gpus);
}

static void on_answered(void *context, json_t *answer, const char *error)
{
    struct gpus *gpus = context;

    if (error || pid_in(answer) != gpus->proof.tenant.pid) {
        fail(gpus, "woken", error ? error : "it died", !answer);
        return;
    }
    gpus->can_park = gpus->proof.is_settled = true;
    alloc_replace(&gpus->parking_obstacle, NULL);
    end_attempt(gpus);
}

static void on_woken(struct gpu_client *tenant, const char *error)
{
    if (error)
        fail_operation(tenant, "woken", error);
    else
        hold_context(tenant->gpus, on_answered);
}

static void on_parked(struct gpu_client *tenant, const char *error)
{
    if (error)
        fail_operation(tenant, "parked", error);
    else if (tenant->has_no_context)
        fail(tenant->gpus, "parked", "the driver does not find its context", false);
    else
        gpu_client_wake(tenant, on_woken);
}

static void on_measured(struct gpu_client *tenant, const char *error)
{
    (void)error; /* Parking needs no figures. */
    gpu_client_park(tenant, on_parked);
}

static void on_context(void *context, json_t *answer, const char *error)
{
    struct gpus *gpus = context;

    if (error) {
        fail(gpus, "started", error, false);
        return;
    }
    gpu_client_set_pid(&gpus->proof.tenant, pid_in(answer));
    gpu_client_measure(&gpus->proof.tenant, on_measured);
}

static void on_turn(struct gpu_client *tenant, const char *error)
{
    (void)error;
    hold_context(tenant->gpus, on_context);
}

/* ---- Beginning ---- */

/* Lower is better: how many tenants could be held up there. -1 if it will not do. */
static int judge(const struct gpu *gpu)
{
    int count = 0;

    LIST_EACH (account, &gpu->ledger.accounts, struct gpu_account, link) {
        if (account->phase != ACCOUNT_ABSENT &&
            (account->phase != ACCOUNT_RESIDENT || gpu->is_exclusive))
            return -1;
        count++;
    }
    return gpu->free_bytes >= ROOM_BYTES ? count : -1;
}

void proof_begin_if_due(struct gpus *gpus)
{
    struct gpu_proof *proof = &gpus->proof;
    int best = -1, fewest = 0;

    if (proof->is_settled || proof->is_running || uv_hrtime() < proof->not_before_ns ||
        (!gpus->is_watched && list_empty(&gpus->tenants)))
        return;
    for (int i = 0; i < (int)gpus->count; i++) {
        int count = judge(&gpus->devices[i]);
        if (count >= 0 && (best < 0 || count < fewest)) {
            best = i;
            fewest = count;
        }
    }
    if (best < 0) {
        if (!gpus->parking_obstacle)
            gpus->parking_obstacle = alloc_string("no GPU has had room for a test process");
        return;
    }
    proof->is_running = true;
    gpu_client_register(gpus, &proof->tenant, UINT64_C(1) << best, NULL);
    tenants_warm_parker(gpus);
    tenants_await_turn(&proof->tenant, on_turn);
}
