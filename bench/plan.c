/* Times the planner for 1,000 deployments on 8 GPUs, in the mixes that give it most to do.
 *
 * A mix leads to the same planner runs each time it is played. Each run counts at its fastest time,
 * which leaves out the machine's noise. It prints a line for each mix: the median and the slowest
 * run in microseconds, and the mix's name. */
#include "sim/random.h"
#include "sim/sim.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { DEPLOYMENTS = 1000, GPUS = 8, PLANS = 1500, ROUNDS = 3 };

struct mix {
    const char *name;
    uint32_t busy;  /* How many deployments get requests. */
    uint32_t share; /* 0 for a mix of sizes, from a hundredth of a GPU to two GPUs. */
    uint32_t min_replicas, pinned;
    bool has_calls;
    uint64_t host_bytes;
};

static const struct mix mixes[] = {
    {"20 busy, half a GPU each", 20, 5000},
    {"all waiting, half a GPU each", DEPLOYMENTS, 5000},
    {"all waiting, a hundredth each", DEPLOYMENTS, 100},
    {"all waiting, a two-hundredth each", DEPLOYMENTS, 50},
    {"all waiting, 700 pinned", DEPLOYMENTS, 100, 1, 700},
    {"all waiting, every size", DEPLOYMENTS, 0},
    {"all waiting, calling in pairs", DEPLOYMENTS, 100, .has_calls = true},
    {"all waiting, short of host memory", DEPLOYMENTS, 100, .host_bytes = GIB(64)},
    {"20 busy, all with a minimum of 2", 20, 100, 2},
};

static uint64_t cpu_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return SECONDS(now.tv_sec) + (uint64_t)now.tv_nsec;
}

static uint64_t began_ns, times_ns[PLANS];
static size_t timed;

static void on_plan(struct sim *sim, const struct plan_actions *actions)
{
    (void)sim, (void)actions;
    if (began_ns && timed < PLANS) {
        times_ns[timed] = units_min(times_ns[timed], cpu_ns() - began_ns);
        timed++;
    }
    began_ns = 0;
}

static struct sim_model model_for(const struct mix *mix, uint32_t index)
{
    static const uint32_t sizes[] = {100, 100, 100, 100, 100, 100, 500, 2500, 10000, 20000};
    uint32_t size = mix->share ? mix->share : sizes[index % COUNT_OF(sizes)];
    uint32_t share = (uint32_t)units_min(size, PLAN_WHOLE);

    return (struct sim_model){.resources = {.scaling = scaling_between(mix->min_replicas, 4),
                                            .gpus = size / share,
                                            .share = share,
                                            .is_pinned = index < mix->pinned},
                              .slots = 1,
                              .gpu_bytes = MIB(6) * share,
                              .host_bytes = MIB(100),
                              .load_ns = SECONDS(2),
                              .park_ns = MS(500),
                              .wake_ns = MS(500),
                              .stop_ns = MS(100)};
}

static void play(const struct mix *mix)
{
    static struct sim_deployment *deployments[DEPLOYMENTS];
    struct random random = {1};
    struct plan_gpu gpus[GPUS];
    struct sim sim;

    sim_init(&sim, (struct sim_hooks){.on_plan = on_plan});
    for (unsigned i = 0; i < GPUS; i++)
        gpus[i] = (struct plan_gpu){.number = i, .total_bytes = GIB(80)};
    plan_on_gpus(&sim.plan, gpus, GPUS, true, NULL);
    if (mix->host_bytes)
        plan_on_host_budget(&sim.plan, mix->host_bytes);
    for (uint32_t i = 0; i < DEPLOYMENTS; i++) {
        struct sim_model model = model_for(mix, i);
        deployments[i] = sim_add_deployment(&sim, "app", &model);
        if (mix->has_calls && i % 2)
            sim_add_call(deployments[i - 1], deployments[i], true);
    }

    timed = 0;
    began_ns = cpu_ns();
    sim_replan(&sim);
    for (uint32_t i = DEPLOYMENTS - mix->busy; i < DEPLOYMENTS; i++)
        for (int requests = 0; requests < 30; requests++)
            sim_submit(deployments[i], units_ns(0.5 + random_fraction(&random)), false);
    do
        began_ns = cpu_ns();
    while (timed < PLANS && sim_step(&sim, NEVER));
    sim_fini(&sim);
}

int main(void)
{
    for (const struct mix *mix = mixes; mix < mixes + COUNT_OF(mixes); mix++) {
        for (size_t i = 0; i < PLANS; i++)
            times_ns[i] = NEVER;
        for (int round = 0; round < ROUNDS; round++)
            play(mix);
        qsort(times_ns, timed, sizeof *times_ns, units_compare);
        uint64_t median_ns = times_ns[timed / 2];
        printf("%.0f %.0f %s\n", (double)median_ns / 1e3, (double)times_ns[timed - 1] / 1e3,
               mix->name);
        fflush(stdout);
    }
}
