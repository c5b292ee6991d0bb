#include "base/alloc.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/bench/load_generator.h"
#include "cli/bench/saturation.h"
#include "cli/common/client.h"
#include "cli/common/commands.h"
#include "cli/common/explanation.h"
#include "cli/common/field.h"
#include "spec/settings.h"

#include <math.h>
#include <stdlib.h>

enum { STEPS_MAX = 10 };         /* Doubling, from 1 to LOAD_CLIENTS_MAX. */
#define PATIENCE_NS SECONDS(600) /* An app at zero may have a large model to load. */
#define ROW_FORMAT "%7s  %10s  %9s  %9s  %8s  %6s\n"

struct bench {
    double port, step_s, clients_max;
    bool as_json;
    struct request_template request;

    bool has_lost_server;
    json_t *steps;           /* As --json prints them. */
    double rates[STEPS_MAX]; /* 0 where requests failed, which is no knee. */
};

/* Leaves out the deployments that the sample never reached. Returns the replicas of the rest. */
static json_int_t keep_those_reached(json_t *explanation)
{
    json_t *deployments = json_object_get(explanation, "deployments");
    json_int_t replicas = 0;

    for (size_t i = json_array_size(deployments); i-- > 0;) {
        json_t *deployment = json_array_get(deployments, i);
        if (field_integer(deployment, "requests"))
            replicas += field_integer(deployment, "replicas");
        else
            json_array_remove(deployments, i);
    }
    return replicas;
}

static void print_step(json_t *step)
{
    printf("%7lld  %10.1f  %9s  %9s  %8lld  %6lld\n", field_integer(step, "clients"),
           field_number(step, "requests_per_s"),
           units_show_seconds(field_number(step, "p50_s")).text,
           units_show_seconds(field_number(step, "p99_s")).text, field_integer(step, "replicas"),
           field_integer(step, "failures"));
    fflush(stdout);
}

/* Returns whether it is worth going on. */
static bool take_step(struct bench *bench, unsigned clients)
{
    struct load_options order = {clients, units_ns(bench->step_s), PATIENCE_NS};
    struct load_result result = load_generator_run(&bench->request, &order);
    char *route = alloc_format("/explain?window=%g", fmax(1, bench->step_s));
    json_t *explanation = client_get(bench->port, route);
    json_int_t replicas = keep_those_reached(explanation);
    json_t *step =
        json_pack("{si sf sf sf sI sI so?}", "clients", clients, "requests_per_s", result.rate,
                  "p50_s", units_seconds(histogram_quantile_ns(&result.latency, 0.5)), "p99_s",
                  units_seconds(histogram_quantile_ns(&result.latency, 0.99)), "replicas", replicas,
                  "failures", (json_int_t)result.failures, "explain", explanation);

    free(route);
    bench->rates[json_array_size(bench->steps)] = result.failures ? 0 : result.rate;
    json_array_append_new(bench->steps, step);
    if (!bench->as_json)
        print_step(step);
    if (result.failures)
        log_warning("stopping, since requests fail. The first: %s", result.first_failure);
    bench->has_lost_server = !explanation;
    return explanation && !result.failures;
}

static bool has_replica_starting(double port)
{
    json_t *status = client_get(port, "/status"), *app, *deployment, *replica;
    size_t apps, deployments, replicas;
    bool found = false;

    json_array_foreach (json_object_get(status, "apps"), apps, app)
        json_array_foreach (json_object_get(app, "deployments"), deployments, deployment)
            json_array_foreach (json_object_get(deployment, "replicas"), replicas, replica)
                found |= !strcmp(field_text(replica, "state", ""), "starting");
    json_decref(status);
    return found;
}

static void climb(struct bench *bench)
{
    if (!bench->as_json)
        printf(ROW_FORMAT, "CLIENTS", "REQUESTS/S", "P50", "P99", "REPLICAS", "FAILED");
    for (unsigned clients = 1; take_step(bench, clients) && clients < bench->clients_max;) {
        if (saturation_is_passed(bench->rates, json_array_size(bench->steps)) &&
            !has_replica_starting(bench->port))
            return;
        clients = (unsigned)fmin(2 * clients, bench->clients_max);
    }
}

