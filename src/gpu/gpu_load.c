#include "gpu/gpu_load.h"

#include "gpu/driver_helper.h"

#include <stdbool.h>

void gpu_load_read(struct gpu_load *load, json_t *report, uint64_t now_ns)
{
    json_decref(load->report);
    *load = (struct gpu_load){json_incref(report), now_ns};
}

void gpu_load_fini(struct gpu_load *load)
{
    json_decref(load->report);
    load->report = NULL;
}

double gpu_load_of_all(const struct gpu_load *load)
{
    json_t *percent = json_object_get(load->report, "busy");
    return percent ? json_number_value(percent) / 100 : -1;
}

double gpu_load_of(const struct gpu_load *load, pid_t pid)
{
    double own = 0, unmapped = 0;
    bool is_listed = false;
    size_t index;
    json_t *row;

    if (!json_is_true(json_object_get(load->report, "has_load_by_pid")))
        return -1;
    json_array_foreach (json_object_get(load->report, "processes"), index, row) {
        json_int_t group = json_integer_value(json_array_get(row, DRIVER_ROW_GROUP));
        double share = json_number_value(json_array_get(row, DRIVER_ROW_BUSY)) / 100;
        if (!group) {
            unmapped += share;
        } else if (group == pid || json_integer_value(json_array_get(row, DRIVER_ROW_PID)) == pid) {
            is_listed = true;
            own += share;
        }
    }
    /* In a container, the driver may list the process under its host pid, which we cannot map. */
    return is_listed || unmapped == 0 ? own : -1;
}
