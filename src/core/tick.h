/* The server's periodic checks, for what no event announces: memory growth, hangs, health, silent
 * WebSockets, deadlocked calls and overdue processes.
 *
 * It runs once a second while the server is idle. With requests or growing memory it runs more
 * often the nearer the budget is, since a memory scan is too slow to follow a fast leak. */
#pragma once

#include <stdbool.h>
#include <uv.h>

struct tick {
    uv_timer_t timer;
    uint64_t slow_checks_due_ns, plan_due_ns;
    uint64_t trim_due_ns; /* When to return the core's free memory; 0 once that is done. */
    bool is_fast;         /* The server is busy, so ticks are frequent. */
    bool had_request;     /* A request has arrived since the last tick. */
};

/* Starts `timer`, which the caller must close. `tick` must be zeroed, and outlive the loop. */
void tick_init(struct tick *tick, uv_loop_t *loop);

/* Records a request or a WebSocket message. It is cheap enough to call for each. */
void tick_on_traffic(struct tick *tick);