/* `last` is the last step that was taken. */
static void print_knee(json_t *step, json_t *last)
{
    json_t *explanation = json_object_get(step, "explain");
    json_int_t clients = field_integer(step, "clients");
    const char *lead = "The knee is at", *beyond = " More clients mostly wait.";

    if (step == last) {
        lead =
            field_integer(step, "failures") ? "Requests fail even at" : "It was still gaining at";
        beyond = "";
    } else if (field_integer(last, "failures")) {
        beyond = " With more clients, requests come to fail.";
    }
    printf("\n%s %lld client%s: %.1f requests/s, with a p99 of %s.%s\n\n", lead, clients,
           units_plural((uint64_t)clients), field_number(step, "requests_per_s"),
           units_show_seconds(field_number(step, "p99_s")).text, beyond);
    explanation_print_times(explanation);
    explanation_print_findings(explanation);
}

/* What limits a server shows only once requests wait for it, which is just past the knee. */
static void print_beyond(json_t *step)
{
    json_t *explanation = json_object_get(step, "explain");

    if (!json_array_size(json_object_get(explanation, "findings")))
        return;
    printf("\nBeyond it, at %lld clients:\n", field_integer(step, "clients"));
    explanation_print_findings(explanation);
}

static void report(const struct bench *bench)
{
    size_t count = json_array_size(bench->steps), knee = saturation_find(bench->rates, count);
    json_t *step = json_array_get(bench->steps, knee);

    if (bench->as_json) {
        json_t *all = json_pack("{sO sO}", "knee", step, "steps", bench->steps);
        json_dumpf(all, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
        putchar('\n');
        json_decref(all);
        return;
    }
    print_knee(step, json_array_get(bench->steps, count - 1));
    if (knee + 1 < count)
        print_beyond(json_array_get(bench->steps, count - 1));
}

/* One request, which also wakes the app. */
static bool is_answered(struct bench *bench)
{
    json_t *status = client_get(bench->port, "/status");
    bool is_aimed = status && request_template_address(&bench->request, status);

    bench->port = (double)field_integer(status, "port");
    json_decref(status);
    if (!is_aimed)
        return false;
    struct load_result first =
        load_generator_run(&bench->request, &(struct load_options){1, 0, PATIENCE_NS});
    if (first.failures)
        log_error("the sample request failed: %s\nDescribe one that the app takes, with --data, "
                  "--path, --method and --header",
                  first.first_failure);
    return !first.failures;
}

int command_bench(int count, char **words)
{
    struct bench bench = {0};
    const struct flag flags[] = {
        REQUEST_TEMPLATE_FLAGS(bench.request),
        {FLAG_HEADING, .help = "Flags"},
        CLIENT_PORT_FLAG(bench.port),
        {FLAG_NUMBER, "--step", "SECONDS", &bench.step_s, "for each number of clients (3)", 0.1,
         300},
        {FLAG_INTEGER, "--max-clients", "N", &bench.clients_max, "go no higher (256)", 1,
         LOAD_CLIENTS_MAX},
        {FLAG_SWITCH, "--json", NULL, &bench.as_json, "print JSON, with /explain for each step"},
    };
    const struct usage usage = {
        "bench", "",
        "Sends a sample request to your running server from 1, 2, 4 and more clients, until more\n"
        "gain nothing. Prints the throughput, the latency, the knee, and what limits it there.\n\n"
        "  hotdesk bench --data '{\"inputs\": \"What a lovely day\"}'",
        flags, COUNT_OF(flags)};

    if (flags_parse(&usage, count, words))
        flags_refuse(&usage, "bench loads your running server, so it takes only flags, not \"%s\"",
                     words[0]);
    request_template_read(&bench.request, &usage);
    bench.step_s = setting_or(bench.step_s, 3);
    bench.clients_max = setting_or(bench.clients_max, 256);
    bench.steps = json_array();

    bool works = is_answered(&bench);
    if (works) {
        climb(&bench);
        report(&bench);
        works = !bench.has_lost_server;
    }
    json_decref(bench.steps);
    request_template_fini(&bench.request);
    return works ? EXIT_SUCCESS : EXIT_FAILURE;
}
