#include "base/alloc.h"
#include "cli/common/client.h"
#include "cli/common/commands.h"
#include "cli/common/explanation.h"
#include "cli/common/field.h"
#include "cli/common/flags.h"
#include "cli/status/report.h"
#include "policy/advice/meter.h"

#include <stdlib.h>

struct options {
    double port, window_s;
};

static void print_text(json_t *explanation)
{
    json_int_t requests = 0;

    FIELD_EACH (deployment, explanation, "deployments")
        requests += field_integer(deployment, "requests");
    printf("Where the mean request's time went, in the last %g s:\n\n",
           field_number(explanation, "window_s"));
    explanation_print_times(explanation);
    explanation_print_findings(explanation);
    if (!requests)
        puts("\nNo request has ended in that time. Send some load for a few seconds, and ask "
             "again.");
    else if (!field_count(explanation, "findings"))
        puts("\nNo findings.");
}

static json_t *fetch(void *context)
{
    const struct options *options = context;
    char *route = alloc_format("/explain?window=%g", options->window_s);
    json_t *explanation = client_get(options->port, route);

    free(route);
    return explanation;
}

int command_explain(int count, char **words)
{
    struct options options = {0};
    struct report report = {fetch, print_text, &options};
    const struct flag flags[] = {
        {FLAG_HEADING, .help = "Flags"},
        CLIENT_PORT_FLAG(options.port),
        {FLAG_NUMBER, "--window", "SECONDS", &options.window_s, "how far to look back (30)", 1,
         units_seconds(METER_WINDOW_MAX_NS)},
        {FLAG_SWITCH, "--watch", NULL, &report.watches, "print it again each second"},
        {FLAG_SWITCH, "--json", NULL, &report.as_json,
         "print JSON; with --watch, a line each time"},
    };
    const struct usage usage = {
        "explain", "",
        "Shows where the time of your running server's recent requests went, what holds each\n"
        "deployment back, and what to do about it.",
        flags, COUNT_OF(flags)};

    if (flags_parse(&usage, count, words))
        flags_refuse(&usage, "explain takes only flags, not \"%s\"", words[0]);
    if (options.window_s < 0)
        options.window_s = units_seconds(METER_WINDOW_NS);
    return report_show(&report);
}
