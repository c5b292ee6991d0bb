#include "core/runtime_config.h"

#include "base/alloc.h"
#include "base/log.h"
#include "core/apps.h"

bool live_differs(const struct spec_deployment *this, const struct spec_deployment *that)
{
    return strcmp(this->runtime_config ? this->runtime_config : "", that->runtime_config ? that->runtime_config : "") != 0;
}

void live_offer(struct replica *replica)
{
    const struct deployment *deployment = replica->deployment;

    if (!replica->process || replica->live_number == deployment->live_number)
        return;
    if (replica->state != PLAN_AWAKE) {
        replica->is_out_of_date = true;
        consumers_close(replica);
    }
    if (replica->state != PLAN_AWAKE || replica->configuring_count)
        return;
    replica->live_number = deployment->live_number;
    replica->configuring_count = replica->consumer_count;
    replica->configuring_ns = uv_hrtime();
    consumers_tell(replica,
                   json_pack("{ss ss?}", "op", "configure", "runtime_config", deployment->spec->runtime_config));
}

void live_hear(struct consumer *consumer, const char *error)
{
    struct replica *replica = consumer->replica;
    struct deployment *deployment = replica->deployment;

    if (!replica->configuring_count)
        return;
    replica->configuring_count--;
    if (error && replica->live_number == deployment->live_number) {
        if (app_of(deployment)->is_reconfiguring) {
            alloc_replace(&deployment->live_error, alloc_string(error));
        } else if (replica->state != PLAN_STOPPING) {
            log_error(REPLICA_NAME " refused its settings: %s", REPLICA_NAME_ARGS(replica), error);
            replica_retire(replica, "has settings that are out of date");
        }
    }
    live_offer(replica);
    if (replica->is_out_of_date && !error && !replica->configuring_count &&
        replica->live_number == deployment->live_number) {
        replica->is_out_of_date = false;
        if (!replica->awaits_admission)
            replica_admit(replica);
    }
}

void live_note_loss(const struct replica *replica, const char *how)
{
    struct deployment *deployment = replica->deployment;

    if (replica->configuring_count && replica->live_number == deployment->live_number &&
        app_of(deployment)->is_reconfiguring)
        alloc_replace(&deployment->live_error, alloc_format("given them, a replica %s", how));
}

bool live_is_taken(const struct deployment *deployment)
{
    LIST_EACH (replica, &deployment->replicas, struct replica, link)
        if (replica->process && replica->configuring_count &&
            (replica->state == PLAN_AWAKE || replica->live_number == deployment->live_number))
            return false;
    return true;
}
