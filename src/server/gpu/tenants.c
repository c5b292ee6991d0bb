#include "server/gpu/tenants.h"

#include "base/alloc.h"
#include "base/log.h"

#include <assert.h>
#include <stdlib.h>

#define GAP_NS MS(100) /* Less than it takes to make a context. */

#define STEP_TIMEOUT_NS SECONDS(5) /* For a step that waits on samples. */
#define ROOM_TIMEOUT_NS SECONDS(2)
#define COPY_TIMEOUT_NS SECONDS(10) /* And a nanosecond for each byte, or 1 s for each GB. */

enum { PARKER_FAILURES_MAX = 8 }; /* To start, in a row. Parking is then given up. */

static bool sits_on(const struct gpu_tenant *tenant, unsigned index)
{
    return tenant->gpu_mask >> index & 1;
}

/* Copies the ledgers' figures to where the caller reads them. */
static void publish(struct gpus *gpus)
{
    for (struct gpu *gpu = gpus->devices; gpu < gpus->devices + gpus->count; gpu++)
        gpu->foreign_bytes = gpu->fault ? gpu->total_bytes : gpu->ledger.foreign_bytes;

    LIST_EACH (tenant, &gpus->tenants, struct gpu_tenant, link) {
        uint64_t bytes = 0;
        bool is_guess = false;
        for (unsigned i = 0; i < gpus->count; i++) {
            const struct ledger_account *account = &tenant->accounts[i];
            if (account->phase == LEDGER_STARTING || account->phase == LEDGER_RUNNING) {
                bytes = units_max(bytes, account->bytes);
                is_guess |= ledger_is_guess(&gpus->devices[i].ledger, account);
            }
        }
        if (bytes) {
            tenant->bytes = bytes;
            tenant->is_guess = is_guess;
        }
    }
}

static void enter_phase(struct gpu_tenant *tenant, enum ledger_phase phase)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i))
            ledger_enter(&tenant->gpus->devices[i].ledger, &tenant->accounts[i], phase);
}

static bool is_in_phase(const struct gpu_tenant *tenant, enum ledger_phase phase)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i) && tenant->accounts[i].phase != phase)
            return false;
    return true;
}

static void forget(struct gpu_tenant *tenant)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i))
            ledger_close(&tenant->gpus->devices[i].ledger, &tenant->accounts[i]);
    list_remove(&tenant->link);
    free(tenant->accounts);
    tenant->accounts = NULL;
    alloc_replace(&tenant->error, NULL);
}

/* ---- Steps ---- */

static void await_samples(struct gpu_tenant *tenant, enum gpu_step step, uint64_t timeout_ns)
{
    tenant->step = step;
    tenant->first_sample = tenant->gpus->samples_wanted = tenant->gpus->samples_begun + 1;
    tenant->deadline_ns = uv_hrtime() + timeout_ns;
}

static void end(struct gpu_tenant *tenant, const char *error)
{
    tenant->step = tenant->step == GPU_RELEASING ? GPU_RELEASED : GPU_ENDED;
    tenant->deadline_ns = NEVER;
    alloc_replace(&tenant->error, error ? alloc_string(error) : NULL);
}

static void heed_parker(struct gpus *gpus, json_t *answer)
{
    json_t *has_started = json_object_get(answer, "has_started");

    if (json_is_false(json_object_get(answer, "can_park")))
        gpus->can_park = false;
    if (json_is_true(has_started))
        gpus->parker_failures = 0;
    if (json_is_false(has_started))
        driver_dismiss(&gpus->parker);
}

static void note_parker_failure(struct gpus *gpus, const char *error)
{
    if (++gpus->parker_failures == 1)
        log_warning("cannot get ready to park replicas, and will try again: %s", error);
    if (gpus->parker_failures == PARKER_FAILURES_MAX) {
        log_warning("replicas will be stopped, not parked, from now on: %s", error);
        gpus->can_park = false;
    }
}

static void on_probed(void *context, json_t *answer, const char *error)
{
    struct gpus *gpus = context;

    heed_parker(gpus, answer); /* One that was lost is replaced when it is needed. */
    if (json_is_false(json_object_get(answer, "has_started")))
        note_parker_failure(gpus, error);
    if (!gpus->can_park)
        driver_dismiss(&gpus->parker);
}

/* cuInit takes seconds, which a park or a wake should not have to wait for. */
static void warm_parker(struct gpus *gpus)
{
    if (gpus->can_park && !gpus->parker.helper)
        driver_call(&gpus->parker, json_pack("{ss}", "op", "probe"), STEP_TIMEOUT_NS, on_probed,
                    gpus);
}

