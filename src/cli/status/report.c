#include "cli/status/report.h"

#include <stdio.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <unistd.h>

#define HOME_AND_CLEAR "\x1b[H\x1b[J"

static bool show_once(const struct report *report)
{
    json_t *json = report->fetch(report->context);

    if (!json)
        return false;
    if (report->as_json)
        json_dumpf(json, stdout,
                   (report->watches ? JSON_COMPACT : JSON_INDENT(2)) | JSON_REAL_PRECISION(13));
    else
        report->print(json);
    if (report->as_json || report->watches)
        putchar('\n');
    json_decref(json);
    return true;
}

int report_show(const struct report *report)
{
    static char frame[64 << 10]; /* Each report is written at once, so that it does not flicker. */

    if (!report->watches)
        return show_once(report) ? EXIT_SUCCESS : EXIT_FAILURE;
    setvbuf(stdout, frame, _IOFBF, sizeof frame);
    for (;; sleep(1)) {
        if (isatty(STDOUT_FILENO))
            fputs(HOME_AND_CLEAR, stdout);
        if (!show_once(report) || fflush(stdout))
            break;
    }
    __fpurge(stdout); /* Drops the buffered HOME_AND_CLEAR, which would wipe out the error. */
    return EXIT_FAILURE;
}
