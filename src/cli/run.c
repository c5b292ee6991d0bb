#include "base/log.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/script.h"
#include "cli/target.h"
#include "server/server.h"

#include <stdlib.h>
#include <string.h>

#define LOG_FORMAT_VARIABLE "_HOTDESK_LOG_FORMAT" /* For python/hotdesk/worker/output.py. */

static void choose_log_format(const char *format)
{
    if (!strcmp(format, "json"))
        log_use_json();
    else if (strcmp(format, "text") != 0)
        flags_refuse(&(struct usage){.command = "run"},
                     "--log-format takes text or json, not \"%s\"", format);
    setenv(LOG_FORMAT_VARIABLE, format, 1);
}

int command_run(int count, char **words)
{
    struct settings settings = {0};
    const char *log_format = "text";
    const struct flag flags[] = {
        {FLAG_TEXT, "--log-format", "text|json", (void *)&log_format,
         "of every line: hotdesk's, the access log's, your code's"},
        {FLAG_HEADING, .help = "While you develop"},
        {FLAG_SWITCH, "--reload", NULL, &settings.reloads,
         "deploy again whenever the code or a config file changes"},
    };

    target_parse_with(
        &settings, "run",
        "Serves TARGET in the foreground. Ctrl-C or SIGTERM lets requests finish and then\n"
        "stops; a second one stops at once.",
        flags, COUNT_OF(flags), count, words);
    choose_log_format(log_format);
    script_follow_parent();
    int status = server_run(&settings);
    json_decref(settings.arguments);
    return status;
}