static void on_copied(void *context, json_t *answer, const char *error)
{
    struct gpu_tenant *tenant = context;

    heed_parker(tenant->gpus, answer);
    tenant->is_blameless = json_is_false(json_object_get(answer, "has_started"));
    warm_parker(tenant->gpus);
    if (error)
        end(tenant, error);
    else
        await_samples(tenant, tenant->step == GPU_CHECKPOINTING ? GPU_VACATING : GPU_RETURNING,
                      STEP_TIMEOUT_NS);
    tenants_proceed(tenant->gpus);
}

static void copy(struct gpu_tenant *tenant, enum gpu_step step)
{
    bool is_parking = step == GPU_CHECKPOINTING;
    uint64_t bytes = 0;

    enter_phase(tenant, is_parking ? LEDGER_PARKING : LEDGER_WAKING);
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        bytes += tenant->accounts[i].held_bytes;
    tenant->step = step;
    tenant->deadline_ns = NEVER; /* The call has its own. */
    driver_call(&tenant->gpus->parker,
                json_pack("{ss si}", "op", is_parking ? "park" : "wake", "pid", tenant->pid),
                COPY_TIMEOUT_NS + bytes, on_copied, tenant);
}

static void inspect(struct gpu_tenant *tenant)
{
    const struct gpus *gpus = tenant->gpus;

    for (unsigned i = 0; i < gpus->count; i++) {
        if (sits_on(tenant, i) &&
            ledger_has_children(&gpus->devices[i].ledger, &tenant->accounts[i])) {
            end(tenant, "a process that it started holds GPU memory");
            return;
        }
    }
    if (gpus->can_park)
        copy(tenant, GPU_CHECKPOINTING);
    else
        end(tenant, "the driver has no checkpoints");
}

static bool has_vacated(const struct gpu_tenant *tenant)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i) &&
            !ledger_is_vacated(&tenant->gpus->devices[i].ledger, &tenant->accounts[i]))
            return false;
    return true;
}

static void revise_guess(struct gpu_tenant *tenant)
{
    uint64_t bytes = 0;

    for (unsigned i = 0; tenant->is_guess && i < tenant->gpus->count; i++)
        bytes = units_max(bytes, ledger_revised_bytes(&tenant->accounts[i]));
    if (bytes) {
        tenant->bytes = bytes;
        tenant->is_guess = false;
    }
}

static void await_room(struct gpu_tenant *tenant, bool is_late)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++) {
        const struct gpu *gpu = &tenant->gpus->devices[i];
        uint64_t needed = tenant->accounts[i].held_bytes;
        uint64_t awaited = ledger_awaited_bytes(&gpu->ledger);

        if (!sits_on(tenant, i) || needed + awaited <= gpu->free_bytes)
            continue;

        /* Another's restore may be counted twice, so the wait runs from the end of that. */
        uint64_t deadline_ns = uv_hrtime() + ROOM_TIMEOUT_NS;
        tenant->deadline_ns = awaited ? deadline_ns : units_min(deadline_ns, tenant->deadline_ns);
        if (is_late && !awaited) {
            char *error = alloc_format("it needs %s on GPU %u, where %s is free",
                                       units_show_bytes(needed).text, gpu->number,
                                       units_show_bytes(gpu->free_bytes).text);
            tenant->is_blameless = true;
            end(tenant, error);
            free(error);
        }
        return;
    }
    copy(tenant, GPU_RESTORING);
}

/* For a tenant that has had a sample since its step began. */
static void advance(struct gpu_tenant *tenant, bool is_late)
{
    switch (tenant->step) {
    case GPU_MEASURING:
    case GPU_RETURNING:
        if (tenant->step == GPU_RETURNING || is_in_phase(tenant, LEDGER_STARTING))
            enter_phase(tenant, LEDGER_RUNNING);
        end(tenant, NULL);
        break;
    case GPU_INSPECTING:
        inspect(tenant);
        break;
    case GPU_VACATING:
    case GPU_RELEASING:
        if (has_vacated(tenant)) {
            revise_guess(tenant);
            if (tenant->step == GPU_VACATING)
                enter_phase(tenant, LEDGER_PARKED);
            end(tenant, NULL);
        } else if (is_late) {
            end(tenant, "the driver still counts its memory as in use");
        }
        break;
    case GPU_AWAITING_ROOM:
        await_room(tenant, is_late);
        break;
    case GPU_IDLE:
    case GPU_CHECKPOINTING:
    case GPU_RESTORING:
    case GPU_ENDED:
    case GPU_RELEASED:
        break;
    }
}

/* For one whose deadline has passed with no sample. */
static void give_up(struct gpu_tenant *tenant)
{
    bool is_awake = tenant->step == GPU_RETURNING; /* Only the figures are missing. */

    if (is_awake || (tenant->step == GPU_MEASURING && is_in_phase(tenant, LEDGER_STARTING)))
        enter_phase(tenant, LEDGER_RUNNING);
    tenant->is_blameless = !is_awake;
    end(tenant, is_awake ? NULL : "the NVIDIA driver is not reporting on its GPUs");
}

