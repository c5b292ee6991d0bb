#include "core/runtime_config.h"

#include "base/alloc.h"
#include "base/log.h"
#include "core/apps.h"

bool runtime_config_differs(const struct spec_deployment *this, const struct spec_deployment *that)
{
    return strcmp(this->runtime_config ? this->runtime_config : "", that->runtime_config ? that->runtime_config : "") != 0;
}

void runtime_config_sync(struct replica *replica)
{
    const struct deployment *deployment = replica->deployment;

    if (!replica->process || replica->config_version == deployment->config_version)
        return;
    if (replica->state != PLAN_AWAKE) {
        replica->is_out_of_date = true;
        consumers_close(replica);
    }
    if (replica->state != PLAN_AWAKE || replica->configuring_count)
        return;
    replica->config_version = deployment->config_version;
    replica->configuring_count = replica->consumer_count;
    replica->configuring_ns = uv_hrtime();
    consumers_send_control(replica,
                   json_pack("{ss ss?}", "op", "configure", "runtime_config", deployment->spec->runtime_config));
}

void runtime_config_on_reply(struct consumer *consumer, const char *error)
{
    struct replica *replica = consumer->replica;
    struct deployment *deployment = replica->deployment;

    if (!replica->configuring_count)
        return;
    replica->configuring_count--;
    if (error && replica->config_version == deployment->config_version) {
        if (app_of(deployment)->is_reconfiguring) {
            alloc_replace(&deployment->config_error, alloc_string(error));
        } else if (replica->state != PLAN_STOPPING) {
            log_error(REPLICA_NAME " refused its settings: %s", REPLICA_NAME_ARGS(replica), error);
            replica_retire(replica, "has settings that are out of date");
        }
    }
    runtime_config_sync(replica);
    if (replica->is_out_of_date && !error && !replica->configuring_count &&
        replica->config_version == deployment->config_version) {
        replica->is_out_of_date = false;
        if (!replica->awaits_admission)
            replica_admit(replica);
    }
}

void runtime_config_on_replica_lost(const struct replica *replica, const char *how)
{
    struct deployment *deployment = replica->deployment;

    if (replica->configuring_count && replica->config_version == deployment->config_version &&
        app_of(deployment)->is_reconfiguring)
        alloc_replace(&deployment->config_error, alloc_format("given them, a replica %s", how));
}

bool runtime_config_is_applied(const struct deployment *deployment)
{
    LIST_EACH (replica, &deployment->replicas, struct replica, link)
        if (replica->process && replica->configuring_count &&
            (replica->state == PLAN_AWAKE || replica->config_version == deployment->config_version))
            return false;
    return true;
}
