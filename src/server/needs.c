#include "server/needs.h"

#include "base/alloc.h"
#include "base/log.h"
#include "policy/fit.h"

#include <math.h>

uint32_t needs_count_gpus(double gpus)
{
    return gpus > 0 ? (uint32_t)ceil(gpus) : 0;
}

static uint64_t times(uint64_t bytes, double factor)
{
    return (uint64_t)fmin((double)bytes * factor, 0x1p62);
}

/* Of one process. */
static struct plan_needs needs_of(const struct spec_deployment *spec, const struct gpus *gpus)
{
    double declared = spec->template.gpus, size = grouping_mean_size(&spec->grouping);
    struct plan_needs needs = {.scaling = spec->grouping.scaling,
                               .gpus = needs_count_gpus(declared),
                               .cpus = size * (spec->template.cpus < 0 ? 1 : spec->template.cpus),
                               .max_host_bytes = times(spec->max_memory_bytes, spec->grouping.size),
                               .max_requests = spec->max_requests * spec->grouping.size,
                               .is_grouped = spec->grouping.size > 1,
                               .is_pinned = spec->is_pinned};

    if (declared > 0) {
        /* Rounded down, so that three thirds fit. */
        needs.share = (uint32_t)fmax(1, fmin(declared * size, 1) * PLAN_WHOLE + 1e-6);
    } else if (declared < 0 && gpus->count && (spec->takes_any_gpu || spec->gpu_bytes)) {
        needs.gpus = 1;
        needs.share = PLAN_TOKEN_SHARE;
    }
    needs.gpu_bytes = needs.gpus ? times(spec->gpu_bytes, size) : 0;
    if (needs.gpus && json_object_get(spec->template.env, "CUDA_VISIBLE_DEVICES"))
        log_warning("%s sets CUDA_VISIBLE_DEVICES, which its seat replaces. To limit the GPUs, set "
                    "it for hotdesk itself",
                    spec->label);
    return needs;
}

static void add_calls(const struct spec_app *app, const struct spec_deployment *caller)
{
    json_t *name;
    size_t index;

    json_array_foreach (caller->calls, index, name)
        plan_add_call(caller->planned, spec_find_callee(app, caller, name)->planned, true);
}

void needs_add_to_plan(struct plan *plan, struct spec *spec, const struct gpus *gpus)
{
    uint64_t now_ns = uv_hrtime();

    plan->cores = spec->cores;
    plan->max_wait_ns = spec->max_wait_ns;
    if (spec->memory_bytes)
        plan->host_budget_bytes = spec->memory_bytes;
    needs_update_gpus(plan, gpus);
    SPEC_EACH_DEPLOYMENT (deployment, spec) {
        struct plan_needs needs = needs_of(deployment, gpus);
        deployment->planned = plan_add_deployment(plan, deployment->label, &needs, now_ns);
    }
    for (const struct spec_app *app = spec->apps; app < spec->apps + spec->app_count; app++)
        for (size_t i = 0; i < app->deployment_count; i++)
            add_calls(app, &app->deployments[i]);
}

void needs_update_gpus(struct plan *plan, const struct gpus *gpus)
{
    plan->gpu_count = gpus->count;
    plan->can_park = gpus->can_park;
    for (unsigned i = 0; i < gpus->count; i++) {
        plan->gpus[i].number = gpus->devices[i].number;
        plan->gpus[i].total_bytes = gpus->devices[i].total_bytes;
        plan->gpus[i].foreign_bytes = gpus->devices[i].foreign_bytes;
        plan->gpus[i].is_exclusive = gpus->devices[i].is_exclusive;
    }
}

char *needs_check(const struct plan *plan, const struct spec *spec, const struct gpus *gpus)
{
    SPEC_EACH_DEPLOYMENT (deployment, spec) {
        if (deployment->shares_weights && deployment->planned->needs.gpus)
            return alloc_format(
                "%s runs on a GPU, so it cannot have share_weights: a fork cannot inherit what is "
                "on one. Remove the setting, or give it num_gpus: 0 or --no-gpu",
                deployment->label);
        if (deployment->shares_weights && deployment->grouping.size > 1)
            return alloc_format("%s has both share_weights and replicas_per_process, so its "
                                "replicas would be threads that use one object. Remove one of them",
                                deployment->label);
    }
    LIST_EACH (deployment, &plan->deployments, struct plan_deployment, link)
        if (deployment->needs.gpus && !gpus->count)
            return alloc_format("%s asks for a GPU, and there is none: %s. Give --no-gpu to run it "
                                "on the CPU",
                                deployment->name, gpus->absence);
    return fit_check(plan);
}
