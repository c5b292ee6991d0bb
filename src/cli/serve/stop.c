#include "base/log.h"
#include "base/units.h"
#include "cli/common/client.h"
#include "cli/common/commands.h"
#include "cli/common/flags.h"

#include <stdlib.h>

/* Removes the app of that name, or stops the server if `name` is NULL. */
static bool stop(const char *socket, const char *name, bool is_now)
{
    json_t *request = name ? json_pack("{ss}", "name", name) : json_pack("{sb}", "now", is_now);
    json_t *result = request ? client_post(socket, name ? "/delete" : "/stop", request) : NULL;
    bool is_done = result;

    if (!request)
        log_error("there is no app of that name, since it is not UTF-8");
    if (is_done && name) {
        printf("%s: removed\n", name);
    } else if (is_done) {
        client_await_exit(socket);
        puts("stopped");
    }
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
    bool is_done = socket && stop(socket, operands ? words[0] : NULL, is_now);
    free(socket);
    return is_done ? EXIT_SUCCESS : EXIT_FAILURE;
}
