#include "cli/simulate/capacity_plan.h"

#include "base/log.h"
#include "cli/common/output.h"

#include <stdlib.h>

struct capacity_plan {
    const struct capacity_query *query;
    struct capacity_plan_row {
        unsigned gpus;
        struct replay_result result;
    } rows[PLAN_GPUS_MAX];
    size_t row_count;
    /* The row to show in detail: the first that meets the goal, or else the last. */
    const struct capacity_plan_row *chosen;
    bool is_met;
};

static void print_event(void *context, uint64_t time_ns, const char *text)
{
    uint64_t ms = time_ns / MS(1);

    (void)context;
    printf("%02lu:%02lu:%06.3f  %s\n", ms / 3600000, ms / 60000 % 60, (double)(ms % 60000) / 1000,
           output_escape(text));
}

static void record_event(void *events, uint64_t time_ns, const char *text)
{
    json_array_append_new(events,
                          json_pack("{sf ss}", "time_s", units_seconds(time_ns), "text", text));
}

static double span_s(const struct trace *trace)
{
    return units_seconds(trace->requests[trace->count - 1].arrived_ns);
}

/* ---- JSON ---- */

static json_t *with_totals(json_t *object, const struct replay_totals *totals)
{
    json_object_update_new(
        object,
        json_pack("{sI sI s{sf sf sf} sI sI sI}", "requests", (json_int_t)totals->requests,
                  "refused", (json_int_t)totals->refused, "wait_s", "p50",
                  units_seconds(totals->p50_ns), "p99", units_seconds(totals->p99_ns), "max",
                  units_seconds(totals->max_ns), "swaps", (json_int_t)totals->swaps, "starts",
                  (json_int_t)totals->starts, "wakes", (json_int_t)totals->wakes));
    return object;
}

static json_t *describe_row(const struct trace *trace, const struct capacity_plan_row *row)
{
    const struct replay_result *result = &row->result;
    json_t *deployments = json_array();
    json_t *object = with_totals(json_pack("{si}", "gpus", row->gpus), &result->all);

    for (uint32_t i = 0; i < trace->name_count; i++)
        json_array_append_new(deployments, with_totals(json_pack("{ss}", "name", trace->names[i]),
                                                       &result->deployments[i]));
    json_object_update_new(object, json_pack("{s{sf si} sI so}", "gpus_used", "mean",
                                             result->mean_gpus, "peak", result->peak_gpus,
                                             "peak_host_bytes", (json_int_t)result->peak_host_bytes,
                                             "deployments", deployments));
    return object;
}

static json_t *describe_assumptions(const struct replay_setup *setup)
{
    const struct sim_model *model = &setup->model;
    json_int_t budget = (json_int_t)setup->host_budget_bytes;

    return json_pack("{sI so? sf sI sI si si si sf so?}", "gpu_bytes", (json_int_t)setup->gpu_bytes,
                     "host_budget_bytes", budget ? json_integer(budget) : NULL, "share",
                     (double)model->resources.gpus * model->resources.share / PLAN_WHOLE,
                     "model_bytes", (json_int_t)model->gpu_bytes, "process_bytes",
                     (json_int_t)model->host_bytes, "concurrency", model->slots, "min_replicas",
                     model->resources.scaling.min_replicas, "max_replicas",
                     model->resources.scaling.max_replicas, "load_s", units_seconds(model->load_ns),
                     "park_s", setup->can_park ? json_real(units_seconds(model->park_ns)) : NULL);
}

static void print_json(const struct capacity_plan *plan, json_t *events)
{
    json_t *runs = json_array();

    for (size_t i = 0; i < plan->row_count; i++)
        json_array_append_new(runs, describe_row(plan->query->trace, &plan->rows[i]));
    json_t *all = json_pack("{sf so sf so? so sO*}", "span_s", span_s(plan->query->trace),
                            "assumed", describe_assumptions(&plan->query->setup), "goal_p99_s",
                            units_seconds(plan->query->goal_ns), "fewest_gpus",
                            plan->is_met ? json_integer(plan->chosen->gpus) : NULL, "runs", runs,
                            "events", events);
    output_json(stdout, all, 12);
}

/* ---- Tables ---- */

static void print_assumptions(const struct trace *trace, const struct replay_setup *setup)
{
    const struct sim_model *model = &setup->model;
    double seconds = span_s(trace);

    printf("Trace:     %zu request%s to %u deployment%s, over %.1f %s\n", trace->count,
           units_plural(trace->count), trace->name_count, units_plural(trace->name_count),
           seconds < 7200 ? seconds / 60 : seconds / 3600, seconds < 7200 ? "minutes" : "hours");
    printf("Replicas:  %u to %u for each, running %u request%s at a time, loading in %g s, ",
           model->resources.scaling.min_replicas, model->resources.scaling.max_replicas,
           model->slots, units_plural(model->slots), units_seconds(model->load_ns));
    if (setup->can_park)
        printf("parking or waking in %g s\n", units_seconds(model->park_ns));
    else
        puts("never parking");
    printf("GPUs:      %.4g GB each; a replica takes a share of %g and %.4g GB%s\n",
           (double)setup->gpu_bytes / 1e9,
           (double)model->resources.gpus * model->resources.share / PLAN_WHOLE,
           (double)model->gpu_bytes / 1e9, model->resources.gpus > 1 ? " on each" : "");
    if (!setup->host_budget_bytes)
        printf("Host:      memory without limit (see --memory)");
    else
        printf("Host:      %.4g GB", (double)setup->host_budget_bytes / 1e9);
    printf("; a replica takes %.4g GB", (double)model->host_bytes / 1e9);
    if (setup->can_park)
        printf(", or %.4g GB while it is parked",
               (double)(model->host_bytes + model->gpu_bytes * model->resources.gpus) / 1e9);
    puts("\n");
}

