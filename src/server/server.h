/* The running server: its ports, its deployments, and its life from the command to the exit.
 *
 *   LOADING ─▶ STARTING ─▶ SERVING ─▶ DRAINING ─▶ STOPPED, which any of them may go to at once
 *
 * It is loading and starting while its first update is, and fails if that does. One
 * hook runs before the loop sleeps. It settles whatever the callbacks have changed, and is the only
 * place where the state advances, itself or through an update. */
#pragma once

#include "admin/agent.h"
#include "admin/history.h"
#include "ingress/ingress.h"
#include "policy/queue/busy_poll.h"
#include "rollout/reload.h"
#include "rollout/update.h"
#include "telemetry/access_log.h"

enum server_state {
    SERVER_LOADING,
    SERVER_STARTING,
    SERVER_SERVING,
    SERVER_DRAINING,
    SERVER_STOPPED,
};

struct server {
    const struct settings *settings;
    enum server_state state;
    int exit_status;
    uint64_t began_ns;
    char *control_path; /* See discovery_new_path(). */
    char *url;          /* Once the port is bound. */

    struct loader loader;
    struct deployments deployments;
    struct updates updates;
    struct reload reload;
    struct access_log access_log;
    struct history history;
    struct auth auth;
    struct ingress ingress;
    struct agent agent;
    struct listener admin, control, calls;

    uv_loop_t loop;
    uv_prepare_t before_sleep;
    uv_idle_t spinner; /* While it is active, the loop polls and does not sleep. */
    struct busy_poll spin;
    bool has_second_core; /* Whatever --cpus says. */
    uv_timer_t timer;     /* For the deadline while it drains. */
    uv_signal_t signals[3];
    unsigned stop_requests; /* By signal or by command. The second stops it at once. */
    bool is_overdue, has_failed;
};

/* Serves until it is told to stop or fails to start, and returns the exit status. */
int server_run(const struct settings *settings);

const char *server_state_name(enum server_state state);
