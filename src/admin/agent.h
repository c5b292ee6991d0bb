/* The agent port, which answers HAProxy's agent check. It changes nothing in the server.
 *
 * A check sends an app's name and a newline, gets one line, and is closed:
 *
 *   ready up 100% maxconn:4    the weight and the limit of policy/advice/advertised_capacity.h
 *   drain 0%                   the server is starting or stopping
 *   down #why                  there is no such app here, or it refuses requests
 *
 * An empty name, or silence, asks about the server as a whole, which has no limit. */
#pragma once

#include "ingress/ingress.h"

enum {
    AGENT_CHECK_MS = 250, /* How often `hotdesk balancer` has HAProxy ask. */
    AGENT_CHECKS_MAX = 256,
};

struct agent {
    const struct ingress *ingress;
    uv_tcp_t socket;
    uv_timer_t notice; /* Runs while balancers are learning that the server leaves. */
    struct list checks;
    size_t check_count;
    uint64_t asked_ns;   /* Last; or 0. */
    uint32_t in_transit; /* Of the public port's connections, */
    uint64_t counted_ms; /* as of then. */
    bool is_leaving;
    int fuse_fd; /* A copy of the public port's socket, or -1. */
};

/* Its memory must outlive the loop. */
void agent_init(struct agent *agent, uv_loop_t *loop, const struct ingress *ingress);
void agent_fini(struct agent *agent);

/* The public port must be bound. Returns 0 or a libuv error. */
int agent_open(struct agent *agent, const char *host, uint16_t port);

/* Answers "drain" from now on. Returns whether every balancer has had the time to hear that; if
 * not, the loop will wake when they have. Until then, requests may be on their way. */
bool agent_drain(struct agent *agent);
