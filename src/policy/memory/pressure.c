#include "policy/memory/pressure.h"

#include "base/alloc.h"
#include "policy/memory/admission.h"
#include "policy/planner/protection.h"

/* Replicas are stopped only once use exceeds the budget by 1/SLACK_PARTS. The planner fills the
 * budget, so without this margin it would start them again. */
enum { SLACK_PARTS = 50 };

enum { MOSTLY_SHARED_PARTS = 4 };

/* Divisors of the memory budget. They give how much growth is only noise, how much in all makes
 * replicas responsible for a shortage, and how much counts as recent. */
enum { DRIFT_PARTS = 1000, CULPRIT_GROWTH_PARTS = 100, RECENT_PARTS = 20 };
#define SUSPECT_NS SECONDS(2)

/* A process can fill fresh memory at about this rate. */
enum { FILL_BYTES_PER_NS = 4 };
#define POLL_RISING_NS MS(2)
#define POLL_MIN_NS MS(20)
#define POLL_MAX_NS SECONDS(1)

/* Makes a step, with a reason in the style of printf(). */
#define STEP(verb, replica, ...) ((struct pressure_step){verb, replica, alloc_format(__VA_ARGS__)})

/* Returns the use above which replicas are stopped. Use includes the 5% kept free, so it is reached
 * with 97% of the budget really in use. */
static uint64_t limit_bytes(const struct plan *plan)
{
    return plan->host_budget_bytes + plan->host_budget_bytes / SLACK_PARTS;
}

/* Three counts of memory. Each includes the headroom, and all that is outside replicas. */
struct use {
    uint64_t all_bytes;     /* Everything, with imminent growth. This only pauses replicas. */
    uint64_t staying_bytes; /* `all_bytes` less imminent growth and stopping replicas. */
    uint64_t kept_bytes;    /* `staying_bytes` less per-request memory and old versions. */
};

/* Returns what a replica takes beyond its PSS: growth that no scan has confirmed yet, or what its
 * first request is about to take. */
static uint64_t imminent_bytes(const struct plan_replica *replica)
{
    const struct footprint *footprint = &replica->footprint;
    const struct estimate *estimate = &replica->deployment->estimate;
    uint64_t bytes = footprint->started && !footprint->is_seen ? footprint->own_bytes : 0;

    if (footprint->is_warm || !footprint->is_admitted || !plan_is_present(replica) ||
        !plan_has_requests(replica->deployment))
        return bytes;
    return units_max(
        bytes, units_less(estimate->loaded_bytes + estimate->kept_bytes, replica->host_bytes));
}

static struct use count_use(const struct plan *plan, uint64_t overhead_bytes)
{
    struct use use = {overhead_bytes, overhead_bytes, overhead_bytes};

    PLAN_EACH_REPLICA (replica, plan) {
        const struct footprint *footprint = &replica->footprint;
        uint64_t bytes = replica->host_bytes + plan_checkpoint_bytes(replica);

        use.all_bytes += bytes + imminent_bytes(replica);
        if (replica->state == PLAN_STOPPING)
            continue;
        use.staying_bytes += bytes;
        if (!replica->deployment->is_outgoing)
            use.kept_bytes += units_less(bytes, footprint->own_bytes - footprint->kept_bytes);
    }
    return use;
}

/* ---- The user's own limits ---- */

static struct pressure_step enforce_limits(struct plan *plan, uint64_t now_ns)
{
    PLAN_EACH_REPLICA (replica, plan) {
        const struct plan_deployment *deployment = replica->deployment;
        const struct plan_resources *resources = &deployment->resources;
        const struct footprint *footprint = &replica->footprint;
        uint64_t bytes = footprint->is_seen ? replica->host_bytes : footprint->own_bytes;

        if (replica->state != PLAN_AWAKE || !footprint->started ||
            (replica->is_recycling && protection_has_long_stream(replica, now_ns)))
            continue;
        if (resources->max_requests && footprint->started >= resources->max_requests &&
            !(replica->gpu_mask & plan_unresponsive_mask(plan)))
            return STEP(PRESSURE_RECYCLE, replica,
                        "%s replaces a replica: it has had its %lu requests", deployment->name,
                        resources->max_requests);
        if (resources->max_host_bytes && bytes > resources->max_host_bytes)
            return STEP(PRESSURE_RECYCLE, replica,
                        "%s replaces a replica: it uses %s, and max_memory is %s", deployment->name,
                        units_show_bytes(bytes).text,
                        units_show_bytes(resources->max_host_bytes).text);
    }
    return (struct pressure_step){0};
}

