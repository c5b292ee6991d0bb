#include "admin/metrics.h"

#include "admin/status.h"
#include "core/apps.h"
#include "core/replica.h"
#include "telemetry/exposition.h"

#include <stdio.h>

/* One metric of one deployment, on its way out. */
struct page {
    struct buffer *out;
    const char *name;
    struct buffer labels;
};

static void add(struct page *page, double value)
{
    exposition_add_value(page->out, page->name, buffer_bytes(&page->labels), value);
}

static void add_labelled(struct page *page, const char *label, const char *text, double value)
{
    size_t end = page->labels.end;

    exposition_add_label(&page->labels, label, text);
    add(page, value);
    page->labels.end = end;
}

static void add_histogram(struct page *page, const struct histogram *histogram)
{
    static const unsigned tenths[] = {10, 25, 50};
    struct bytes labels = buffer_bytes(&page->labels);

    for (uint64_t decade_ns = MS(1); decade_ns <= SECONDS(100); decade_ns *= 10) {
        for (size_t i = 0; i < COUNT_OF(tenths); i++) {
            uint64_t bound_ns = decade_ns / 10 * tenths[i];
            exposition_add_bucket(page->out, page->name, labels, units_seconds(bound_ns),
                                  (double)histogram_count_up_to(histogram, bound_ns));
        }
    }
    exposition_end_histogram(page->out, page->name, labels, (double)histogram->count,
                             histogram->sum_ns / 1e9);
}

/* ---- Of a deployment ---- */

static void add_requests(struct page *page, const struct deployment *deployment)
{
    const struct metering_status *rows = deployment->metering.statuses;

    for (size_t i = 0; i <= METERING_STATUSES_MAX && rows[i].count; i++) {
        char status[16] = "other";
        if (i < METERING_STATUSES_MAX)
            snprintf(status, sizeof status, "%d", rows[i].status);
        add_labelled(page, "status", status, (double)rows[i].count);
    }
}

static void add_errors(struct page *page, const struct deployment *deployment)
{
    add(page, (double)deployment->errors);
}

static void add_waiting(struct page *page, const struct deployment *deployment)
{
    add(page, deployment->dispatch.queue.waiting);
}

static void add_running(struct page *page, const struct deployment *deployment)
{
    add(page, deployment->dispatch.queue.running);
}

static void add_latency(struct page *page, const struct deployment *deployment)
{
    add_histogram(page, &deployment->metering.latency);
}

static void add_queue(struct page *page, const struct deployment *deployment)
{
    add_histogram(page, &deployment->metering.queue);
}

static void add_cpu(struct page *page, const struct deployment *deployment)
{
    add(page, units_seconds(deployment->metering.cpu_ns));
}

static void add_gpu(struct page *page, const struct deployment *deployment)
{
    if (deployment->planned->resources.gpus)
        add(page, units_seconds(deployment->metering.gpu_ns));
}

static void add_batches(struct page *page, const struct deployment *deployment)
{
    if (deployment->batches.count)
        add(page, (double)deployment->metering.batches);
}

static void add_batched(struct page *page, const struct deployment *deployment)
{
    if (deployment->batches.count)
        add(page, (double)deployment->metering.batched);
}

static void add_replicas(struct page *page, const struct deployment *deployment)
{
    static const char *const states[] = {"starting", "awake", "parked", "draining"};

    for (size_t i = 0; i < COUNT_OF(states); i++) {
        uint32_t count = 0;
        LIST_EACH (replica, &deployment->replicas, struct replica, link)
            count += strcmp(status_name_state(replica_plan_state(replica)), states[i])
                         ? 0
                         : replica->consumer_count;
        add_labelled(page, "state", states[i], count);
    }
}

static void add_host_bytes(struct page *page, const struct deployment *deployment)
{
    add(page, (double)deployment_host_bytes(deployment));
}

static void add_gpu_bytes(struct page *page, const struct deployment *deployment)
{
    uint64_t bytes = 0;

    LIST_EACH (replica, &deployment->replicas, struct replica, link)
        bytes += gpu_client_held_bytes(&replica->gpu);
    if (deployment->planned->resources.gpus)
        add(page, (double)bytes);
}

