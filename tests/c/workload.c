#include "workload.h"

#include "base/alloc.h"
#include "base/units.h"
#include "policy/planner/reason.h"
#include "sim/random.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#define MODEL_BYTES GIB(6)
#define PROCESS_BYTES GIB(1)
#define BURST_S 60.0
#define QUIET_S 240.0
#define REQUESTS_MIN 2000

#define PICK(random, ...)                                                                          \
    ((const double[]){__VA_ARGS__})[random_next(random) % COUNT_OF(((const double[]){__VA_ARGS__}))]

/* ---- Making a workload ---- */

struct workload workload_from_seed(uint64_t seed)
{
    struct random random = {seed};
    struct workload made = {.seed = seed};

    made.apps = (unsigned)PICK(&random, 2, 3, 4, 6, 10, 20, 40);
    do {
        made.gpus = (unsigned)PICK(&random, 1, 2, 3, 4, 8);
        made.seats_each = (unsigned)PICK(&random, 1, 1, 2);
    } while (made.gpus * made.seats_each >= made.apps);
    made.parked_max = (unsigned)(made.apps * PICK(&random, 0.25, 0.5, 1, 1));
    made.load_s = PICK(&random, 5, 15, 30);
    made.park_s = PICK(&random, 0.1, 0.5, 2);
    made.traffic = PICK(&random, 0, 1) > 0 ? TRAFFIC_BURSTS : TRAFFIC_STEADY;
    made.has_varied_runs = PICK(&random, 0, 1) > 0;

    /* The apps' work comes to `busy` of the seats' time, shared equally or by Zipf's law. */
    double busy = PICK(&random, 0.02, 0.1, 0.3, 0.5), skew = PICK(&random, 0, 1);
    double run_s = PICK(&random, 0.05, 0.05, 1, 20, 0), weights = 0, rate = 0;
    for (unsigned i = 0; i < made.apps; i++)
        weights += pow(i + 1, -skew);
    for (unsigned i = 0; i < made.apps; i++) {
        double part = busy * made.gpus * made.seats_each * pow(i + 1, -skew) / weights;
        if (made.traffic == TRAFFIC_BURSTS)
            part *= 1 + QUIET_S / BURST_S;
        made.each[i].run_s = run_s > 0 ? run_s : PICK(&random, 0.05, 0.05, 1, 20);
        made.each[i].pause_s = fmax(made.each[i].run_s / fmin(part, 0.6), 0.5);
        rate += 1 / made.each[i].pause_s;
    }
    if (made.traffic == TRAFFIC_BURSTS) /* It takes many bursts to make a sample. */
        made.duration_s = fmax(REQUESTS_MIN / rate, 3600) * (1 + QUIET_S / BURST_S);
    else
        made.duration_s = fmax(REQUESTS_MIN / rate, 3600);
    for (unsigned i = 1; i < made.apps; i++) { /* No order of apps favours a fixed assignment. */
        struct workload_app *other = &made.each[random_next(&random) % (i + 1)], app = *other;
        *other = made.each[i];
        made.each[i] = app;
    }
    return made;
}

char *workload_describe(const struct workload *workload)
{
    static const char *const traffics[] = {"steady", "bursts", "clients"};
    double shortest_s = INFINITY, longest_s = 0, rate = 0;

    for (unsigned i = 0; i < workload->apps; i++) {
        shortest_s = fmin(shortest_s, workload->each[i].run_s);
        longest_s = fmax(longest_s, workload->each[i].run_s);
        rate += 1 / workload->each[i].pause_s;
    }
    return alloc_format("%u apps, %u x %u seats, %u parked, load %g s, park %g s, %s at %.2g/s, "
                        "runs of %g to %g s%s",
                        workload->apps, workload->gpus, workload->seats_each, workload->parked_max,
                        workload->load_s, workload->park_s, traffics[workload->traffic], rate,
                        shortest_s, longest_s, workload->has_varied_runs ? ", varied" : "");
}

/* ---- Running a workload ---- */

struct client {
    struct sim_event sends;
    struct sim_deployment *deployment;
    struct random random;
    double burst_ends_s;
    char name[16];
};

struct run {
    struct sim sim;
    const struct workload *workload;
    struct client clients[WORKLOAD_APPS_MAX];
    uint64_t *waits_ns;
    size_t count, capacity;
};

static struct run *run_of(struct sim *sim)
{
    return CONTAINER_OF(sim, struct run, sim);
}

