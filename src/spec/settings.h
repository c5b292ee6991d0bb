/* What the command line says. It beats the spec. A string that is not given is NULL, and a number
 * is SETTING_UNSET; the command line has checked the range of the others. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#define SETTING_UNSET (-1.0)

struct settings {
    const char *python;
    const char *target;
    const char *folder; /* Where the target was typed; NULL for our own working folder. */
    json_t *arguments;  /* key=value */
    const char *app_dir, *name, *route_prefix;

    const char *host, *admin_host, *api_key_file, *allowed_origins;
    double port, admin_port, agent_port;
    double body_bytes_max;
    const char *log_format;
    bool no_access_log, reloads;

    double cpus, memory_bytes;
    bool no_fork, no_gpu, share_weights, auto_batch;

    /* For every deployment. */
    double replicas, max_replicas, replicas_per_process;
    double num_cpus, num_gpus; /* The second is not for one whose GPUs are hidden. */
    double max_ongoing_requests, max_queued_requests;
    double request_timeout_s, drain_timeout_s;
    double retries;
    double max_memory_bytes, max_requests, hang_timeout_s;
};

/* The flags that hold for each deployment, as an object that has only those that are given. */
json_t *settings_encode(const struct settings *settings);

/* Narrows the range of `number`, if that is a field of `settings` that holds for each deployment.
 */
void settings_find_range(const struct settings *settings, const void *number, double *low,
                         double *high);

/* Applies such an object. Returns NULL, or the name of a flag that is out of range. */
const char *settings_decode(struct settings *settings, json_t *flags);

static inline double setting_or(double setting, double otherwise)
{
    return setting < 0 ? otherwise : setting;
}
