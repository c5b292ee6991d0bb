/* A server that `tune` starts, on loopback, and that dies with it. One at a time.
 *
 * Its socket is in the folder for trials, so the user's other commands never find it. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

struct trial_server {
    pid_t pid; /* 0 once it has ended. */
    FILE *log;
    char *folder;
};

/* `words` are strings for `hotdesk run`. Returns false after logging why it cannot. */
bool trial_server_start(struct trial_server *server, json_t *words);

/* Its /status if it is serving; otherwise NULL, and it may have ended. */
json_t *trial_server_status(struct trial_server *server);

/* The first error near the end of its log, or else the last line. The caller frees it. */
char *trial_server_read_error(struct trial_server *server);

void trial_server_stop(struct trial_server *server);
