#include "server/memory/relief.h"

#include "policy/pressure.h"
#include "server/replicas/replica.h"

#include <stdlib.h>

static bool is_dormant(const struct deployment *deployment)
{
    return list_empty(&deployment->replicas) && !plan_has_requests(deployment->planned);
}

/* Returns whether there were any. */
static bool drop_unused_templates(struct deployments *deployments)
{
    bool found = false;

    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        found |= is_dormant(deployment) && branch_unload(&deployment->branch);
    LIST_EACH (template, &deployments->loader->templates.all, struct template, link) {
        bool is_unused = template->state == TEMPLATE_FORKING;
        LIST_EACH (deployment, &deployments->all, struct deployment, link)
            is_unused &=
                (deployment->template != template && deployment->template->stem != template) ||
                is_dormant(deployment);
        if (is_unused)
            template_unload(template);
        found |= is_unused;
    }
    return found;
}

void relief_give(struct deployments *deployments, uint64_t now_ns)
{
    struct plan *plan = &deployments->loader->plan;
    struct survey *survey = &deployments->survey;
    struct pressure_others others = {survey->others_bytes, true};

    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        pressure_forget_growth(deployment->planned, deployment->loaded_bytes, others.bytes);
    for (struct pressure_step step; (step = pressure_next(plan, others, now_ns)).verb;) {
        if (step.verb == PRESSURE_STOP) {
            events_add(&deployments->events, step.reason);
            replica_stop(step.replica->owner, false);
        } else if (drop_unused_templates(deployments)) {
            events_add(&deployments->events, step.reason);
            survey_now(survey); /* It will say whether that was enough. */
            break;
        } else {
            free(step.reason);
            others.has_unused_templates = false;
        }
    }
    LIST_EACH (deployment, &deployments->all, struct deployment, link)
        LIST_EACH (replica, &deployment->replicas, struct replica, link)
            if (replica->awaits_admission && replica->planned->footprint.is_admitted)
                replica_admit(replica);
    for (struct plan_replica *next; (next = pressure_next_to_load(plan));)
        replica_load(next->owner);
}
