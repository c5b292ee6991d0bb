/* For --reload: deploys the server's own target again whenever its code or config is edited.
 *
 * It polls the Python and YAML files in the target's folder, and in each folder that an app has a
 * module from. Polling works on mounts that send no events, and whole folders are watched because
 * the mistake that failed the last update may be in a file that no running version uses. The update
 * works out which apps have really changed. */
#pragma once

#include "rollout/rollout.h"

struct reload {
    uv_timer_t timer;
    struct rollout *rollout;
    json_t *folders;       /* Maps each watched folder to its files' stamps (spec/sources.h). */
    bool is_full;          /* A folder has been left out, and the warning logged. */
    char *edited;          /* The path that changed last, until an update is submitted. */
    struct update *update; /* The reload that is under way, or NULL. */
    uint64_t submitted_ns;
};

/* Starts polling if the server has --reload. The memory must outlive the loop. */
void reload_init(struct reload *reload, struct rollout *rollout);
void reload_fini(struct reload *reload);
