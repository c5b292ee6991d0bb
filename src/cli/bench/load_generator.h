/* A closed-loop load generator: each client sends the request again as soon as it is answered. */
#pragma once

#include "base/histogram.h"
#include "cli/bench/request_template.h"

enum { LOAD_CLIENTS_MAX = 512 };

struct load_options {
    unsigned clients;
    uint64_t sending_ns;            /* Each client sends once, and then repeats for this long. */
    uint64_t timeout_ns;            /* How long to wait after that for the last replies. */
    void (*on_tick)(void *context); /* Called a few times a second. May be NULL. */
    void *context;
};

struct load_result {
    struct histogram latency; /* Counts only replies with a 2xx status. */
    double rate;              /* 2xx replies per second, up to the last one. */
    uint64_t failures;
    char first_failure[2048];
};

/* Runs the clients, and returns once all have finished. */
struct load_result load_generator_run(const struct request_template *request,
                                      const struct load_options *options);

/* Finds the saturation point, or "knee", in the rates of steps with ever more clients: the first
 * step within 10% of the best rate. Beyond it, more clients only add waiting. */
size_t saturation_find(const double *rates, size_t count);

/* Returns whether the last two steps both gained less than 5% on the best before them. */
bool saturation_is_passed(const double *rates, size_t count);
