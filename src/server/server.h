/* The running server: its ports, its deployments, and its life from the command to the exit.
 *
 * The server is starting until its first update has ended, and exits if that fails. It then serves
 * until a signal or `hotdesk stop`, drains, and stops. Callbacks only record what happened: one
 * hook, before the loop sleeps, acts on it, and is the only place where these phases advance. */
#pragma once

#include "admin/admin.h"
#include "admin/agent.h"
#include "policy/queue/busy_poll.h"
#include "rollout/reload.h"
#include "telemetry/access_log.h"

struct server {
    uint64_t began_ns;
    int exit_status;
    bool has_failed;    /* The first update failed. */
    char *control_path; /* See discovery_new_path(). */

    struct deployments deployments;
    struct rollout rollout;
    struct reload reload;
    struct access_log access_log;
    struct ingress ingress;
    struct admin admin;
    struct agent agent;

    uv_loop_t loop;
    uv_prepare_t before_sleep;
    uv_idle_t poller; /* While this is active, the loop polls and does not sleep. */
    struct busy_poll busy_poll;
    bool has_second_core;   /* The machine has one, whatever --cpus says. */
    uv_timer_t drain_timer; /* Runs from the start of the drain until its deadline. */
    uv_signal_t signals[3];
};

/* Serves until it is told to stop or fails to start, and returns the exit status. */
int server_run(const struct settings *settings);
