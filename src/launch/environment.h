/* Starts the user's Python, and decides its environment: its thread pools and the GPUs that it
 * sees. */
#pragma once

#include "launch/template.h"

/* Starts a process that waits for its first message, as process_spawn() does. `folder` is where it
 * works, or NULL. */
struct process *interpreter_start(struct templates *templates, const char *role, const char *folder,
                                  json_t *env);

/* The same with a template's folder and environment, and those GPUs. */
struct process *interpreter_start_worker(struct template *template, uint64_t gpu_mask);

/* What a template adds to the server's environment. The caller owns it. */
json_t *interpreter_environment(const struct templates *templates, const struct spec_template *spec,
                                uint32_t threads);

/* Whether the user has left the size of thread pools to us. */
bool interpreter_sizes_pools(const struct spec_template *spec);

/* How many GPUs the code sees, if its replicas are seated on that many. */
unsigned interpreter_count_gpus(const struct templates *templates, const struct spec_template *spec,
                                unsigned seated_on);
