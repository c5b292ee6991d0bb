#include "base/log.h"
#include "base/units.h"
#include "cli/common/commands.h"
#include "cli/common/script.h"
#include "cli/common/target.h"
#include "server/server.h"

#include <string.h>

int command_run(int count, char **words)
{
    struct settings settings = {0};
    const struct flag flags[] = {
        {FLAG_HEADING, .help = "While you develop"},
        {FLAG_SWITCH, "--reload", NULL, &settings.reloads,
         "deploy again whenever the code or a config file changes"},
    };

    target_parse(
        &settings, "run",
        "Serves TARGET in the foreground. Ctrl-C or SIGTERM lets requests finish and then\n"
        "stops; a second one stops at once.",
        flags, COUNT_OF(flags), count, words);
    if (!strcmp(settings_text(settings.flags, "log_format"), "json"))
        log_use_json(); /* Switch now, so that lines logged before the config is read are JSON. */
    script_follow_parent();
    int status = server_run(&settings);
    settings_fini(&settings);
    return status;
}
