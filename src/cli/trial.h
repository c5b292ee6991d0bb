/* A server that `tune` starts, on loopback, and that dies with it. One at a time.
 *
 * Its socket is in the folder for trials, so the user's other commands never find it. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

struct trial {
    pid_t pid; /* 0 once it has ended. */
    FILE *log;
    char *folder;
};

/* `words` are strings for `hotdesk run`. Returns false after logging why it cannot. */
bool trial_start(struct trial *trial, json_t *words);

/* Its /status if it is serving; otherwise NULL, and it may have ended. */
json_t *trial_status(struct trial *trial);

/* The first error in its log, or else the log's end. The caller frees it. */
char *trial_read_error(struct trial *trial);

void trial_stop(struct trial *trial);
