#include "cli/status/memory_table.h"

#include "base/units.h"
#include "cli/common/field.h"
#include "cli/common/output.h"
#include "cli/common/text_table.h"

static const struct {
    const char *heading, *key;
} columns[] = {{"LIBRARIES", "libraries_bytes"},
               {"MAPPED WEIGHTS", "weights_bytes"},
               {"  HEAP", "heap_bytes"},
               {"HOST IN ALL", "host_bytes"},
               {"   GPU", "gpu_bytes"}};

static struct units_text show(json_int_t bytes)
{
    return units_show_bytes((uint64_t)bytes);
}

/* ---- The table ---- */

/* Every figure is in MiB and right-aligned, so that the large ones stand out. */
static void add_figures(struct text_table *table, json_t *row)
{
    for (size_t i = 0; i < COUNT_OF(columns); i++) {
        int width = (int)strlen(columns[i].heading);
        json_int_t bytes = field_integer(row, columns[i].key);
        if (bytes >= (json_int_t)MIB(1))
            text_table_add(table, "%*.0f", width, (double)bytes / (double)MIB(1));
        else
            text_table_add(table, "%*s", width, bytes ? "<1" : "-");
    }
}

static void add_replica(struct text_table *table, json_t *row)
{
    size_t children = field_count(row, "pids") - 1;
    struct buffer *label =
        text_table_add(table, "  replica%s", units_plural(field_count(row, "numbers")));

    FIELD_EACH (number, row, "numbers")
        buffer_add_format(label, "%s %lld", number_index ? "," : "", json_integer_value(number));
    if (children)
        buffer_add_format(label, " and %zu %s", children, children > 1 ? "children" : "child");
    if (!field_is(row, "state", "awake"))
        buffer_add_format(label, " (%s)", field_text(row, "state", ""));
    add_figures(table, row);
}

static void add_deployment(struct text_table *table, json_t *deployment)
{
    text_table_add(table, "%s/%s, %s", field_text(deployment, "app", ""),
                   field_text(deployment, "name", ""),
                   field_count(deployment, "replicas") ? "shared" : "no replica");
    add_figures(table, json_object_get(deployment, "shared"));
    FIELD_EACH (row, deployment, "replicas")
        add_replica(table, row);
}

static void add_template(struct text_table *table, json_t *row)
{
    json_t *served = json_object_get(row, "deployments");
    const char *first = json_string_value(json_array_get(served, 0));

    if (json_array_size(served) > 1)
        text_table_add(table, "template of %s and %zu more", first, json_array_size(served) - 1);
    else
        text_table_add(table, "template of %s", first);
    add_figures(table, row);
}

static void print_rows(json_t *report)
{
    struct text_table table = {.columns = 1 + COUNT_OF(columns)};
    json_t *other = json_object_get(report, "other");

    text_table_add(&table, "MiB");
    for (size_t i = 0; i < COUNT_OF(columns); i++)
        text_table_add(&table, "%s", columns[i].heading);
    FIELD_EACH (each, report, "deployments")
        add_deployment(&table, each);
    FIELD_EACH (each, report, "templates")
        add_template(&table, each);
    if (field_count(other, "pids")) {
        text_table_add(&table, "other processes (%zu)", field_count(other, "pids"));
        add_figures(&table, other);
    }
    text_table_add(&table, "hotdesk itself");
    add_figures(&table, json_object_get(report, "hotdesk"));
    text_table_add(&table, "total");
    add_figures(&table, json_object_get(report, "total"));
    text_table_print(&table, stdout);
}

/* ---- The notes below the table ---- */

static const char *explain_source(const char *source)
{
    if (!strcmp(source, "setting"))
        return "set by --memory or hotdesk.yaml";
    return strcmp(source, "cgroup") ? "from the machine's available memory"
                                    : "from the cgroup's limit";
}

static void print_budget(json_t *report)
{
    json_int_t used = field_integer(json_object_get(report, "total"), "host_bytes");
    json_t *budget = json_object_get(report, "budget");
    json_int_t bytes = field_integer(budget, "bytes");

    printf("\nHost memory: %s", show(used).text);
    if (json_is_object(budget))
        printf(" of a budget of %s, %s", show(bytes).text,
               explain_source(field_text(budget, "source", "")));
    puts(".");
    if (field_count(report, "unreadable_pids"))
        printf("That leaves out processes that may not be read (%zu). --json lists them.\n",
               field_count(report, "unreadable_pids"));
}

/* Prints the mean cost of the awake replicas. A starting one holds less, and a parked one more. */
static void print_cost(json_t *deployment)
{
    const char *fork_blocker = field_text(deployment, "not_forked_because", NULL);
    json_int_t replicas = 0, processes = 0, host = 0, gpu = 0, rss = 0;

    FIELD_EACH (row, deployment, "replicas") {
        if (!field_is(row, "state", "awake"))
            continue;
        processes++;
        replicas += (json_int_t)field_count(row, "numbers");
        host += field_integer(row, "host_bytes");
        gpu += field_integer(row, "gpu_bytes");
        rss += field_integer(row, "rss_bytes");
    }
    if (!replicas || !processes)
        return;

    printf("\nEach replica of %s/%s costs %s of host memory", field_text(deployment, "app", ""),
           field_text(deployment, "name", ""), show(host / replicas).text);
    if (gpu)
        printf(" and %s of GPU memory", show(gpu / replicas).text);
    printf(".\n  top shows %s for each process, because it counts shared pages in every one.\n",
           show(rss / processes).text);
    if (gpu)
        puts("  CUDA keeps a context and its kernels in the host memory of each process.");
    if (gpu && replicas > 1 && replicas == processes)
        puts("  With --replicas-per-process, replicas share a process and pay for that once.");
    if (fork_blocker)
        printf("  Each pays for its own imports, because %s.\n", output_escape(fork_blocker));
}

void memory_table_print(json_t *report)
{
    print_rows(report);
    print_budget(report);
    FIELD_EACH (deployment, report, "deployments")
        print_cost(deployment);
}
