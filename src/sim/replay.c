#include "sim/replay.h"

#include "base/alloc.h"
#include "base/buffer.h"
#include "policy/memory/pressure.h"
#include "policy/planner/feasibility.h"
#include "policy/planner/reason.h"

#include <stdlib.h>

struct replay {
    struct sim sim;
    const struct replay_setup *setup;
    struct replay_result *result;

    struct buffer waits[TRACE_DEPLOYMENTS_MAX]; /* For each deployment, a uint64_t a request. */

    unsigned gpus_in_use;
    uint64_t observed_ns;
    double gpu_ns; /* The integral of `gpus_in_use`. */
};

static void on_plan(struct sim *sim, const struct plan_actions *actions)
{
    struct replay *replay = CONTAINER_OF(sim, struct replay, sim);

    for (size_t i = 0; i < actions->count; i++) {
        const struct plan_action *action = &actions->items[i];
        const struct sim_deployment *deployment = action->deployment->owner;
        struct replay_totals *totals = &replay->result->deployments[deployment->index];

        totals->starts += action->verb == PLAN_START;
        totals->wakes += action->verb == PLAN_WAKE;
        totals->swaps +=
            action->reason.why >= WHY_IDLE && action->reason.why <= WHY_EVICTING_CALLEE;
        if (replay->setup->on_event) {
            char *words = reason_for_action(action, sim->now_ns);
            replay->setup->on_event(replay->setup->context, sim->now_ns, words);
            free(words);
        }
    }
}

static void on_end(struct sim_request *request, enum sim_ending ending)
{
    struct replay *replay = CONTAINER_OF(request->deployment->sim, struct replay, sim);
    uint64_t wait_ns =
        (request->replica ? request->started_ns : replay->sim.now_ns) - request->arrived_ns;
    size_t index = request->deployment->index;

    buffer_add(&replay->waits[index], (struct bytes){(const char *)&wait_ns, sizeof wait_ns});
    replay->result->deployments[index].refused += ending == SIM_REFUSED;
}

static uint64_t count_seats(const struct replay_setup *setup)
{
    const struct sim_model *model = &setup->model;
    uint64_t each =
        units_min(PLAN_WHOLE / model->resources.share, setup->gpu_bytes / model->gpu_bytes);

    return each * (setup->gpus - setup->gpus % model->resources.gpus);
}

static void on_step(struct sim *sim)
{
    struct replay *replay = CONTAINER_OF(sim, struct replay, sim);
    struct replay_result *result = replay->result;
    uint64_t taken = 0;

    replay->gpu_ns += replay->gpus_in_use * (double)(sim->now_ns - replay->observed_ns);
    replay->observed_ns = sim->now_ns;
    replay->gpus_in_use = 0;
    for (unsigned i = 0; i < sim->plan.gpu_count; i++) {
        replay->gpus_in_use += sim->seats[i] > 0;
        taken += sim->seats[i];
    }
    result->was_full = result->was_full || taken >= count_seats(replay->setup);
    result->peak_gpus = (unsigned)units_max(result->peak_gpus, replay->gpus_in_use);
    result->peak_host_bytes = units_max(result->peak_host_bytes, sim->host_bytes);
}

/* Sets the percentiles by nearest rank, so that each is a wait that some request had. */
static void rank_waits(struct replay_totals *totals, const struct buffer *waits)
{
    uint64_t *waits_ns = (uint64_t *)waits->memory;

    totals->requests = buffer_size(waits) / sizeof *waits_ns;
    if (!totals->requests)
        return;
    qsort(waits_ns, totals->requests, sizeof *waits_ns, units_compare);
    totals->p50_ns = waits_ns[(totals->requests * 50 - 1) / 100];
    totals->p99_ns = waits_ns[(totals->requests * 99 - 1) / 100];
    totals->max_ns = waits_ns[totals->requests - 1];
}

static void sum_up(struct replay *replay, uint32_t deployment_count)
{
    struct replay_result *result = replay->result;
    struct buffer all_waits = {0};

    for (uint32_t i = 0; i < deployment_count; i++) {
        struct replay_totals *totals = &result->deployments[i];
        rank_waits(totals, &replay->waits[i]);
        buffer_add(&all_waits, buffer_bytes(&replay->waits[i]));
        buffer_fini(&replay->waits[i]);
        result->all.refused += totals->refused;
        result->all.starts += totals->starts;
        result->all.wakes += totals->wakes;
        result->all.swaps += totals->swaps;
    }
    rank_waits(&result->all, &all_waits);
    buffer_fini(&all_waits);
    result->mean_gpus = replay->gpu_ns / (double)units_max(replay->observed_ns, 1);
}

static void play(struct sim *sim, const struct trace *trace, struct sim_deployment **deployments)
{
    sim_run_until(sim, 0);
    while (plan_is_anyone_starting(&sim->plan))
        sim_step(sim, NEVER);

    uint64_t origin_ns = sim->now_ns;
    for (size_t i = 0; i < trace->count; i++) {
        const struct trace_request *request = &trace->requests[i];
        sim_run_until(sim, origin_ns + request->arrived_ns);
        sim_submit(deployments[request->deployment], request->run_ns, false);
    }
    while (sim->unfinished && sim_step(sim, NEVER))
        continue;
}

char *replay_run(const struct trace *trace, const struct replay_setup *setup,
                 struct replay_result *result)
{
    struct replay replay = {.setup = setup, .result = result};
    struct sim_deployment *deployments[TRACE_DEPLOYMENTS_MAX];
    struct plan_gpu gpus[PLAN_GPUS_MAX];
    struct sim *sim = &replay.sim;

    *result = (struct replay_result){0};
    sim_init(sim, (struct sim_hooks){.on_plan = on_plan, .on_end = on_end, .on_step = on_step});
    for (unsigned i = 0; i < setup->gpus; i++)
        gpus[i] = (struct plan_gpu){.number = i, .total_bytes = setup->gpu_bytes};
    plan_on_gpus(&sim->plan, gpus, setup->gpus, setup->can_park, NULL);
    if (setup->host_budget_bytes) {
        plan_on_host_budget(&sim->plan, setup->host_budget_bytes);
        pressure_set_overhead(&sim->plan, (struct pressure_facts){0});
    }
    for (uint32_t i = 0; i < trace->name_count; i++)
        deployments[i] = sim_add_deployment(sim, trace->names[i], &setup->model);

    char *misfit = feasibility_check(&sim->plan);
    if (!misfit) {
        result->deployments = alloc_zeroed(trace->name_count, sizeof *result->deployments);
        play(sim, trace, deployments);
        sum_up(&replay, trace->name_count);
    }
    sim_fini(sim);
    return misfit;
}

void replay_result_fini(struct replay_result *result)
{
    free(result->deployments);
}
