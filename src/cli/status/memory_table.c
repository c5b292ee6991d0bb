#include "cli/status/memory_table.h"

#include "base/buffer.h"
#include "base/units.h"
#include "cli/common/field.h"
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

static size_t count(json_t *object, const char *key)
{
    return json_array_size(json_object_get(object, key));
}

/* ---- The table ---- */

/* One unit throughout, aligned to the right, so that the large figures stand out. */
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
    const char *state = field_text(row, "state", "");
    size_t index, children = count(row, "pids") - 1;
    struct buffer label = {0};
    json_t *number;

    json_array_foreach (json_object_get(row, "numbers"), index, number)
        buffer_add_format(&label, "%s%lld", index ? ", " : "", json_integer_value(number));
    if (children)
        buffer_add_format(&label, " and %zu %s", children, children > 1 ? "children" : "child");
    if (strcmp(state, "awake") != 0)
        buffer_add_format(&label, " (%s)", state);
    text_table_add(table, "  replica%s %.*s", count(row, "numbers") > 1 ? "s" : "",
                   BYTES_ARGS(buffer_bytes(&label)));
    add_figures(table, row);
    buffer_fini(&label);
}

static void add_deployment(struct text_table *table, json_t *deployment)
{
    json_t *row;
    size_t index;

    text_table_add(table, "%s/%s, %s", field_text(deployment, "app", ""),
                   field_text(deployment, "name", ""),
                   count(deployment, "replicas") ? "shared" : "no replica");
    add_figures(table, json_object_get(deployment, "shared"));
    json_array_foreach (json_object_get(deployment, "replicas"), index, row)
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
    json_t *each, *other = json_object_get(report, "other");
    size_t index;

    text_table_add(&table, "MiB");
    for (size_t i = 0; i < COUNT_OF(columns); i++)
        text_table_add(&table, "%s", columns[i].heading);
    json_array_foreach (json_object_get(report, "deployments"), index, each)
        add_deployment(&table, each);
    json_array_foreach (json_object_get(report, "templates"), index, each)
        add_template(&table, each);
    if (count(other, "pids")) {
        text_table_add(&table, "other processes (%zu)", count(other, "pids"));
        add_figures(&table, other);
    }
    text_table_add(&table, "hotdesk itself");
    add_figures(&table, json_object_get(report, "hotdesk"));
    text_table_add(&table, "total");
    add_figures(&table, json_object_get(report, "total"));
    text_table_print(&table, stdout);
}

/* ---- What it means ---- */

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
    if (count(report, "unreadable_pids"))
        printf("That leaves out processes that may not be read (%zu). --json lists them.\n",
               count(report, "unreadable_pids"));
}

/* Only awake replicas count: one that is starting has less, and one that is parked has more. */
static void print_cost(json_t *deployment)
{
    const char *obstacle = field_text(deployment, "not_forked_because", NULL);
    json_int_t replicas = 0, processes = 0, host = 0, gpu = 0, rss = 0;
    json_t *row;
    size_t index;

    json_array_foreach (json_object_get(deployment, "replicas"), index, row) {
        if (strcmp(field_text(row, "state", ""), "awake") != 0)
            continue;
        processes++;
        replicas += (json_int_t)count(row, "numbers");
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
    if (obstacle) {
        struct buffer escaped = {0};
        buffer_add_escaped(&escaped, bytes_from(obstacle));
        printf("  Each pays for its own imports, because %.*s.\n",
               BYTES_ARGS(buffer_bytes(&escaped)));
        buffer_fini(&escaped);
    }
}

void memory_table_print(json_t *report)
{
    json_t *deployment;
    size_t index;

    print_rows(report);
    print_budget(report);
    json_array_foreach (json_object_get(report, "deployments"), index, deployment)
        print_cost(deployment);
}
