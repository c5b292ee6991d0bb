#include "cli/simulate/capacity_plan.h"

#include "base/log.h"

#include <stdlib.h>

bool capacity_plan_meets_goal(const struct sizing *sizing, const struct capacity_plan_row *row)
{
    return !row->result.all.refused && row->result.all.p99_ns <= sizing->goal_ns;
}

const struct capacity_plan_row *capacity_plan_chosen_row(const struct sizing *sizing)
{
    const struct capacity_plan_row *row = sizing->rows;

    while (row + 1 < sizing->rows + sizing->row_count && !capacity_plan_meets_goal(sizing, row))
        row++;
    return row;
}

bool capacity_plan_run(struct sizing *sizing, unsigned low, unsigned high, bool is_search)
{
    struct replay_setup setup = sizing->setup;
    char *misfit = NULL;

    for (setup.gpus = low; setup.gpus <= high; setup.gpus++) {
        struct capacity_plan_row *row = &sizing->rows[sizing->row_count];

        free(misfit);
        if ((misfit = replay_run(sizing->trace, &setup, &row->result)))
            continue;
        row->gpus = setup.gpus;
        sizing->row_count++;
        if (is_search && (capacity_plan_meets_goal(sizing, row) || !row->result.was_full))
            break;
    }
    if (!sizing->row_count)
        log_error("%s", misfit);
    free(misfit);
    return sizing->row_count;
}

void capacity_plan_fini(struct sizing *sizing)
{
    for (size_t i = 0; i < sizing->row_count; i++)
        replay_result_fini(&sizing->rows[i].result);
}
