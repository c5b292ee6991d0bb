#include "base/buffer.h"
#include "base/units.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/grid.h"

#include <stdlib.h>

static const char *text(json_t *object, const char *key, const char *otherwise)
{
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : otherwise;
}

static json_int_t integer(json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

/* Such as "2 awake, 1 starting". */
static void add_replicas(struct grid *grid, json_t *replicas)
{
    static const char *const states[] = {"awake", "starting", "draining"};
    struct buffer cell = {0};

    for (size_t i = 0; i < COUNT_OF(states); i++) {
        size_t index, count = 0;
        json_t *replica;
        json_array_foreach (replicas, index, replica)
            count += !strcmp(text(replica, "state", ""), states[i]);
        if (count)
            buffer_add_format(&cell, "%s%zu %s", buffer_size(&cell) ? ", " : "", count, states[i]);
    }
    grid_add(grid, "%.*s", BYTES_ARGS(buffer_size(&cell) ? buffer_bytes(&cell) : BYTES("none")));
    buffer_fini(&cell);
}

static void add_deployment(struct grid *grid, struct buffer *notes, json_t *app, json_t *deployment)
{
    static const char *const counts[] = {"running", "waiting", "requests", "errors"};
    const char *app_name = text(app, "name", ""), *name = text(deployment, "name", "");
    const char *obstacle = text(deployment, "not_forked_because", NULL);
    json_int_t failed_starts = integer(deployment, "failed_starts");

    grid_add(grid, "%s", app_name);
    grid_add(grid, "%s", text(app, "route_prefix", "-"));
    grid_add(grid, "%s", name);
    add_replicas(grid, json_object_get(deployment, "replicas"));
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        grid_add(grid, "%lld", integer(deployment, counts[i]));

    if (failed_starts)
        buffer_add_format(notes, "%s/%s has failed to start (%lld in a row). The log says why.\n",
                          app_name, name, failed_starts);
    if (obstacle) {
        buffer_add_format(notes, "%s/%s runs in fresh processes, because ", app_name, name);
        buffer_add_escaped(notes, bytes_from(obstacle));
        buffer_add(notes, BYTES(".\n"));
    }
}

static void print_table(json_t *status)
{
    json_t *apps = json_object_get(status, "apps"), *app, *deployment;
    size_t index, inner;

    printf("%s is %s at %s (pid %lld)\n", text(status, "target", ""), text(status, "state", ""),
           text(status, "url", "a port not yet known"), integer(status, "pid"));
    if (!json_array_size(apps))
        return;

    struct buffer notes = {0};
    struct grid grid =
        grid_with((const char *[]){"APP", "ROUTE", "DEPLOYMENT", "REPLICAS", "RUNNING", "WAITING",
                                   "REQUESTS", "ERRORS", NULL});
    json_array_foreach (apps, index, app)
        json_array_foreach (json_object_get(app, "deployments"), inner, deployment)
            add_deployment(&grid, &notes, app, deployment);
    putchar('\n');
    grid_print(&grid, stdout);
    if (buffer_size(&notes))
        printf("\n%.*s", BYTES_ARGS(buffer_bytes(&notes)));
    buffer_fini(&notes);
}

int command_status(int count, char **words)
{
    double port;
    bool as_json = false;
    const struct flag flags[] = {
        {FLAG_HEADING, .help = "Flags"},
        {FLAG_INTEGER, "--port", "N", &port, "which server, if you have several", 1, 65535},
        {FLAG_SWITCH, "--json", NULL, &as_json, "print JSON, with a row for each replica"},
    };
    const struct usage usage = {"status", "",
                                "Shows the replicas and queues of your running server.", flags,
                                COUNT_OF(flags)};

    if (flags_parse(&usage, count, words))
        flags_refuse(&usage, "status takes only flags, not \"%s\"", words[0]);
    json_t *status = client_find_server(port);
    if (!status)
        return EXIT_FAILURE;
    if (as_json) {
        json_dumpf(status, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(12));
        putchar('\n');
    } else {
        print_table(status);
    }
    json_decref(status);
    return EXIT_SUCCESS;
}
