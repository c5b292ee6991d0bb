#include "base/log.h"
#include "cli/common/commands.h"
#include "cli/common/flags.h"
#include "cli/simulate/capacity_plan.h"
#include "cli/simulate/log_file.h"
#include "spec/settings.h"

#include <math.h>
#include <stdlib.h>

/* The host memory and the exit time assumed for a Python process with a CUDA context. */
#define PROCESS_BYTES UINT64_C(1000000000)
#define STOP_NS MS(500)

static const char about[] =
    "Replays requests through the real planner on a simulated machine, and prints waits, swaps\n"
    "and GPUs used. It needs no GPU. LOG is what `hotdesk run` printed, or - for standard input.\n"
    "\n"
    "  hotdesk simulate --seed 1                  how many GPUs do 20 bursty apps need?\n"
    "  hotdesk simulate server.log --share 1 --load 45 --p99 5\n"
    "  kubectl logs my-pod | hotdesk simulate - --gpus 2 --events";

struct options {
    const char *gpus;
    double gpu_bytes, host_bytes;
    double share, model_bytes, load_s, park_s, concurrency, min_replicas, max_replicas;
    double seed, apps, hours, rate, burst_s, quiet_s, run_s;
    double goal_s;
    bool has_no_parking, as_json, shows_events;
};

static void parse_gpus(const struct usage *usage, const char *text, unsigned *low, unsigned *high)
{
    char *end;
    long first = strtol(text, &end, 10), last = *end == '-' ? strtol(end + 1, &end, 10) : first;

    if (*end || first < 1 || last < first || last > PLAN_GPUS_MAX)
        flags_refuse(usage, "--gpus takes a count or a range such as 2-8, from 1 to %d, not \"%s\"",
                     PLAN_GPUS_MAX, text);
    *low = (unsigned)first;
    *high = (unsigned)last;
}

static struct plan_resources resources_from(const struct usage *usage,
                                            const struct options *options)
{
    double share = setting_or(options->share, 0.5);
    double low = setting_or(options->min_replicas, 0),
           high = setting_or(options->max_replicas, 100);

    if (share > 1 && share != floor(share))
        flags_refuse(usage, "--share takes a part of one GPU or a whole number, not %g", share);
    if (low > high)
        flags_refuse(usage, "--min-replicas is %g, but --max-replicas is %g", low, high);

    struct plan_resources resources = {.scaling = scaling_between((uint32_t)low, (uint32_t)high),
                                       .gpus = (uint32_t)ceil(share),
                                       .share = (uint32_t)round(fmin(share, 1) * PLAN_WHOLE)};
    resources.scaling.target = setting_or(options->concurrency, 1);
    return resources;
}

static struct replay_setup setup_from(const struct usage *usage, const struct options *options)
{
    uint64_t park_ns = units_ns(setting_or(options->park_s, 2));
    struct replay_setup setup = {
        .gpu_bytes = (uint64_t)setting_or(options->gpu_bytes, 16e9),
        .host_budget_bytes = (uint64_t)setting_or(options->host_bytes, 0),
        .can_park = !options->has_no_parking,
        .model = {.resources = resources_from(usage, options),
                  .slots = (uint32_t)setting_or(options->concurrency, 1),
                  .gpu_bytes = (uint64_t)setting_or(options->model_bytes, 6e9),
                  .host_bytes = PROCESS_BYTES,
                  .load_ns = units_ns(setting_or(options->load_s, 30)),
                  .park_ns = park_ns,
                  .wake_ns = park_ns,
                  .stop_ns = STOP_NS},
    };

    if (setup.model.gpu_bytes < MIB(1) || setup.gpu_bytes > GIB(1024))
        flags_refuse(usage, "--model-memory and --gpu-memory take from 1MiB to 1TiB, such as 24GB");
    if (setup.model.gpu_bytes > setup.gpu_bytes)
        flags_refuse(usage, "--model-memory is %.4g GB, but --gpu-memory is only %.4g GB",
                     (double)setup.model.gpu_bytes / 1e9, (double)setup.gpu_bytes / 1e9);
    if (options->host_bytes >= 0 && setup.host_budget_bytes < PROCESS_BYTES)
        flags_refuse(usage, "--memory is %s, but one replica takes 1 GB",
                     units_show_bytes(setup.host_budget_bytes).text);
    return setup;
}

static bool generate(const struct options *options, struct trace *trace)
{
    const struct trace_bursts bursts = {.seed = (uint64_t)options->seed,
                                        .apps = (uint32_t)setting_or(options->apps, 20),
                                        .duration_s = setting_or(options->hours, 24) * 3600,
                                        .mean_burst_s = setting_or(options->burst_s, 60),
                                        .mean_quiet_s = setting_or(options->quiet_s, 600),
                                        .rate = setting_or(options->rate, 1.5),
                                        .run_ns = units_ns(setting_or(options->run_s, 1))};

    if (trace_add_bursts(trace, &bursts)) {
        log_error("a trace has at most %d requests. Lower --hours, --apps or --rate",
                  TRACE_REQUESTS_MAX);
        return false;
    }
    if (!trace->count)
        log_error("this seed gives no request in that time. Raise --hours, or lower --quiet");
    return trace->count;
}