/* ---- Room to grow into ---- */

/* Gives up the room reserved for replicas to grow into, while some deployment lacks room for its
 * first. A deployment that itself waits for memory keeps its reserve, or the planner would fill it
 * with more of that deployment's replicas. */
static void lend_reserves(struct pressure *pressure, struct plan *plan)
{
    bool has_starved = false;

    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        has_starved |= deployment->starved_since_ns != NEVER && !plan_present(deployment) &&
                       (pressure->has_starved || plan_lacks_room(deployment));
    pressure->has_starved = has_starved;
    PLAN_EACH_REPLICA (replica, plan)
        replica->footprint.is_unreserved = has_starved && replica->footprint.is_seen &&
                                           replica->deployment->wait.lack != WHY_NO_HOST_MEMORY;
}

/* ---- Stopping what has no state to lose ---- */

/* Kinds of replica, in the order in which they are stopped. */
enum loss { LOSS_GROWN, LOSS_PARKED, LOSS_IDLE, LOSS_SURPLUS, LOSS_NEVER };

/* Classifies a replica for stopping. Within a class, the greatest `urgency` is stopped first. */
static enum loss classify(const struct plan_replica *replica, uint64_t now_ns, uint64_t *urgency)
{
    const struct plan_deployment *deployment = replica->deployment;

    if (protection_forbids_stop(replica, now_ns))
        return LOSS_NEVER;
    if (replica->state == PLAN_PARKED) {
        *urgency = NEVER - units_ns(preemption_parked_worth_ns(replica, now_ns) / 1e9);
        return LOSS_PARKED;
    }
    if (replica->state != PLAN_AWAKE)
        return LOSS_NEVER;
    *urgency = footprint_grown_bytes(&replica->footprint);
    if (*urgency > deployment->plan->host_budget_bytes / SLACK_PARTS)
        return LOSS_GROWN;

    /* Spare a replica whose memory is mostly shared, if `min_replicas` would restart it. */
    if (plan_present(deployment) <= deployment->min_replicas &&
        replica->footprint.own_bytes < replica->host_bytes / MOSTLY_SHARED_PARTS)
        return LOSS_NEVER;
    *urgency = replica->host_bytes;
    if (!replica->running && !deployment->demand.waiting &&
        now_ns >= replica->used_ns + PLAN_IDLE_NS &&
        plan_present(deployment) > plan_pinned_count(deployment))
        return LOSS_IDLE;
    /* The deployment has more replicas than fit. Stop the one that has had the fewest requests. */
    *urgency = ((uint64_t)deployment->counts[PLAN_AWAKE] << 40) -
               units_min(replica->footprint.started, UINT32_MAX);
    return deployment->counts[PLAN_AWAKE] > 1 ? LOSS_SURPLUS : LOSS_NEVER;
}

static struct pressure_step stop_grown(struct plan_replica *replica)
{
    const struct footprint *footprint = &replica->footprint;
    const struct plan_deployment *deployment = replica->deployment;
    struct units_text budget = units_show_bytes(deployment->plan->host_budget_bytes);
    uint64_t grown_bytes = units_less(footprint->kept_bytes, footprint->loaded_bytes);

    replica->footprint.is_too_large = true;
    if (!footprint->baseline_bytes && grown_bytes < footprint->loaded_bytes)
        return STEP(PRESSURE_STOP, replica,
                    "%s stops a new replica: it takes %s, and the budget of %s has no "
                    "room for that. Raise --memory or the container's limit",
                    deployment->name, units_show_bytes(replica->host_bytes).text, budget.text);
    return STEP(PRESSURE_STOP, replica,
                "%s replaces a replica: it has grown by %s in %lu request%s, and the "
                "budget of %s is used up. If that is the app's data, raise --memory "
                "or the container's limit; if it is a leak, max_memory acts sooner",
                deployment->name, units_show_bytes(grown_bytes).text, footprint->started,
                units_plural(footprint->started), budget.text);
}

