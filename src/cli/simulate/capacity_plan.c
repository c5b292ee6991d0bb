#include "cli/simulate/capacity_plan.h"

#include "base/log.h"

#include <stdlib.h>

bool capacity_plan_meets_goal(const struct capacity_plan *plan, const struct capacity_plan_row *row)
{
    return !row->result.all.refused && row->result.all.p99_ns <= plan->goal_ns;
}

const struct capacity_plan_row *capacity_plan_chosen_row(const struct capacity_plan *plan)
{
    const struct capacity_plan_row *row = plan->rows;

    while (row + 1 < plan->rows + plan->row_count && !capacity_plan_meets_goal(plan, row))
        row++;
    return row;
}

bool capacity_plan_run(struct capacity_plan *plan, unsigned low, unsigned high, bool is_search)
{
    struct replay_setup setup = plan->setup;
    char *error = NULL;

    for (setup.gpus = low; setup.gpus <= high; setup.gpus++) {
        struct capacity_plan_row *row = &plan->rows[plan->row_count];

        free(error);
        if ((error = replay_run(plan->trace, &setup, &row->result)))
            continue;
        row->gpus = setup.gpus;
        plan->row_count++;
        if (is_search && (capacity_plan_meets_goal(plan, row) || !row->result.was_full))
            break;
    }
    if (!plan->row_count)
        log_error("%s", error);
    free(error);
    return plan->row_count;
}

void capacity_plan_fini(struct capacity_plan *plan)
{
    for (size_t i = 0; i < plan->row_count; i++)
        replay_result_fini(&plan->rows[i].result);
}
