#include "core/runtime_config.h"

#include "base/alloc.h"
#include "base/log.h"
#include "core/apps.h"
#include "core/replica_events.h"

bool runtime_config_differs(const struct spec_deployment *this, const struct spec_deployment *that)
{
    return strcmp(this->runtime_config ? this->runtime_config : "",
                  that->runtime_config ? that->runtime_config : "") != 0;
}

static bool was_sent_latest(const struct replica *replica)
{
    return replica->config_version == replica->deployment->config_version;
}

void runtime_config_sync(struct replica *replica)
{
    if (!replica->process || was_sent_latest(replica))
        return;
    if (!replica_is_awake(replica)) {
        replica->has_stale_config = true;
        replica_update_consumers(replica);
    } else if (!replica->configuring_count) {
        replica->config_version = replica->deployment->config_version;
        replica->configuring_count = replica->consumer_count;
        replica->configuring_ns = uv_hrtime();
        consumers_send_control(replica, json_pack("{ss ss?}", "op", "configure", "runtime_config",
                                                  replica->deployment->spec->runtime_config));
    }
}

void runtime_config_on_reply(struct replica *replica, const char *error)
{
    if (!replica->configuring_count)
        return;
    replica->configuring_count--;
    if (error && was_sent_latest(replica)) {
        if (app_of(replica->deployment)->is_reconfiguring) {
            alloc_replace(&replica->deployment->config_error, alloc_string(error));
        } else if (replica_plan_state(replica) != PLAN_STOPPING) {
            log_error(REPLICA_NAME " refused its settings: %s", REPLICA_NAME_ARGS(replica), error);
            replica_retire(replica, "has settings that are out of date");
        }
    }
    runtime_config_sync(replica);
    if (!error && !replica->configuring_count && was_sent_latest(replica)) {
        replica->has_stale_config = false;
        replica_update_consumers(replica);
    }
}

void runtime_config_on_replica_lost(const struct replica *replica, const char *how)
{
    struct deployment *deployment = replica->deployment;

    if (replica->configuring_count && was_sent_latest(replica) &&
        app_of(deployment)->is_reconfiguring)
        alloc_replace(&deployment->config_error, alloc_format("given them, a replica %s", how));
}

bool runtime_config_is_applied(const struct deployment *deployment)
{
    LIST_EACH (replica, &deployment->replicas, struct replica, link)
        if (replica->process && replica->configuring_count &&
            (replica_is_awake(replica) || was_sent_latest(replica)))
            return false;
    return true;
}