static struct pressure_step stop_stateless(struct plan *plan, bool has_unused_templates,
                                           uint64_t now_ns)
{
    struct plan_replica *chosen = NULL;
    enum loss least = LOSS_NEVER;
    uint64_t most_urgency = 0;

    PLAN_EACH_REPLICA (replica, plan) {
        uint64_t urgency = 0;
        enum loss loss = classify(replica, now_ns, &urgency);
        if (loss < least || (loss == least && chosen && urgency > most_urgency)) {
            chosen = replica;
            least = loss;
            most_urgency = urgency;
        }
    }
    if (least > LOSS_IDLE && has_unused_templates)
        return STEP(PRESSURE_DROP_TEMPLATES, NULL,
                    "templates with no replica are dropped: memory is near the budget of %s",
                    units_show_bytes(plan->host_budget_bytes).text);
    if (!chosen)
        return (struct pressure_step){0};
    if (least == LOSS_GROWN)
        return stop_grown(chosen);
    const char *kind = least == LOSS_PARKED ? "a parked" : least == LOSS_IDLE ? "an idle" : "a";
    return STEP(PRESSURE_EVICT, chosen,
                "%s stops %s replica of %s: memory is near the budget of %s",
                chosen->deployment->name, kind,
                units_show_bytes(chosen->host_bytes + plan_checkpoint_bytes(chosen)).text,
                units_show_bytes(plan->host_budget_bytes).text);
}

/* ---- The last resort: the replica whose growth has caused the shortage ----
 *
 * Size alone says nothing, since the largest replica may have been that large for a month. What
 * counts is a replica's gain since memory was last sufficient, and its part of recent growth. */

/* Records that memory is sufficient, so that no growth up to now can be held responsible. */
static void reset_baseline(struct plan *plan)
{
    uint64_t total_bytes = 0, most_bytes = plan->host_budget_bytes / RECENT_PARTS;

    PLAN_EACH_REPLICA (replica, plan) {
        replica->footprint.baseline_bytes =
            replica->footprint.is_seen ? replica->footprint.kept_bytes : 0;
        total_bytes += replica->footprint.recent_bytes;
    }
    if (total_bytes <= most_bytes)
        return;
    double part = (double)most_bytes / (double)total_bytes;
    PLAN_EACH_REPLICA (replica, plan)
        replica->footprint.recent_bytes =
            (uint64_t)((double)replica->footprint.recent_bytes * part);
}

/* Returns what a replica has gained since memory was sufficient. A first replica was started on a
 * guess, so its load counts too, unless it is the only replica on the machine. */
static uint64_t excess_bytes(const struct plan_replica *replica)
{
    const struct footprint *footprint = &replica->footprint;
    bool counts_load = footprint->is_first && replica->deployment->plan->replica_count > 1;

    return units_less(footprint->kept_bytes, units_max(footprint->baseline_bytes,
                                                       counts_load ? 0 : footprint->loaded_bytes));
}

/* Returns the deployment that grew most. Replicas are summed, since a leak may be spread thinly. */
static struct plan_deployment *find_among(struct plan *plan, bool with_state)
{
    struct plan_deployment *culprit = NULL;
    uint64_t total_bytes = 0, most_bytes = 0;

    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link) {
        uint64_t bytes = 0, recent_bytes = 0;

        LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
            if (replica->state != PLAN_AWAKE)
                continue;
            bytes += excess_bytes(replica);
            recent_bytes += replica->footprint.recent_bytes;
        }
        if (!deployment->is_measured || (deployment->resources.keeps_state && !with_state) ||
            bytes < plan->host_budget_bytes / DRIFT_PARTS)
            continue;
        total_bytes += bytes;
        bytes = units_max(bytes, recent_bytes);
        if (bytes > most_bytes) {
            culprit = deployment;
            most_bytes = bytes;
        }
    }
    return total_bytes >= plan->host_budget_bytes / CULPRIT_GROWTH_PARTS ? culprit : NULL;
}