#define TOTALS_HEADINGS "WAIT P50\tP99\tMAX\tSWAPS\tSTARTS\tWAKES"

static void add_totals(struct buffer *table, const struct replay_totals *totals)
{
    const uint64_t waits_ns[] = {totals->p50_ns, totals->p99_ns, totals->max_ns};

    for (size_t i = 0; i < COUNT_OF(waits_ns); i++)
        buffer_add_format(table, "\t%.*f s", waits_ns[i] < SECONDS(100) ? 2 : 0,
                          units_seconds(waits_ns[i]));
    buffer_add_format(table, "\t%lu\t%lu\t%lu", totals->swaps, totals->starts, totals->wakes);
}

static void print_deployments(const struct trace *trace, const struct capacity_plan_row *row)
{
    struct buffer table = {0};

    printf("On %u GPU%s:\n", row->gpus, units_plural(row->gpus));
    buffer_add(&table, BYTES("DEPLOYMENT\tREQUESTS\t" TOTALS_HEADINGS));
    for (uint32_t i = 0; i < trace->name_count; i++) {
        buffer_add_format(&table, "\n%s\t%lu", output_escape(trace->names[i]),
                          row->result.deployments[i].requests);
        add_totals(&table, &row->result.deployments[i]);
    }
    output_table(stdout, &table);
}

static void print_rows(const struct capacity_plan *plan)
{
    struct buffer table = {0};

    buffer_add(&table, BYTES("\nGPUS\t" TOTALS_HEADINGS "\tUSED MEAN\tPEAK\tPEAK HOST MEMORY"));
    for (size_t i = 0; i < plan->row_count; i++) {
        const struct replay_result *result = &plan->rows[i].result;
        buffer_add_format(&table, "\n%u", plan->rows[i].gpus);
        add_totals(&table, &result->all);
        buffer_add_format(&table, "\t%.1f\t%u\t%.1f GB", result->mean_gpus, result->peak_gpus,
                          (double)result->peak_host_bytes / 1e9);
    }
    output_table(stdout, &table);
}

static void print_conclusion(const struct capacity_plan *plan)
{
    const struct capacity_plan_row *row = plan->chosen;

    printf("\nA p99 wait of at most %g s is %s on %u GPU%s", units_seconds(plan->query->goal_ns),
           plan->is_met ? "met" : "not met", row->gpus, units_plural(row->gpus));
    if (plan->is_met)
        puts(row > plan->rows ? ", and on no fewer." : ".");
    else if (row->result.all.refused)
        printf(": %lu requests were refused. --events says why.\n", row->result.all.refused);
    else if (!row->result.was_full)
        puts(", and more would go unused.\nRequests wait for loading, for host memory or at "
             "--max-replicas. --events says which; --min-replicas loads ahead.");
    else
        puts(". Try more.");
}

/* ---- Running ---- */

static void replay_all(struct capacity_plan *plan, struct replay_setup setup)
{
    const struct capacity_query *query = plan->query;
    char *error = NULL;

    for (setup.gpus = query->low; setup.gpus <= query->high; setup.gpus++) {
        struct capacity_plan_row *row = &plan->rows[plan->row_count];

        free(error);
        if ((error = replay_run(query->trace, &setup, &row->result)))
            continue;
        row->gpus = setup.gpus;
        plan->row_count++;
        if (!plan->is_met) {
            plan->chosen = row;
            plan->is_met = !row->result.all.refused && row->result.all.p99_ns <= query->goal_ns;
        }
        if (query->is_search && (plan->is_met || !row->result.was_full))
            break;
    }
    if (!plan->chosen)
        log_error("%s", error);
    free(error);
}

bool capacity_plan_print(const struct capacity_query *query)
{
    struct capacity_plan plan = {query};
    struct replay_setup setup = query->setup;

    if (query->shows_events) {
        setup.on_event = query->as_json ? record_event : print_event;
        setup.context = json_array();
    }
    replay_all(&plan, setup);
    if (plan.chosen && query->as_json) {
        print_json(&plan, setup.context);
    } else if (plan.chosen) {
        if (query->shows_events)
            putchar('\n');
        print_assumptions(query->trace, &setup);
        print_deployments(query->trace, plan.chosen);
        print_rows(&plan);
        print_conclusion(&plan);
    }
    for (size_t i = 0; i < plan.row_count; i++)
        replay_result_fini(&plan.rows[i].result);
    json_decref(setup.context);
    return plan.chosen != NULL;
}
