#include "base/alloc.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/bench/load_generator.h"
#include "cli/common/client.h"
#include "cli/common/commands.h"
#include "cli/common/explanation.h"
#include "cli/common/field.h"
#include "cli/common/output.h"
#include "spec/settings.h"

#include <math.h>
#include <stdlib.h>

enum { STEPS_MAX = 10 };        /* Clients double at each step, from 1 to LOAD_CLIENTS_MAX. */
#define TIMEOUT_NS SECONDS(600) /* Long, since a request may wait for a large model to load. */

struct bench {
    double port, step_s, clients_max;
    bool as_json;
    struct request_template request;

    bool has_lost_server;
    json_t *steps;           /* The steps so far, in the form that --json prints. */
    double rates[STEPS_MAX]; /* Requests per second at each step, or 0 if any failed. */
};

/* Removes the deployments that got no request, and returns how many replicas the others have. */
static json_int_t drop_idle_deployments(json_t *explanation)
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

/* Measures one number of clients. Returns false if requests failed or the server has gone. */
static bool take_step(struct bench *bench, unsigned clients)
{
    struct load_options options = {clients, units_ns(bench->step_s), TIMEOUT_NS};
    struct load_result result = load_generator_run(&bench->request, &options);
    char *route = alloc_format("/explain?window=%g", fmax(1, bench->step_s));
    json_t *explanation = client_get(bench->port, route);
    json_int_t replicas = drop_idle_deployments(explanation);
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
    json_t *status = client_get(port, "/status");
    bool found = false;

    FIELD_EACH (app, status, "apps")
        FIELD_EACH (deployment, app, "deployments")
            FIELD_EACH (replica, deployment, "replicas")
                found |= field_is(replica, "state", "starting");
    json_decref(status);
    return found;
}

static void ramp_up(struct bench *bench)
{
    if (!bench->as_json)
        puts("CLIENTS  REQUESTS/S        P50        P99  REPLICAS  FAILED");
    for (unsigned clients = 1; take_step(bench, clients) && clients < bench->clients_max;) {
        if (saturation_is_passed(bench->rates, json_array_size(bench->steps)) &&
            !has_replica_starting(bench->port))
            return;
        clients = (unsigned)fmin(2 * clients, bench->clients_max);
    }
}

/* Prints the step at the saturation point. `last` is the last step that was taken. */
static void print_saturation(json_t *step, json_t *last)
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

static void report(const struct bench *bench)
{
    size_t count = json_array_size(bench->steps);
    json_t *step = json_array_get(bench->steps, saturation_find(bench->rates, count));
    json_t *last = json_array_get(bench->steps, count - 1);

    if (bench->as_json) {
        output_json(stdout, json_pack("{sO sO}", "knee", step, "steps", bench->steps), 6);
        return;
    }
    print_saturation(step, last);
    /* A bottleneck shows only once requests queue behind it, so add the last step's findings. */
    if (step != last && field_count(json_object_get(last, "explain"), "findings")) {
        printf("\nBeyond it, at %lld clients:\n", field_integer(last, "clients"));
        explanation_print_findings(json_object_get(last, "explain"));
    }
}

/* Sends one request, which checks that the app accepts it and also wakes the app. */
static bool try_request(struct bench *bench)
{
    json_t *status = client_get(bench->port, "/status");
    bool has_address = status && request_template_address(&bench->request, status);

    bench->port = (double)field_integer(status, "port");
    json_decref(status);
    if (!has_address)
        return false;
    struct load_result first =
        load_generator_run(&bench->request, &(struct load_options){1, 0, TIMEOUT_NS});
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

    bool works = try_request(&bench);
    if (works) {
        ramp_up(&bench);
        report(&bench);
        works = !bench.has_lost_server;
    }
    json_decref(bench.steps);
    request_template_fini(&bench.request);
    return works ? EXIT_SUCCESS : EXIT_FAILURE;
}