static bool read_logs(int count, char **paths, struct trace *trace)
{
    for (int i = 0; i < count; i++)
        if (!log_file_read(paths[i], trace))
            return false;
    if (!trace->count)
        log_error("found no line of hotdesk's access log, which has one request a line, with "
                  "queue_ms, run_ms, app and deployment. `hotdesk run` prints it on standard "
                  "output. With no log at hand, try `hotdesk simulate --seed 1`");
    return trace->count;
}

/* Refuses the flags of a generated trace, from --seed to the next heading, when a log is given. */
static void refuse_seed_flags(const struct usage *usage, const struct options *options)
{
    const struct flag *flag = usage->flags;

    while (flag->to != &options->seed)
        flag++;
    for (; flag->kind != FLAG_HEADING; flag++)
        if (*(const double *)flag->to >= 0)
            flags_refuse(usage, "%s is for a generated trace, and cannot go with a log",
                         flag->name);
}

static int simulate(const struct usage *usage, const struct options *options, int path_count,
                    char **paths)
{
    struct trace trace = {0};
    struct capacity_query query = {.trace = &trace,
                                   .goal_ns = units_ns(setting_or(options->goal_s, 15)),
                                   .low = 1,
                                   .high = PLAN_GPUS_MAX,
                                   .is_search = !options->gpus,
                                   .as_json = options->as_json,
                                   .shows_events = options->shows_events};

    if (path_count)
        refuse_seed_flags(usage, options);
    else if (options->seed < 0)
        flags_refuse(usage, "name a log to replay, or - for standard input, or give a --seed");
    if (options->gpus)
        parse_gpus(usage, options->gpus, &query.low, &query.high);
    if (options->shows_events && query.low != query.high)
        flags_refuse(usage, "--events needs one count of GPUs, such as --gpus 2");
    query.setup = setup_from(usage, options);

    bool is_done = path_count ? read_logs(path_count, paths, &trace) : generate(options, &trace);
    if (is_done) {
        trace_finish(&trace);
        is_done = capacity_plan_print(&query);
    }
    trace_fini(&trace);
    return is_done ? EXIT_SUCCESS : EXIT_FAILURE;
}

int command_simulate(int count, char **words)
{
    struct options o = {0};
    const struct flag flags[] = {
        {FLAG_HEADING, .help = "The machine"},
        {FLAG_TEXT, "--gpus", "N|A-B", &o.gpus, "a count or a range (from 1 until --p99 is met)"},
        {FLAG_SIZE, "--gpu-memory", "SIZE", &o.gpu_bytes, "of each GPU (16GB)"},
        {FLAG_SIZE, "--memory", "SIZE", &o.host_bytes, "of the host, where models park (no limit)"},
        {FLAG_SWITCH, "--no-parking", NULL, &o.has_no_parking, "the driver can only stop replicas"},
        {FLAG_HEADING, .help = "Every deployment"},
        {FLAG_NUMBER, "--share", "GPUS", &o.share, "a replica's num_gpus (0.5)", 0.01, 64},
        {FLAG_SIZE, "--model-memory", "SIZE", &o.model_bytes, "what it holds on a GPU (6GB)"},
        {FLAG_NUMBER, "--load", "SECONDS", &o.load_s, "to start a replica (30)", 0.01, 3600},
        {FLAG_NUMBER, "--park", "SECONDS", &o.park_s, "to park or wake one (2)", 0.01, 3600},
        {FLAG_INTEGER, "--concurrency", "N", &o.concurrency, "requests it runs at a time (1)", 1,
         10000},
        {FLAG_INTEGER, "--min-replicas", "N", &o.min_replicas, "(0)", 0, 1000},
        {FLAG_INTEGER, "--max-replicas", "N", &o.max_replicas, "(100)", 1, 1000},
        {FLAG_HEADING, .help = "A generated trace, in place of a log"},
        {FLAG_INTEGER, "--seed", "N", &o.seed, "the same seed gives the same trace", 0, UINT32_MAX},
        {FLAG_INTEGER, "--apps", "N", &o.apps, "(20)", 1, TRACE_DEPLOYMENTS_MAX},
        {FLAG_NUMBER, "--hours", "N", &o.hours, "(24)", 0.001, 744},
        {FLAG_NUMBER, "--rate", "N", &o.rate, "requests a second in a burst (1.5)", 0.001, 1e6},
        {FLAG_NUMBER, "--burst", "SECONDS", &o.burst_s, "a burst's mean length (60)", 1, 1e7},
        {FLAG_NUMBER, "--quiet", "SECONDS", &o.quiet_s, "the mean time between bursts (600)", 0,
         1e7},
        {FLAG_NUMBER, "--run", "SECONDS", &o.run_s, "to run a request (1)", 1e-6, 3600},
        {FLAG_HEADING, .help = "The answer"},
        {FLAG_NUMBER, "--p99", "SECONDS", &o.goal_s, "the p99 wait to meet (15)", 0, 1e6},
        {FLAG_SWITCH, "--events", NULL, &o.shows_events, "say what the planner does, and why"},
        {FLAG_SWITCH, "--json", NULL, &o.as_json, "print JSON"},
    };
    const struct usage usage = {"simulate", "[LOG ...]", about, flags, COUNT_OF(flags)};

    return simulate(&usage, &o, flags_parse(&usage, count, words), words);
}
