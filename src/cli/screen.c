#include "cli/screen.h"

#include <stdio.h>
#include <stdio_ext.h>
#include <unistd.h>

#define HOME_AND_CLEAR "\x1b[H\x1b[J"

enum { FRAME_BYTES = 64 << 10 };

void screen_watch(bool (*print)(void *context), void *context)
{
    static char frame[FRAME_BYTES]; /* Written at once, so that it does not flicker. */
    bool is_terminal = isatty(STDOUT_FILENO);

    setvbuf(stdout, frame, _IOFBF, sizeof frame);
    for (;; sleep(1)) {
        if (is_terminal)
            fputs(HOME_AND_CLEAR, stdout);
        if (!print(context) || fflush(stdout))
            break;
    }
    __fpurge(stdout); /* Clearing now would wipe out the error. */
}