static uint64_t gained_bytes(const struct plan_replica *replica)
{
    return units_max(units_less(replica->footprint.kept_bytes, replica->footprint.loaded_bytes),
                     excess_bytes(replica));
}

/* Returns the most grown replica of the deployment that caused the shortage, preferring one without
 * state. Returns NULL if no replica has grown, as when another program has taken the memory. */
static struct plan_replica *find_culprit(struct plan *plan)
{
    struct plan_deployment *deployment = find_among(plan, false);
    struct plan_replica *culprit = NULL;

    deployment = deployment ? deployment : find_among(plan, true);
    if (!deployment)
        return NULL;
    /* A deployment's replicas leak alike, so stop the one that frees most. */
    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link)
        if (replica->state == PLAN_AWAKE &&
            (!culprit || gained_bytes(replica) > gained_bytes(culprit)))
            culprit = replica;
    return culprit;
}

struct plan_replica *pressure_find_oom_victim(struct plan *plan, bool is_importing, uint64_t now_ns)
{
    struct plan_replica *suspect = NULL;
    uint64_t most_bytes = plan->host_budget_bytes / CULPRIT_GROWTH_PARTS;

    PLAN_EACH_REPLICA (replica, plan) {
        const struct footprint *footprint = &replica->footprint;
        if (is_importing && protection_must_keep(replica))
            continue;
        uint64_t recent_bytes =
            now_ns < footprint->grew_ns + SUSPECT_NS ? footprint->recent_bytes : 0;
        uint64_t bytes = units_max(recent_bytes, excess_bytes(replica)) + footprint->own_bytes -
                         footprint->kept_bytes;
        if (bytes > most_bytes && footprint_rose_within(footprint, SUSPECT_NS, now_ns)) {
            suspect = replica;
            most_bytes = bytes;
        }
    }
    return suspect;
}

/* Stops the culprit, once a new scan has confirmed the shortage. Between scans the figures can
 * include memory that has been freed, such as that of a request's child process. */
static struct pressure_step stop_culprit(struct pressure *pressure, struct plan *plan,
                                         uint64_t scanned_ns, uint64_t now_ns)
{
    struct plan_replica *culprit = find_culprit(plan);

    if (!culprit) {
        pressure->outgrown_since_ns = 0;
        return (struct pressure_step){0};
    }
    if (!pressure->outgrown_since_ns)
        pressure->outgrown_since_ns = pressure->short_since_ns = now_ns;
    if (scanned_ns < pressure->outgrown_since_ns)
        return (struct pressure_step){PRESSURE_SCAN};
    return stop_grown(culprit);
}

/* Records whether memory is short. Returns whether `use.kept_bytes` alone is over the limit. */
static bool update_shortage(struct pressure *pressure, struct plan *plan,
                            struct pressure_facts facts, struct use use, uint64_t now_ns)
{
    uint64_t headroom_bytes = plan->host_budget_bytes / PRESSURE_HEADROOM_PARTS;

    /* Allow for the server's buffers, which have their own bound, and for imports, which count once
     * they are replicas. Allow also for file pages, which the kernel drops before it kills, less
     * the headroom's worth that is assumed to be code in use. */
    uint64_t hard_bytes = limit_bytes(plan) + facts.transient_bytes +
                          units_less(facts.droppable_bytes, headroom_bytes);

    if (use.all_bytes <= hard_bytes)
        pressure->short_since_ns = 0;
    else if (!pressure->short_since_ns)
        pressure->short_since_ns = now_ns;
    if (use.kept_bytes <= hard_bytes)
        pressure->outgrown_since_ns = 0;
    if (use.kept_bytes + plan->host_budget_bytes / CULPRIT_GROWTH_PARTS <= hard_bytes)
        reset_baseline(plan);
    return use.kept_bytes > hard_bytes;
}