static void pause_client(struct client *client)
{
    struct sim *sim = client->deployment->sim;
    const struct workload *workload = run_of(sim)->workload;
    double pause_s = workload->each[client->deployment->index].pause_s;
    double at_s = units_seconds(sim->now_ns) + random_exponential(&client->random, pause_s);

    while (workload->traffic == TRAFFIC_BURSTS && at_s > client->burst_ends_s) {
        double begins_s = client->burst_ends_s + random_exponential(&client->random, QUIET_S);
        client->burst_ends_s = begins_s + random_exponential(&client->random, BURST_S);
        at_s = begins_s + random_exponential(&client->random, pause_s);
    }
    if (at_s < workload->duration_s)
        event_queue_set(&sim->events, &client->sends, units_max(units_ns(at_s), sim->now_ns));
}

static void on_send(struct sim_event *event)
{
    struct client *client = CONTAINER_OF(event, struct client, sends);
    const struct workload *workload = run_of(client->deployment->sim)->workload;
    double run_s = workload->each[client->deployment->index].run_s;

    if (workload->has_varied_runs)
        run_s = random_exponential(&client->random, run_s);
    if (workload->traffic != TRAFFIC_CLIENTS)
        pause_client(client);
    sim_submit(client->deployment, units_ns(run_s), false);
}

static void add_wait(struct run *run, const struct sim_request *request, uint64_t until_ns)
{
    if (request->arrived_ns < units_ns(run->workload->warm_up_s))
        return;
    if (run->count == run->capacity) {
        run->capacity = 2 * run->capacity + 1024;
        run->waits_ns = alloc_resize(run->waits_ns, run->capacity * sizeof *run->waits_ns);
    }
    run->waits_ns[run->count++] = until_ns - request->arrived_ns;
}

static void on_end(struct sim_request *request, enum sim_ending ending)
{
    struct run *run = run_of(request->deployment->sim);

    assert(ending == SIM_ANSWERED);
    add_wait(run, request, request->started_ns);
    if (run->workload->traffic == TRAFFIC_CLIENTS)
        pause_client(&run->clients[request->deployment->index]);
}

static void print_events(struct sim *sim, const struct plan_actions *actions)
{
    for (size_t i = 0; i < actions->count; i++) {
        char *words = reason_for_action(&actions->items[i], sim->now_ns);
        fprintf(stderr, "%9.3f  %s\n", units_seconds(sim->now_ns), words);
        free(words);
    }
}

static void set_up(struct run *run)
{
    const struct workload *workload = run->workload;
    struct plan *plan = &run->sim.plan;
    struct random seeds = {~workload->seed};
    const struct sim_model model = {.resources = {.scaling = scaling_between(0, 1),
                                                  .gpus = 1,
                                                  .share = PLAN_WHOLE / workload->seats_each},
                                    .slots = 1,
                                    .gpu_bytes = MODEL_BYTES,
                                    .host_bytes = PROCESS_BYTES,
                                    .load_ns = units_ns(workload->load_s),
                                    .park_ns = units_ns(workload->park_s),
                                    .wake_ns = units_ns(workload->park_s),
                                    .stop_ns = MS(100)};

    plan->can_park = true;
    plan->host_budget_bytes = PROCESS_BYTES * workload->gpus * workload->seats_each +
                              (PROCESS_BYTES + MODEL_BYTES) * workload->parked_max;
    for (; plan->gpu_count < workload->gpus; plan->gpu_count++)
        plan->gpus[plan->gpu_count] =
            (struct plan_gpu){.number = plan->gpu_count, .total_bytes = GIB(16)};
    for (unsigned i = 0; i < workload->apps; i++) {
        struct client *client = &run->clients[i];
        snprintf(client->name, sizeof client->name, "app%u", i);
        client->deployment = sim_add_deployment(&run->sim, client->name, &model);
        client->random = (struct random){random_next(&seeds)};
        client->sends.callback = on_send;
        pause_client(client);
    }
}

double workload_p90_s(const struct workload *workload, void (*schedule)(struct sim *))
{
    struct run run = {.workload = workload};
    uint64_t ends_ns = units_ns(workload->duration_s);

    sim_init(&run.sim, (struct sim_hooks){.schedule = schedule, .on_end = on_end});
    if (!schedule && getenv("EVENTS"))
        run.sim.hooks.on_plan = print_events;
    set_up(&run);
    sim_run_until(&run.sim, ends_ns);
    for (unsigned i = 0; i < workload->apps;
         i++) /* Unfinished requests count with their wait so far. */
        LIST_EACH (request, &run.clients[i].deployment->queue, struct sim_request, link)
            add_wait(&run, request, ends_ns);
    assert(run.count);

    qsort(run.waits_ns, run.count, sizeof *run.waits_ns, units_compare);
    double p90_s = units_seconds(run.waits_ns[(run.count * 90 - 1) / 100]);
    free(run.waits_ns);
    sim_fini(&run.sim);
    return p90_s;
}
