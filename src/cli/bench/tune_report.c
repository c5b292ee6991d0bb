#include "cli/bench/tune_report.h"

#include "base/units.h"
#include "cli/common/text_table.h"

/* Returns a trial's settings under the keys that hotdesk.yaml uses. */
static json_t *describe_settings(const struct tuning *tuning, const struct tuning_trial *trial)
{
    json_t *settings =
        json_pack("{si si}", "replicas", trial->replicas, "num_cpus", trial->threads);

    if (tuning->has_gpu && (!trial->on_gpu || trial->gpu_share > 0))
        json_object_set_new(settings, "num_gpus",
                            trial->gpu_share > 0 ? json_real(trial->gpu_share) : json_integer(0));
    if (trial->batches)
        json_object_set_new(settings, "auto_batch", json_true());
    return settings;
}

static void print_table(const struct tuning *tuning, const struct tuning_trial *best)
{
    struct text_table table =
        text_table_with((const char *[]){"DEVICE", "REPLICAS", "THREADS", "AUTO-BATCH",
                                         "REQUESTS/S", "P99", "ALONE", "BATCH", "", NULL});

    for (size_t i = 0; i < tuning->count; i++) {
        const struct tuning_trial *trial = &tuning->trials[i];
        text_table_add(&table, "%s", trial->on_gpu ? "GPU" : "CPU");
        text_table_add(&table, "%u", trial->replicas);
        text_table_add(&table, "%u", trial->threads);
        text_table_add(&table, "%s", trial->batches ? "on" : "off");
        if (trial->failure) {
            for (int blank = 0; blank < 4; blank++)
                text_table_add(&table, "-");
            text_table_add(&table, "%.*s",
                           BYTES_ARGS(bytes_before(bytes_from(trial->failure), '\n')));
            continue;
        }
        text_table_add(&table, "%.1f", trial->rate);
        text_table_add(&table, "%s", units_show_seconds(trial->p99_s).text);
        text_table_add(&table, "%s", units_show_seconds(trial->alone_s).text);
        text_table_add(&table, "%.1f", trial->batch_rows > 0 ? trial->batch_rows : 1);
        text_table_add(&table, "%s", trial == best ? "best" : "");
    }
    text_table_print(&table, stdout);
}

static void print_gpus_worth(const struct tuning *tuning, const struct tuning_trial *best)
{
    const struct tuning_trial *gpu = tuning_best_on(tuning, true);
    const struct tuning_trial *cpu = tuning_best_on(tuning, false);

    if (gpu && cpu)
        printf("\nThe GPU is %s for this request: it serves %.1f times what %u core%s alone, and "
               "one client waits %s against %s.\n",
               best == gpu ? "worth having" : "not worth having", gpu->rate / cpu->rate,
               tuning->cores, tuning->cores == 1 ? " does" : "s do",
               units_show_seconds(gpu->alone_s).text, units_show_seconds(cpu->alone_s).text);
    else if (gpu)
        puts("\nNo trial on the CPU gave a figure, so the GPU could not be compared with it.");
    else if (tuning->gpu_count && !tuning->has_gpu)
        puts("\nThe app asks for no GPU, so none was tried. To compare, give it num_gpus.");
}

void tune_report_print(const struct tuning *tuning)
{
    const struct tuning_trial *best = tuning_best(tuning);
    json_t *settings = describe_settings(tuning, best), *value;
    const char *key;

    print_table(tuning, best);
    if (tuning->is_out_of_time)
        puts("\nThe time ran out with more to try. --seconds gives it longer.");
    print_gpus_worth(tuning, best);
    puts("\nFor the best, paste these below the app's `target` in hotdesk.yaml:\n");
    json_object_foreach (settings, key, value) {
        printf("    %s: ", key);
        json_dumpf(value, stdout, JSON_ENCODE_ANY | JSON_REAL_PRECISION(6));
        putchar('\n');
    }
    if (best->batches)
        puts("\nauto_batch does not suit every handler. Read docs/batching.md first.");
    json_decref(settings);
}

json_t *tune_report_describe(const struct tuning *tuning)
{
    const struct tuning_trial *best = tuning_best(tuning);
    bool has_compared = tuning_best_on(tuning, true) && tuning_best_on(tuning, false);
    json_t *trials = json_array();

    for (size_t i = 0; i < tuning->count; i++) {
        const struct tuning_trial *trial = &tuning->trials[i];
        json_array_append_new(
            trials, json_pack("{ss so sf sf sf so?}", "device", trial->on_gpu ? "gpu" : "cpu",
                              "settings", describe_settings(tuning, trial), "requests_per_s",
                              trial->rate, "p99_s", trial->p99_s, "alone_s", trial->alone_s,
                              "failure", json_string(trial->failure)));
    }
    return json_pack("{so so so}", "best", describe_settings(tuning, best), "gpu_is_worth_having",
                     has_compared ? json_boolean(best->on_gpu) : json_null(), "trials", trials);
}
