#include "cli/common/preview.h"

#include "base/log.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

static bool load_and_print(const struct settings *settings, preview_print *print, FILE *out,
                           void *context)
{
    uv_loop_t *loop = uv_default_loop();
    struct processes processes;
    struct gpus gpus;
    struct launcher launcher;
    struct load load;

    if (!loop || processes_start(&processes, loop))
        return false;
    gpus_init(&gpus, &processes);
    launcher_init(&launcher, &processes, &gpus, settings);
    load_init(&load, &launcher, settings, NULL);
    while (load.state != LOAD_DONE && load.state != LOAD_FAILED && !processes.is_lost) {
        if (load_can_import(&load))
            load_import(&load);
        else
            uv_run(loop, UV_RUN_ONCE);
    }
    if (load.error)
        log_error("%s", load.error);
    bool is_ok = load.state == LOAD_DONE && print(&load, out, context);
    load_fini(&load);
    gpus_fini(&gpus);
    processes_stop(&processes);
    uv_run(loop, UV_RUN_DEFAULT);
    return is_ok;
}

int preview(const struct settings *settings, preview_print *print, void *context)
{
    setenv("HOTDESK_INSTALL", "0", false); /* Install packages only if the user asked. */

    /* Send whatever the user's code prints to stderr, so that it stays out of the answer. */
    FILE *out = fdopen(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0), "w");
    bool is_ok = out && dup2(STDERR_FILENO, STDOUT_FILENO) >= 0 &&
                 load_and_print(settings, print, out, context);

    if (!out || fclose(out)) {
        log_error("cannot write the answer: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    return is_ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
