#include "cli/commands.h"
#include "cli/script.h"
#include "cli/target.h"
#include "server/server.h"

int command_run(int count, char **words)
{
    struct settings settings = {0};

    target_parse(
        &settings, "run",
        "Serves TARGET in the foreground. Ctrl-C or SIGTERM lets requests finish and then\n"
        "stops; a second one stops at once.",
        NULL, count, words);
    script_follow_parent();
    int status = server_run(&settings);
    json_decref(settings.arguments);
    return status;
}
