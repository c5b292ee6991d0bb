#include "machine/cores.h"

#include "machine/cgroup.h"
#include "machine/kernel_file.h"

#include <stdlib.h>
#include <uv.h>

static void lower_to_quota(const char *folder, void *context)
{
    char text[64], *rest;
    double *cores = context, quota = 0, period = 0;

    if (kernel_file_read(folder, "cpu.max", text, sizeof text)) {
        quota = strtod(text, &rest);
        period = strtod(rest, NULL);
    } else if (kernel_file_read(folder, "cpu.cfs_quota_us", text, sizeof text)) {
        quota = strtod(text, NULL);
        if (kernel_file_read(folder, "cpu.cfs_period_us", text, sizeof text))
            period = strtod(text, NULL);
    }
    if (quota > 0 && period > 0 && quota / period < *cores)
        *cores = quota / period;
}

double cores_available(void)
{
    double cores = uv_available_parallelism();
    cgroup_each("", "cpu", lower_to_quota, &cores);
    return cores;
}
