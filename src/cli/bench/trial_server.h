/* The server that `hotdesk tune` starts for one trial. It is on loopback, and dies with its parent.
 *
 * Its socket is in the folder for trials, so the user's other commands never find it. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

struct trial_server {
    pid_t pid; /* 0 once the server has exited. */
    FILE *log;
    char *folder;
};

/* `words` is an array of arguments for `hotdesk run`. Returns false after logging an error. */
bool trial_server_start(struct trial_server *server, json_t *words);

/* Returns the server's /status if it is serving. Otherwise returns NULL, and `pid` may become 0. */
json_t *trial_server_status(struct trial_server *server);

/* Returns the first error near the end of the log, or else its last line. The caller frees it. */
char *trial_server_read_error(struct trial_server *server);

void trial_server_stop(struct trial_server *server);
