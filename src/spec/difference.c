#include "spec/difference.h"

#include <stdio.h>

/* A deployment's keys that can change under its replicas. Any other restarts them. */
static const char *const tunable[] = {
    "scaling",          "runtime_config",      "pinned",
    "evictable",        "max_queued_requests", "request_timeout_s",
    "repeatable",       "start_attempts",      "health_check_timeout_s",
    "drain_timeout_s",  "cuts_streams",        "hang_timeout_s",
    "max_memory_bytes", "access_log",          "max_unfinished_requests",
};

/* A template's code is left out: it may repeat any setting, and the fingerprint stands for it. */
static json_t *describe(const struct spec_deployment *deployment, bool with_tuning)
{
    json_t *all = json_copy(deployment->json), *template = json_copy(deployment->template.json);

    json_object_del(template, "code");
    json_object_set_new(all, "template", template);
    for (size_t i = 0; !with_tuning && i < COUNT_OF(tunable); i++)
        json_object_del(all, tunable[i]);
    return all;
}

static bool is_described_alike(const struct spec_deployment *this,
                               const struct spec_deployment *that, bool with_tuning)
{
    json_t *ours = describe(this, with_tuning), *theirs = describe(that, with_tuning);
    bool is_alike = json_equal(ours, theirs);

    json_decref(ours);
    json_decref(theirs);
    return is_alike;
}

/* In what flags can change, and replicas are told as they start. */
static bool is_built_alike(const struct spec_deployment *this, const struct spec_deployment *that)
{
    bool is_alike =
        this->template.cpus == that->template.cpus && this->template.gpus == that->template.gpus &&
        this->grouping.size == that->grouping.size &&
        this->grouping.short_count == that->grouping.short_count &&
        this->shares_weights == that->shares_weights && this->auto_batches == that->auto_batches &&
        this->max_requests == that->max_requests;

    for (unsigned lane = 0; lane < this->lane_count; lane++)
        is_alike &= this->lanes[lane].slots == that->lanes[lane].slots;
    return is_alike;
}

bool difference_needs_restart(const struct spec_app *running, const struct spec_app *wanted)
{
    if (!running->fingerprint || !wanted->fingerprint ||
        strcmp(running->fingerprint, wanted->fingerprint) != 0 ||
        !spec_has_same_route(running, wanted) ||
        running->deployment_count != wanted->deployment_count)
        return true;
    for (size_t i = 0; i < running->deployment_count; i++)
        if (!is_described_alike(&running->deployments[i], &wanted->deployments[i], false) ||
            !is_built_alike(&running->deployments[i], &wanted->deployments[i]))
            return true;
    return false;
}

bool difference_in_tuning(const struct spec_app *running, const struct spec_app *wanted)
{
    for (size_t i = 0; i < running->deployment_count; i++)
        if (!is_described_alike(&running->deployments[i], &wanted->deployments[i], true))
            return true;
    return !json_equal(running->flags, wanted->flags);
}

static void compare(json_t *section, const char *key, bool is_same, json_t *warnings)
{
    json_t *value = json_object_get(section, key);
    char text[SPEC_NAME_BYTES_MAX * 8] = "";

    if (is_same || !value || json_is_null(value))
        return;
    json_dumpb(value, text, sizeof text - 1, JSON_ENCODE_ANY);
    json_array_append_new(warnings,
                          json_sprintf("the server's %s cannot change while it runs, and is not "
                                       "set to %s. Start it again for that",
                                       key, text));
}

void difference_list_fixed(const struct spec *running, const struct spec *wanted, json_t *warnings)
{
    json_t *http = json_object_get(wanted->manifest, "http");
    json_t *machine = json_object_get(wanted->manifest, "machine");

    compare(http, "host", !strcmp(running->host, wanted->host), warnings);
    compare(http, "port", running->port == wanted->port, warnings);
    compare(http, "keep_alive_s", running->keep_alive_ns == wanted->keep_alive_ns, warnings);
    compare(machine, "admin_host", !strcmp(running->admin_host, wanted->admin_host), warnings);
    compare(machine, "api_key_file",
            running->api_key_file && wanted->api_key_file &&
                !strcmp(running->api_key_file, wanted->api_key_file),
            warnings);
    compare(machine, "allowed_origins", !strcmp(running->allowed_origins, wanted->allowed_origins),
            warnings);
    compare(machine, "admin_port", running->admin_port == wanted->admin_port, warnings);
    compare(machine, "agent_port", running->agent_port == wanted->agent_port, warnings);
    compare(machine, "log_format", running->logs_json == wanted->logs_json, warnings);
    compare(machine, "max_body_bytes", running->body_bytes_max == wanted->body_bytes_max, warnings);
    compare(machine, "cpus", running->cores == wanted->cores, warnings);
    compare(machine, "memory_bytes", running->memory_bytes == wanted->memory_bytes, warnings);
    compare(machine, "max_wait_s", running->max_wait_ns == wanted->max_wait_ns, warnings);
}
