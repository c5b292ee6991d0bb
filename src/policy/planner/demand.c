#include "policy/planner/demand.h"

#include "base/alloc.h"

#include <math.h>
#include <stdlib.h>

#define RUN_WEIGHT 0.1 /* The weight of the latest request in the moving mean. */
#define GAP_WEIGHT 0.2
#define HALF_ACTIVE_NS 200e9 /* The idle time at which demand_activity() falls to a half. */

void demand_init(struct demand *demand, const struct scaling *scaling, uint64_t now_ns)
{
    *demand = (struct demand){
        .scaling = scaling, .observed_ns = now_ns, .slots = 1, .excess_since_ns = NEVER};
}

void demand_fini(struct demand *demand)
{
    free(demand->needed_ns);
}

static double load(const struct demand *demand)
{
    return (double)demand->waiting + demand->running;
}

static uint32_t round_up(double replicas)
{
    return (uint32_t)ceil(fmin(replicas, 1e9) - SCALING_SLACK);
}

uint32_t demand_wanted(const struct demand *demand)
{
    return round_up(load(demand) / demand->scaling->target);
}

uint32_t demand_step_up(const struct demand *demand, uint32_t replicas)
{
    double gap = load(demand) / demand->scaling->target - replicas;
    return gap > 0 ? round_up(replicas + demand->scaling->up_factor * gap) : replicas;
}

void demand_record_needed(struct demand *demand, uint32_t replicas, uint64_t now_ns)
{
    replicas = (uint32_t)units_min(replicas, demand->scaling->max_replicas);
    if (replicas > demand->most_needed) {
        demand->needed_ns = alloc_resize(demand->needed_ns, (replicas + 1) * sizeof(uint64_t));
        while (demand->most_needed < replicas)
            demand->needed_ns[++demand->most_needed] = 0;
    }
    if (replicas)
        demand->needed_ns[replicas] = now_ns;
}

uint64_t demand_surplus_at(const struct demand *demand, uint32_t replicas)
{
    const struct scaling *scaling = demand->scaling;
    uint64_t needed_ns = 0;

    for (uint32_t count = replicas; count <= demand->most_needed; count++)
        needed_ns = units_max(needed_ns, demand->needed_ns[count]);
    uint64_t delay_ns = replicas == 1 ? scaling->zero_delay_ns : scaling->down_delay_ns;
    return units_after(needed_ns, units_max(delay_ns, 1));
}

/* Returns whether a dip in demand restarts the upscale delay. */
static bool dip_counts(const struct demand *demand, uint32_t replicas, uint64_t now_ns)
{
    if (demand->scaling->aggregation == SCALING_MEAN)
        return demand->mean_load <= replicas * demand->scaling->target;
    return demand->scaling->aggregation == SCALING_MIN ||
           now_ns - demand->excess_ns > demand->scaling->look_back_ns;
}

/* Returns requests a second. `gap_ns` is doubled because it is a geometric mean, which for random
 * gaps is about half of the arithmetic one. */
double demand_rate(const struct demand *demand)
{
    bool is_known = demand->gap_ns > 0 || (demand->waiting > 1 && demand->run_ns > 0);
    return is_known ? 1e9 / (2 * demand->gap_ns + demand->run_ns) : 0;
}

double demand_activity(const struct demand *demand, uint64_t now_ns)
{
    double unused_ns = load(demand) > 0 ? 0 : (double)(now_ns - demand->used_ns);
    double half_ns = fmax(HALF_ACTIVE_NS, 4 * demand->gap_ns);

    return demand->used_ns || load(demand) > 0 ? half_ns / (half_ns + unused_ns) : 0;
}

/* Updates `gap_ns`. The mean is geometric, so that a long pause, such as a night, counts little. */
static void record_gap(struct demand *demand, uint64_t now_ns)
{
    double gap_ns = (double)units_max(now_ns - demand->used_ns, MS(1));
    demand->gap_ns =
        demand->gap_ns > 0 ? demand->gap_ns * pow(gap_ns / demand->gap_ns, GAP_WEIGHT) : gap_ns;
}

void demand_observe(struct demand *demand, uint32_t waiting, uint32_t running, uint32_t replicas,
                    uint64_t now_ns)
{
    /* Account for the time since the last call, using the previous request counts. */
    double elapsed_ns = (double)(now_ns - demand->observed_ns);
    double half_look_ns = (double)demand->scaling->look_back_ns / 2;
    uint32_t wanted = demand_wanted(demand);

    if (elapsed_ns > 0)
        demand->mean_load +=
            (load(demand) - demand->mean_load) * fmin(1, elapsed_ns / fmax(half_look_ns, 1));
    demand->waited_ns = waiting ? demand->waited_ns + demand->waiting * elapsed_ns : 0;
    demand_record_needed(demand, wanted, now_ns);
    if (wanted > replicas)
        demand->excess_ns = now_ns;
    else if (dip_counts(demand, replicas, now_ns))
        demand->excess_since_ns = NEVER;
    if ((waiting || running) && load(demand) == 0 && demand->used_ns)
        record_gap(demand, now_ns);
    if (waiting || running || load(demand) > 0)
        demand->used_ns = now_ns;
    if (waiting && running && replicas)
        demand->slots = fmax((double)running / replicas, 1);

    demand->observed_ns = now_ns;
    demand->waiting = waiting;
    demand->running = running;
    wanted = demand_wanted(demand);
    demand_record_needed(demand, wanted, now_ns);
    if (wanted > replicas)
        demand->excess_since_ns = units_min(demand->excess_since_ns, now_ns);
}

void demand_on_finished(struct demand *demand, uint64_t run_ns)
{
    demand->run_ns += ((double)run_ns - demand->run_ns) * (demand->run_ns > 0 ? RUN_WEIGHT : 1);
}

bool demand_is_overdue(const struct demand *demand)
{
    return units_after(demand->excess_since_ns, demand->scaling->up_delay_ns) <=
           demand->observed_ns;
}

/* Adding a replica to n shortens every wait by 1/(n + 1). That applies to what the backlog has yet
 * to wait, and to what it has waited, which predicts the wait of clients who keep sending. */
bool demand_pays(const struct demand *demand, uint32_t replicas, uint64_t cost_ns)
{
    /* The time between two claims. */
    double gap_ns = demand->run_ns / fmax(demand->running, replicas);
    double ahead_ns = gap_ns * demand->waiting * (demand->waiting + 1.0) / 2;

    return demand->waiting && (demand->waited_ns + ahead_ns) / (replicas + 1) > (double)cost_ns;
}

void demand_spend(struct demand *demand, uint32_t replicas, uint64_t cost_ns)
{
    demand->waited_ns = fmax(0, demand->waited_ns - (double)cost_ns * (replicas + 1));
}
