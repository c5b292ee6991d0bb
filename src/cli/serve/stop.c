#include "base/log.h"
#include "base/units.h"
#include "cli/common/client.h"
#include "cli/common/commands.h"
#include "cli/common/flags.h"

#include <stdlib.h>

static bool stop_server(const char *socket, bool is_now)
{
    json_t *request = json_pack("{sb}", "now", is_now);
    json_t *result = client_post(socket, "/stop", request);
    bool is_done = result;

    if (is_done) {
        client_await_exit(socket);
        puts("stopped");
    }
    json_decref(request);
    json_decref(result);
    return is_done;
}

static bool stop_app(const char *socket, const char *name)
{
    json_t *request = json_pack("{ss}", "name", name);
    json_t *result = request ? client_post(socket, "/delete", request) : NULL;
    bool is_done = result;

    if (!request)
        log_error("there is no app of that name, since it is not UTF-8");
    if (is_done)
        printf("%s: removed\n", name);
    json_decref(request);
    json_decref(result);
    return is_done;
}

int command_stop(int count, char **words)
{
    double port;
    bool is_now = false;
    const struct flag flags[] = {
        {FLAG_HEADING, .help = "Flags"},
        CLIENT_PORT_FLAG(port),
        {FLAG_SWITCH, "--now", NULL, &is_now, "stop the server without waiting for requests"},
    };
    const struct usage usage = {
        "stop", "[APP]",
        "Stops your running server, or removes one of its apps, and returns once that is done.\n"
        "Requests that have arrived get their drain timeout to finish.",
        flags, COUNT_OF(flags)};

    int operands = flags_parse(&usage, count, words);
    if (operands > 1)
        flags_refuse(&usage, "stop takes one app at a time, not also \"%s\"", words[1]);
    if (operands && is_now)
        flags_refuse(&usage, "--now is for the whole server. Leave it out, or the app");

    char *socket = client_find_socket(port);
    bool is_done = socket && (operands ? stop_app(socket, words[0]) : stop_server(socket, is_now));
    free(socket);
    return is_done ? EXIT_SUCCESS : EXIT_FAILURE;
}
