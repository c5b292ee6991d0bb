#include "server/gpu/gpus.h"

#include "base/alloc.h"
#include "base/log.h"
#include "server/gpu/driver_helper.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#define SAMPLE_EVERY_NS SECONDS(1)
#define SAMPLE_EAGERLY_NS MS(20) /* While an operation waits for the figures to change. */
#define SAMPLE_TIMEOUT_NS SECONDS(5)
#define GAP_NS MS(100) /* Less than it takes to make a context. */

#define STEP_TIMEOUT_NS SECONDS(5) /* For a step that waits on samples. */
#define ROOM_TIMEOUT_NS SECONDS(2)
#define COPY_TIMEOUT_NS SECONDS(10) /* And a nanosecond for each byte, or 1 s for each GB. */

static bool sits_on(const struct gpu_tenant *tenant, unsigned index)
{
    return tenant->gpu_mask >> index & 1;
}

/* Copies the ledgers' figures to where the caller reads them. */
static void publish(struct gpus *gpus)
{
    for (unsigned i = 0; i < gpus->count; i++)
        gpus->devices[i].foreign_bytes = gpus->devices[i].ledger.foreign_bytes;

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

static void proceed(struct gpus *gpus);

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
    if (json_is_false(json_object_get(answer, "can_park")))
        gpus->can_park = false;
}

static void on_probed(void *context, json_t *answer, const char *error)
{
    struct gpus *gpus = context;

    (void)error; /* A helper that was lost is replaced when it is needed. */
    heed_parker(gpus, answer);
    if (!gpus->can_park)
        driver_dismiss(&gpus->parker);
}

/* cuInit takes seconds, which a park or a wake should not have to wait for. */
static void warm_parker(struct gpus *gpus)
{
    if (gpus->can_park && !gpus->parker.helper)
        driver_call(&gpus->parker, json_pack("{ss}", "op", "probe"), SAMPLE_TIMEOUT_NS, on_probed,
                    gpus);
}

