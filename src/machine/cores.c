#include "machine/cores.h"

#include "machine/kernel_file.h"

#include <stdlib.h>
#include <uv.h>

static void lower_to_quota(const char *folder, void *context)
{
    char text[64], *rest;
    double *cores = context, quota = 0, period = 0;

    if (kernel_file_read(text, sizeof text, "%s/cpu.max", folder)) {
        quota = strtod(text, &rest);
        period = strtod(rest, NULL);
    } else if (kernel_file_read(text, sizeof text, "%s/cpu.cfs_quota_us", folder)) {
        quota = strtod(text, NULL);
        kernel_file_read(text, sizeof text, "%s/cpu.cfs_period_us", folder);
        period = strtod(text, NULL);
    }
    if (quota > 0 && period > 0 && quota / period < *cores)
        *cores = quota / period;
}

double cores_available(void)
{
    double cores = uv_available_parallelism();
    kernel_file_each_cgroup("", "cpu", lower_to_quota, &cores);
    return cores;
}
