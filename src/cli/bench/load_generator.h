/* The load generator: clients that each send a sample again as soon as it has been answered. */
#pragma once

#include "base/histogram.h"
#include "cli/bench/sample.h"

enum { CROWD_CLIENTS_MAX = 512, CROWD_EXCERPT_BYTES = 300 };

struct crowd_order {
    unsigned clients;
    uint64_t sending_ns;  /* Each client sends once, and then again until this has passed. */
    uint64_t patience_ns; /* For the last answers. Those that take longer have failed. */
    void (*on_tick)(void *context); /* A few times a second; may be NULL. */
    void *context;
};

struct crowd_result {
    struct histogram latency; /* Of the answers with a status of 2xx. */
    double rate;              /* Of those, until the last of them. */
    uint64_t failures;
    char first_failure[sizeof "status 999: " + (sizeof "\\u0000" - 1) * CROWD_EXCERPT_BYTES];
};

/* Returns once every client has finished. */
struct crowd_result crowd_send(const struct sample *sample, const struct crowd_order *order);