uint64_t pressure_set_overhead(struct plan *plan, struct pressure_facts facts)
{
    uint64_t bytes = facts.others_bytes + plan->host_budget_bytes / PRESSURE_HEADROOM_PARTS;

    plan->host_overhead_bytes = units_less(bytes, facts.pending_replica_bytes);
    return bytes;
}

struct pressure_step pressure_next(struct pressure *pressure, struct plan *plan,
                                   struct pressure_facts facts, uint64_t now_ns)
{
    struct use use = count_use(plan, pressure_set_overhead(plan, facts));
    bool is_outgrown = update_shortage(pressure, plan, facts, use, now_ns);

    lend_reserves(pressure, plan);
    struct pressure_step step = enforce_limits(plan, now_ns);
    struct plan_replica *misfit = step.verb ? NULL : admission_admit(plan, limit_bytes(plan));
    if (misfit)
        step = STEP(PRESSURE_STOP, misfit,
                    "%s stops a replica that has had no request: under requests each "
                    "grows to %s, and the budget of %s has no room for that",
                    misfit->deployment->name, units_show_bytes(misfit->deployment->host_bytes).text,
                    units_show_bytes(plan->host_budget_bytes).text);
    if (!step.verb && use.staying_bytes > limit_bytes(plan))
        step = stop_stateless(plan, facts.has_unused_templates, now_ns);
    if (!step.verb && is_outgrown)
        step = stop_culprit(pressure, plan, facts.scanned_ns, now_ns);
    if (step.replica && pressure->short_since_ns) /* Restart the pause, to give it time to exit. */
        pressure->short_since_ns = now_ns;

    /* Withhold requests from growing replicas only if memory will come free, or a scan is due. */
    bool is_worth_pausing = use.all_bytes > use.kept_bytes || step.verb;
    admission_pause(plan, is_worth_pausing ? pressure->short_since_ns : 0, now_ns);
    return step;
}

/* ---- Figures ---- */

uint64_t pressure_poll_interval_ns(const struct plan *plan, uint64_t now_ns)
{
    uint64_t interval_ns = units_max(plan_free_host_bytes(plan) / FILL_BYTES_PER_NS, POLL_MIN_NS);
    uint64_t full_ns =
        units_less(limit_bytes(plan), count_use(plan, plan->host_overhead_bytes).all_bytes) /
        FILL_BYTES_PER_NS;

    /* Poll often to enforce `max_memory`, or to size a first request, which other replicas
     * await. */
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        if (deployment->resources.max_host_bytes ||
            (!deployment->is_warm && plan_has_requests(deployment)))
            interval_ns = units_min(interval_ns, 2 * POLL_MIN_NS);
    PLAN_EACH_REPLICA (replica, plan)
        if (footprint_rose_within(&replica->footprint, 5 * POLL_MIN_NS, now_ns))
            interval_ns = units_min(interval_ns, units_max(full_ns, POLL_RISING_NS));
    return units_min(interval_ns, POLL_MAX_NS);
}

char *pressure_check_one_fits(const struct plan_deployment *deployment, uint64_t others_bytes)
{
    uint64_t budget_bytes = deployment->plan->host_budget_bytes;
    uint64_t each_bytes = deployment->estimate.loaded_bytes;

    /* Use the PSS if it is more, since `others_bytes` has only part of any shared weights. */
    LIST_EACH (replica, &deployment->replicas, struct plan_replica, link) {
        const struct footprint *footprint = &replica->footprint;
        uint64_t grown_bytes = units_less(footprint->own_bytes, footprint->loaded_bytes);
        each_bytes = units_max(each_bytes, units_less(replica->host_bytes, grown_bytes));
    }
    uint64_t needed_bytes = others_bytes + each_bytes;
    needed_bytes += needed_bytes / (PRESSURE_HEADROOM_PARTS - 1); /* The headroom. */

    if (!deployment->is_measured || needed_bytes <= budget_bytes)
        return NULL;
    return alloc_format(
        "%s needs %s of host memory to run one replica, and the budget is %s. Raise "
        "--memory, or the container's limit",
        deployment->name, units_show_bytes(needed_bytes).text, units_show_bytes(budget_bytes).text);
}
