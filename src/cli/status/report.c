#include "cli/status/report.h"

#include <stdio.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <unistd.h>

#define HOME_AND_CLEAR "\x1b[H\x1b[J"

enum { FRAME_BYTES = 64 << 10 };

static bool show_once(const struct screen *screen)
{
    json_t *report = screen->fetch(screen->context);

    if (!report)
        return false;
    if (screen->as_json)
        json_dumpf(report, stdout,
                   (screen->watches ? JSON_COMPACT : JSON_INDENT(2)) | JSON_REAL_PRECISION(13));
    else
        screen->print(report);
    if (screen->as_json || screen->watches)
        putchar('\n');
    json_decref(report);
    return true;
}

static void watch(const struct screen *screen)
{
    static char frame[FRAME_BYTES]; /* Written at once, so that it does not flicker. */
    bool is_terminal = isatty(STDOUT_FILENO);

    setvbuf(stdout, frame, _IOFBF, sizeof frame);
    for (;; sleep(1)) {
        if (is_terminal)
            fputs(HOME_AND_CLEAR, stdout);
        if (!show_once(screen) || fflush(stdout))
            break;
    }
    __fpurge(stdout); /* Clearing now would wipe out the error. */
}

int screen_show(const struct screen *screen)
{
    if (!screen->watches)
        return show_once(screen) ? EXIT_SUCCESS : EXIT_FAILURE;
    watch(screen);
    return EXIT_FAILURE;
}