static void on_copied(void *context, json_t *answer, const char *error)
{
    struct gpu_tenant *tenant = context;

    heed_parker(tenant->gpus, answer);
    warm_parker(tenant->gpus);
    if (error)
        end(tenant, error);
    else
        await_samples(tenant, tenant->step == GPU_CHECKPOINTING ? GPU_VACATING : GPU_RETURNING,
                      STEP_TIMEOUT_NS);
    proceed(tenant->gpus);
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

/* ---- Samples ---- */

static void schedule(struct gpus *gpus);

static uint64_t read_number(json_t *value, uint64_t limit)
{
    json_int_t number = json_integer_value(value);
    return number > 0 ? units_min((uint64_t)number, limit) : 0;
}

static void read_sample(struct gpu *gpu, json_t *report, bool follows_gap)
{
    json_t *rows = json_object_get(report, "processes"), *row;
    struct ledger_process *processes = alloc_zeroed(json_array_size(rows) + 1, sizeof *processes);
    size_t index;

    json_array_foreach (rows, index, row)
        processes[index] = (struct ledger_process){
            .pid = (pid_t)read_number(json_array_get(row, 0), INT32_MAX),
            .group = (pid_t)read_number(json_array_get(row, 1), INT32_MAX),
            .bytes = read_number(json_array_get(row, 2), gpu->total_bytes),
        };
    gpu->free_bytes = read_number(json_object_get(report, "free"), gpu->total_bytes);
    ledger_update(&gpu->ledger, &(struct ledger_sample){gpu->total_bytes - gpu->free_bytes,
                                                        processes, index, follows_gap});
    free(processes);
    gpu_load_read(&gpu->load, report, uv_hrtime());
}

static void conclude_look(struct gpus *gpus, const char *absence)
{
    gpus->is_known = true;
    if (!absence)
        return;
    while (gpus->count)
        ledger_fini(&gpus->devices[--gpus->count].ledger);
    gpus->absence = alloc_string(absence);
    gpus->can_park = false;
    driver_dismiss(&gpus->sampler);
}

static void on_sampled(void *context, json_t *answer, const char *error)
{
    struct gpus *gpus = context;
    json_t *reports = json_object_get(answer, "gpus");
    bool is_first = !gpus->is_known;

    if (!error && json_array_size(reports) != gpus->count)
        error = "the driver helper's answer makes no sense";
    gpus->samples_ended++;
    gpus->sampled_ns = uv_hrtime();
    if (error) {
        if (!is_first && !gpus->is_failing)
            log_warning("cannot measure the GPUs, and will keep trying: %s", error);
        backoff_record(&gpus->backoff, BACKOFF_FAILED_TO_START, gpus->sampled_ns);
        driver_dismiss(&gpus->sampler);
    } else {
        for (unsigned i = 0; i < gpus->count; i++)
            read_sample(&gpus->devices[i], json_array_get(reports, i), gpus->follows_gap);
        gpus->follows_gap = false;
        gpus->backoff = (struct backoff){0};
    }
    gpus->is_failing = error;
    if (is_first)
        conclude_look(gpus, error);
    proceed(gpus);

    /* If a later one has been asked for, the caller would take this for it. */
    if (!is_first && !gpus->is_closed && gpus->samples_ended >= gpus->sample_promised &&
        gpus->on_sample)
        gpus->on_sample(gpus);
}

static void begin_sample(struct gpus *gpus)
{
    json_t *uuids = json_array();

    for (unsigned i = 0; i < gpus->count; i++)
        json_array_append_new(uuids, json_string(gpus->devices[i].uuid));
    gpus->samples_begun++;
    driver_call(&gpus->sampler, json_pack("{ss so}", "op", "sample", "uuids", uuids),
                SAMPLE_TIMEOUT_NS, on_sampled, gpus);
}

static void on_looked(void *context, json_t *answer, const char *error)
{
    struct gpus *gpus = context;
    json_t *found = json_object_get(answer, "gpus");

    while (!error && gpus->count < units_min(json_array_size(found), PLAN_GPUS_MAX)) {
        struct gpu *gpu = &gpus->devices[gpus->count];
        const char *uuid, *name;
        json_int_t total;
        int number, is_exclusive;

        if (json_unpack(json_array_get(found, gpus->count), "{si ss ss sI sb}", "number", &number,
                        "uuid", &uuid, "name", &name, "total", &total, "exclusive", &is_exclusive))
            break;
        *gpu = (struct gpu){.number = (unsigned)number,
                            .total_bytes = (uint64_t)total,
                            .is_exclusive = is_exclusive};
        snprintf(gpu->uuid, sizeof gpu->uuid, "%s", uuid);
        snprintf(gpu->name, sizeof gpu->name, "%s", name);
        ledger_init(&gpu->ledger);
        gpus->count++;
    }
    heed_parker(gpus, answer);
    if (gpus->count)
        begin_sample(gpus);
    else
        conclude_look(gpus, error ? error : "the driver helper's answer makes no sense");
    schedule(gpus);
}

/* ---- The clock ---- */

static void on_timer(uv_timer_t *timer)
{
    struct gpus *gpus = CONTAINER_OF(timer, struct gpus, timer);

    if (gpus->count) {
        proceed(gpus);
        return;
    }
    /* With no GPU, a sample is nothing more than this. */
    gpus->samples_ended = gpus->samples_begun = gpus->samples_wanted;
    if (gpus->on_sample)
        gpus->on_sample(gpus);
}

/* Begins a sample if one is due, and sets the timer. It calls nothing back. */
static void schedule(struct gpus *gpus)
{
    uint64_t now_ns = uv_hrtime(), sample_ns = NEVER, due_ns = NEVER;

    if (!gpus->is_known || gpus->is_closed)
        return;
    if (gpus->is_watched)
        sample_ns = gpus->sampled_ns + SAMPLE_EVERY_NS;
    LIST_EACH (tenant, &gpus->tenants, struct gpu_tenant, link) {
        uint64_t every_ns = tenant->deadline_ns == NEVER ? SAMPLE_EVERY_NS : SAMPLE_EAGERLY_NS;
        sample_ns = units_min(sample_ns, gpus->sampled_ns + every_ns);
        due_ns = units_min(due_ns, tenant->deadline_ns);
    }
    if (gpus->samples_wanted > gpus->samples_begun)
        sample_ns = now_ns;
    if (gpus->samples_begun == gpus->samples_ended) {
        sample_ns = units_max(sample_ns, gpus->backoff.not_before_ns);
        if (gpus->count && sample_ns <= now_ns)
            begin_sample(gpus);
        else
            due_ns = units_min(due_ns, sample_ns);
    }
    if (due_ns == NEVER)
        uv_timer_stop(&gpus->timer);
    else
        uv_timer_start(&gpus->timer, on_timer, units_ms_until(due_ns, now_ns), 0);
}

/* Takes every operation as far as it can go. Only for events from the loop. */
static void proceed(struct gpus *gpus)
{
    uint64_t now_ns = uv_hrtime();

    LIST_EACH (tenant, &gpus->tenants, struct gpu_tenant, link) {
        if (!gpus->is_failing && gpus->samples_ended >= tenant->first_sample)
            advance(tenant, now_ns >= tenant->deadline_ns);
        else if (now_ns >= tenant->deadline_ns)
            give_up(tenant);
    }
    publish(gpus);
    while (call_one_back(gpus))
        continue;
    schedule(gpus);
}

/* ---- Operations ---- */

static void begin(struct gpu_tenant *tenant, enum gpu_step step, uint64_t timeout_ns,
                  gpu_done *done)
{
    assert(tenant->accounts && (tenant->step == GPU_IDLE || step == GPU_RELEASING));
    tenant->done = done;
    tenant->is_blameless = false;
    await_samples(tenant, step, timeout_ns);
    schedule(tenant->gpus);
}

void gpus_admit(struct gpus *gpus, struct gpu_tenant *tenant, pid_t pid, uint64_t gpu_mask)
{
    assert(gpus->is_known && gpus->count);
    if (list_empty(&gpus->tenants) && uv_hrtime() > gpus->sampled_ns + GAP_NS)
        gpus->follows_gap = true;

    *tenant = (struct gpu_tenant){.pid = pid,
                                  .gpu_mask = gpu_mask,
                                  .gpus = gpus,
                                  .accounts = alloc_zeroed(gpus->count, sizeof *tenant->accounts),
                                  .deadline_ns = NEVER};
    list_append(&gpus->tenants, &tenant->link);
    for (unsigned i = 0; i < gpus->count; i++)
        if (sits_on(tenant, i))
            ledger_open(&gpus->devices[i].ledger, &tenant->accounts[i], pid);
    publish(gpus);
    gpus->samples_wanted = gpus->samples_begun + 1;
    schedule(gpus);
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

void gpus_sample(struct gpus *gpus)
{
    /* The first sample belongs to the look, and is not announced. */
    gpus->sample_promised = gpus->samples_wanted = units_max(gpus->samples_begun, 1) + 1;
    schedule(gpus);
}

void gpus_watch(struct gpus *gpus)
{
    gpus->is_watched = gpus->count > 0;
    schedule(gpus);
}

void gpus_measure(struct gpus *gpus, struct gpu_tenant *tenant, gpu_done *done)
{
    assert(tenant->gpus == gpus);
    begin(tenant, GPU_MEASURING, STEP_TIMEOUT_NS, done);
}

void gpus_park(struct gpus *gpus, struct gpu_tenant *tenant, gpu_done *done)
{
    assert(tenant->gpus == gpus);
    begin(tenant, GPU_INSPECTING, STEP_TIMEOUT_NS, done);
}

void gpus_wake(struct gpus *gpus, struct gpu_tenant *tenant, gpu_done *done)
{
    assert(tenant->gpus == gpus);
    begin(tenant, GPU_AWAITING_ROOM, STEP_TIMEOUT_NS, done);
}

void gpus_release(struct gpus *gpus, struct gpu_tenant *tenant, gpu_done *done)
{
    driver_forget(&gpus->parker, tenant);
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

char *gpus_name_devices(const struct gpus *gpus, uint64_t gpu_mask)
{
    char *names = alloc_string("");

    for (unsigned i = 0; i < gpus->count; i++)
        if (gpu_mask >> i & 1)
            alloc_replace(&names,
                          alloc_format("%s%s%s", names, *names ? "," : "", gpus->devices[i].uuid));
    return names;
}

void gpus_init(struct gpus *gpus, struct processes *processes)
{
    *gpus = (struct gpus){.can_park = true};
    list_init(&gpus->tenants);
    uv_timer_init(processes->channel.poll.loop, &gpus->timer);
    driver_init(&gpus->sampler, processes, DRIVER_SAMPLER);
    driver_init(&gpus->parker, processes, DRIVER_PARKER);
    driver_call(&gpus->sampler, json_pack("{ss}", "op", "look"), DRIVER_START_NS, on_looked, gpus);
}

void gpus_fini(struct gpus *gpus)
{
    gpus->is_closed = true;
    LIST_EACH (tenant, &gpus->tenants, struct gpu_tenant, link)
        forget(tenant);
    for (unsigned i = 0; i < gpus->count; i++) {
        ledger_fini(&gpus->devices[i].ledger);
        gpu_load_fini(&gpus->devices[i].load);
    }
    driver_fini(&gpus->sampler);
    driver_fini(&gpus->parker);
    uv_close((uv_handle_t *)&gpus->timer, NULL);
    alloc_replace(&gpus->absence, NULL);
}