/* Returns whether there was one. A callback may do anything to any tenant, so this is no loop. */
static bool call_one_back(struct gpus *gpus)
{
    LIST_EACH (tenant, &gpus->tenants, struct gpu_tenant, link) {
        if (tenant->step != GPU_ENDED && tenant->step != GPU_RELEASED)
            continue;
        char *error = tenant->error;
        tenant->error = NULL;
        if (tenant->step == GPU_RELEASED) {
            forget(tenant);
            publish(gpus);
        }
        tenant->step = GPU_IDLE;
        tenant->done(tenant, error);
        free(error);
        return true;
    }
    return false;
}

/* Of all its GPUs, and from since its step began. */
static bool has_figures(const struct gpu_tenant *tenant)
{
    const struct gpus *gpus = tenant->gpus;

    for (unsigned i = 0; i < gpus->count; i++)
        if (sits_on(tenant, i) && gpus->devices[i].fault)
            return false;
    return !gpus->is_failing && gpus->samples_ended >= tenant->first_sample;
}

void tenants_proceed(struct gpus *gpus)
{
    uint64_t now_ns = uv_hrtime();

    LIST_EACH (tenant, &gpus->tenants, struct gpu_tenant, link) {
        if (has_figures(tenant))
            advance(tenant, now_ns >= tenant->deadline_ns);
        else if (now_ns >= tenant->deadline_ns)
            give_up(tenant);
    }
    publish(gpus);
    while (call_one_back(gpus))
        continue;
    gpus_schedule(gpus);
}

/* ---- Operations ---- */

static void begin(struct gpu_tenant *tenant, enum gpu_step step, uint64_t timeout_ns,
                  gpu_done *done)
{
    assert(tenant->accounts && (tenant->step == GPU_IDLE || step == GPU_RELEASING));
    tenant->done = done;
    tenant->is_blameless = false;
    await_samples(tenant, step, timeout_ns);
    gpus_schedule(tenant->gpus);
}

void gpus_admit(struct gpus *gpus, struct gpu_tenant *tenant, uint64_t gpu_mask)
{
    assert(gpus->is_known && gpus->count);
    if (list_empty(&gpus->tenants) && uv_hrtime() > gpus->sampled_ns + GAP_NS)
        gpus->follows_gap = true;

    *tenant = (struct gpu_tenant){.gpu_mask = gpu_mask,
                                  .gpus = gpus,
                                  .accounts = alloc_zeroed(gpus->count, sizeof *tenant->accounts),
                                  .deadline_ns = NEVER};
    list_append(&gpus->tenants, &tenant->link);
    for (unsigned i = 0; i < gpus->count; i++)
        if (sits_on(tenant, i))
            ledger_open(&gpus->devices[i].ledger, &tenant->accounts[i], 0);
    publish(gpus);
    gpus->samples_wanted = gpus->samples_begun + 1;
    gpus_schedule(gpus);
    warm_parker(gpus);
}

void gpus_identify(struct gpu_tenant *tenant, pid_t pid)
{
    tenant->pid = pid;
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i))
            ledger_identify(&tenant->gpus->devices[i].ledger, &tenant->accounts[i], pid);
    publish(tenant->gpus);
}

void gpus_measure(struct gpu_tenant *tenant, gpu_done *done)
{
    begin(tenant, GPU_MEASURING, STEP_TIMEOUT_NS, done);
}

void gpus_park(struct gpu_tenant *tenant, gpu_done *done)
{
    begin(tenant, GPU_INSPECTING, STEP_TIMEOUT_NS, done);
}

void gpus_wake(struct gpu_tenant *tenant, gpu_done *done)
{
    begin(tenant, GPU_AWAITING_ROOM, STEP_TIMEOUT_NS, done);
}

void gpus_expect_exit(struct gpu_tenant *tenant)
{
    for (unsigned i = 0; i < tenant->gpus->count; i++)
        if (sits_on(tenant, i))
            ledger_expect_exit(&tenant->accounts[i]);
}

void gpus_release(struct gpu_tenant *tenant, gpu_done *done)
{
    driver_forget(&tenant->gpus->parker, tenant);
    enter_phase(tenant, LEDGER_LEAVING);
    begin(tenant, GPU_RELEASING, STEP_TIMEOUT_NS, done);
}

uint64_t gpus_held_bytes(const struct gpu_tenant *tenant)
{
    uint64_t bytes = 0;

    for (unsigned i = 0; tenant->accounts && i < tenant->gpus->count; i++)
        bytes += tenant->accounts[i].bytes;
    return bytes;
}

void tenants_forget_all(struct gpus *gpus)
{
    LIST_EACH (tenant, &gpus->tenants, struct gpu_tenant, link)
        forget(tenant);
}