static const struct {
    const char *name, *kind, *help;
    void (*add)(struct page *page, const struct deployment *deployment);
} of_deployments[] = {
    {"hotdesk_requests_total", "counter", "Requests and calls that have ended.", add_requests},
    {"hotdesk_request_errors_total", "counter", "Those that failed or got a 5xx.", add_errors},
    {"hotdesk_requests_waiting", "gauge", "Requests in the queue.", add_waiting},
    {"hotdesk_requests_running", "gauge", "Requests that a replica has started.", add_running},
    {"hotdesk_request_duration_seconds", "histogram", "Waiting and running together.", add_latency},
    {"hotdesk_request_queue_seconds", "histogram", "Waiting for a replica.", add_queue},
    {"hotdesk_cpu_seconds_total", "counter", "Replicas' CPU time while serving.", add_cpu},
    {"hotdesk_gpu_seconds_total", "counter", "Replicas' kernels, where the driver says.", add_gpu},
    {"hotdesk_batches_total", "counter", "Batches that have run.", add_batches},
    {"hotdesk_batched_requests_total", "counter", "Calls in those batches.", add_batched},
    {"hotdesk_replicas", "gauge", "Replicas in each state.", add_replicas},
    {"hotdesk_replicas_memory_bytes", "gauge", "Replicas' host memory, as PSS.", add_host_bytes},
    {"hotdesk_replicas_gpu_memory_bytes", "gauge", "Replicas' device memory.", add_gpu_bytes},
};

static void write_deployments(struct deployments *deployments, struct page *page)
{
    LIST_EACH (deployment, &deployments->all, struct deployment, link) {
        metering_refresh(deployment, uv_hrtime());
    }
    for (size_t i = 0; i < COUNT_OF(of_deployments); i++) {
        page->name = of_deployments[i].name;
        exposition_add_head(page->out, page->name, of_deployments[i].kind, of_deployments[i].help);
        LIST_EACH (deployment, &deployments->all, struct deployment, link) {
            if (!deployment_is_primary(deployment))
                continue;
            buffer_clear(&page->labels);
            exposition_add_label(&page->labels, "app", deployment->app->name);
            exposition_add_label(&page->labels, "deployment", deployment->spec->name);
            of_deployments[i].add(page, deployment);
        }
    }
    buffer_clear(&page->labels);
}

/* ---- Of a GPU. What is negative is unknown. ---- */

static double read_total(const struct gpu *gpu)
{
    return (double)gpu->total_bytes;
}

static double read_free(const struct gpu *gpu)
{
    return (double)gpu->free_bytes;
}

static double read_busy(const struct gpu *gpu)
{
    return gpu_load_of_all(&gpu->load);
}

static const struct {
    const char *name, *help;
    double (*read)(const struct gpu *gpu);
} of_gpus[] = {
    {"hotdesk_gpu_memory_bytes", "The device's memory.", read_total},
    {"hotdesk_gpu_memory_free_bytes", "What no program holds of it.", read_free},
    {"hotdesk_gpu_busy_ratio", "How much of the last second it ran a kernel.", read_busy},
};

static void write_gpus(const struct gpus *gpus, struct page *page)
{
    for (size_t i = 0; gpus->count && i < COUNT_OF(of_gpus); i++) {
        page->name = of_gpus[i].name;
        exposition_add_head(page->out, page->name, "gauge", of_gpus[i].help);
        for (const struct gpu *gpu = gpus->devices; gpu < gpus->devices + gpus->count; gpu++) {
            char number[16];
            snprintf(number, sizeof number, "%u", gpu->number);
            if (of_gpus[i].read(gpu) >= 0)
                add_labelled(page, "gpu", number, of_gpus[i].read(gpu));
        }
    }
}

void metrics_write(struct deployments *deployments, struct buffer *out)
{
    struct page page = {.out = out};

    write_deployments(deployments, &page);
    write_gpus(&deployments->loader->gpus, &page);
    page.name = "hotdesk_user_samples_dropped_total";
    exposition_add_head(out, page.name, "counter", "Of users' metrics: invalid, or over a limit.");
    add(&page, (double)deployments->user_metrics.dropped);
    buffer_fini(&page.labels);
    user_metrics_write(&deployments->user_metrics, BYTES(""), out);
}
