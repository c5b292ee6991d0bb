/* The load generator: clients that each send a sample again as soon as it has been answered. */
#pragma once

#include "base/histogram.h"
#include "cli/bench/request_template.h"

enum { LOAD_CLIENTS_MAX = 512, LOAD_EXCERPT_BYTES = 300 };

struct load_options {
    unsigned clients;
    uint64_t sending_ns;  /* Each client sends once, and then again until this has passed. */
    uint64_t patience_ns; /* For the last answers. Those that take longer have failed. */
    void (*on_tick)(void *context); /* A few times a second; may be NULL. */
    void *context;
};

struct load_result {
    struct histogram latency; /* Of the answers with a status of 2xx. */
    double rate;              /* Of those, until the last of them. */
    uint64_t failures;
    char first_failure[sizeof "status 999: " + (sizeof "\\u0000" - 1) * LOAD_EXCERPT_BYTES];
};

/* Returns once every client has finished. */
struct load_result load_generator_run(const struct request_template *request,
                                      const struct load_options *order);
