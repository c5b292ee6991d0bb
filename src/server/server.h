/* The running server: its ports, its deployments, and its life from the command to the exit.
 *
 * The server is starting until its first update has ended, and exits if that fails. It then serves
 * until a signal or `hotdesk stop`, drains, and stops. Callbacks only record what happened: one
 * hook, before the loop sleeps, acts on it, and is the only place where these phases advance. */
#pragma once

#include "spec/settings.h"

/* Serves until it is told to stop or fails to start, and returns the exit status. */
int server_run(const struct settings *settings);
