/* For --reload: deploys the server's own target again whenever its code or config is edited.
 *
 * It polls the Python and YAML files in the target's folder, and in each folder that an app has a
 * module from. Polling works on mounts that send no events, and whole folders are watched because
 * the mistake that failed the last update may be in a file that no running version uses. The update
 * works out which apps have really changed. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <uv.h>

struct server;

struct reload {
    uv_timer_t timer;
    struct server *server;
    json_t *folders;       /* From a path to the stamps of the files in it. */
    bool is_full;          /* A folder has been left out. */
    char *edited;          /* The last file to change, until it has been acted on. */
    struct update *update; /* Its own, while that runs. */
};

/* It does nothing unless the settings ask for it. Its memory must outlive the loop. */
void reload_init(struct reload *reload, struct server *server);
void reload_fini(struct reload *reload);
