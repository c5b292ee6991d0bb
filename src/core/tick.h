/* The server's round: what no event announces. It looks at each replica's memory, and has hangs,
 * silent WebSockets, circles of calls and overdue forks looked for.
 *
 * A survey is too slow to follow a fast leak. Between surveys, this reads each replica's count of
 * anonymous pages, which costs microseconds, and more often the nearer the budget is. */
#pragma once

#include <stdbool.h>
#include <uv.h>

struct deployments;

struct tick {
    uv_timer_t timer;
    uint64_t slow_checks_due_ns, plan_due_ns;
    uint64_t trim_due_ns; /* When the core gives its own free memory back; 0 once it has. */
    bool is_alert;        /* It is looking often, because there are requests. */
    bool had_request;     /* Since the last look. */
};

/* Its memory must outlive the loop. */
void tick_init(struct tick *watch, uv_loop_t *loop);
void tick_fini(struct tick *watch);

/* A request, or a WebSocket's message, has come. It is cheap enough to call for each. */
void tick_on_traffic(struct tick *watch);
