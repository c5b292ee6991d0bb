#include "cli/common/target.h"

#include "base/alloc.h"
#include "base/bytes.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/common/script.h"

#include <stdlib.h>
#include <string.h>

static const char targets[] =
    "TARGET is one of:\n"
    "  module:attribute   a Ray Serve app or builder, a BentoML service, or an ASGI app\n"
    "  config.yaml        a Serve config, a RayService, a bentofile or a BentoML config\n"
    "  script.py [...]    a Ray Serve script, with its arguments; or -m MODULE, as in -m pytest\n"
    "                     (for run, check and deploy)\n"
    "  a folder           with a handler.py, a model, or a BentoML service\n"
    "  hf:OWNER/MODEL     a model on the Hugging Face Hub, with no code\n"
    "  name:version       a built bento\n"
    "  hotdesk.yaml       several of these on one machine, with hotdesk's own settings\n"
    "key=value pairs are the arguments of a Serve builder, a BentoML service or a model. Flags\n"
    "beat hotdesk.yaml, which beats the framework's file, which beats the code.";

static void read_operands(struct settings *settings, const struct usage *usage, int count,
                          char **words)
{
    if (count == 0)
        flags_refuse(usage, "say what to %s, as in `hotdesk %s main:app`", usage->command,
                     usage->command);
    settings->target = words[0];
    settings->arguments = json_object();
    for (int i = 1; i < count; i++) {
        const char *equals = strchr(words[i], '=');
        if (!equals || equals == words[i] ||
            json_object_setn_new(settings->arguments, words[i], (size_t)(equals - words[i]),
                                 json_string(equals + 1)))
            flags_refuse(usage, "only key=value can follow the target, not \"%s\"", words[i]);
    }

    settings->python = getenv("_HOTDESK_PYTHON");
    if (!settings->python) {
        log_error("this program is started by the `hotdesk` command. Use that instead");
        exit(EXIT_USAGE);
    }
}

/* What people bring along from `uvicorn` and `serve run`. */
static void refuse_foreign_flag(const struct usage *usage, struct bytes name)
{
    static const char *const remedies[][2] = {
        {"--workers", "Use --replicas"},
        {"--reload-dir", "Leave it out: --reload watches every folder that your modules are in"},
        {"--factory", "Leave it out: a factory is recognised by itself"},
        {"--proxy-headers", "Leave it out: they count if they come from FORWARDED_ALLOW_IPS"},
        {"--forwarded-allow-ips", "Set FORWARDED_ALLOW_IPS in the environment"},
        {"--api-key", "Put the key in a file, where `ps` cannot show it, and give --api-key-file"},
        {"--env-file", "Set the variables in the environment, or under `env` in a hotdesk.yaml"},
        {"--working-dir", "Use --app-dir, or working_dir in a Serve config file"},
        {"--runtime-env", "Put the runtime_env in a Serve config file"},
        {"--runtime-env-json", "Put the runtime_env in a Serve config file"},
    };

    if (!strncmp(name.data, "--ssl", strlen("--ssl")) ||
        !strncmp(name.data, "--tls", strlen("--tls")))
        flags_refuse(usage,
                     "TLS is not supported. Remove %.*s. End TLS in HAProxy, whose config `hotdesk "
                     "balancer --certificate` prints (docs/security.md#tls)",
                     BYTES_ARGS(name));
    for (size_t i = 0; i < COUNT_OF(remedies); i++)
        if (bytes_equal(name, bytes_from(remedies[i][0])))
            flags_refuse(usage, "there is no flag %s. %s", remedies[i][0], remedies[i][1]);
}

/* What holds for a whole server cannot be deployed. A heading of only such flags is named too. */
static bool is_the_servers(struct bytes name)
{
    static const char *const names[] = {
        "Where it listens", "--host",         "--port",
        "--admin-host",     "--admin-port",   "--agent-port",
        "What it may use",  "--cpus",         "--memory",
        "--no-gpu",         "--no-fork",      "--max-body-size",
        "--log-format",     "--api-key-file", "--allowed-origins",
    };

    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (bytes_equal(name, bytes_from(names[i])))
            return true;
    return false;
}

static void keep_only_deployable(struct usage *usage, struct flag *flags, size_t shared_count,
                                 int count, char **words)
{
    size_t kept = 0;

    for (size_t i = 0; i < usage->flag_count; i++)
        if (i >= shared_count ||
            !is_the_servers(bytes_from(flags[i].name ? flags[i].name : flags[i].help)))
            flags[kept++] = flags[i];
    usage->flag_count = kept;
    for (int i = 0; i < count && strcmp(words[i], "--") != 0; i++) {
        struct bytes name = bytes_before(bytes_from(words[i]), '=');
        if (words[i][0] == '-' && is_the_servers(name) && !bytes_equal(name, BYTES("--port")))
            flags_refuse(usage, "%.*s cannot change while a server runs. Give it to `hotdesk run`",
                         BYTES_ARGS(name));
    }
}

/* Returns the flags of every such command and then `extras`, for the caller to free. */
static struct flag *list_flags(struct settings *settings, const struct flag *extras,
                               size_t extra_count, size_t *flag_count)
{
    /* clang-format off */
    const struct flag shared[] = {
        {FLAG_HEADING, .help = "Where it listens"},
        {FLAG_TEXT, "--host", "ADDRESS", &settings->host,
         "127.0.0.1, unless a config file says otherwise"},
        {FLAG_INTEGER, "--port", "N", &settings->port,
         "8000; BentoML 3000, Hugging Face 5000; 0 picks a free one", 0, 65535},
        {FLAG_TEXT, "--admin-host", "ADDRESS", &settings->admin_host,
         "for /status, /explain and /metrics (127.0.0.1)"},
        {FLAG_INTEGER, "--admin-port", "N", &settings->admin_port,
         "8265, or a free one if that is taken", 0, 65535},
        {FLAG_INTEGER, "--agent-port", "N", &settings->agent_port,
         "answer HAProxy's agent check here, on --host (0: nowhere)", 0, 65535},
        {FLAG_TEXT, "--api-key-file", "FILE", &settings->api_key_file,
         "answer 401 unless a request has a key from this file"},
        {FLAG_TEXT, "--allowed-origins", "URL,...", &settings->allowed_origins,
         "web pages that may call a handler or a model on loopback"},

        {FLAG_HEADING, .help = "What it runs"},
        {FLAG_TEXT, "--app-dir", "FOLDER", &settings->app_dir,
         "where to look for modules first (.)"},
        {FLAG_TEXT, "--name", "NAME", &settings->name,
         "the app's name"},
        {FLAG_TEXT, "--route-prefix", "PATH", &settings->route_prefix,
         "serve the app below this path (/)"},

        {FLAG_HEADING, .help = "What it may use"},
        {FLAG_NUMBER, "--cpus", "N", &settings->cpus,
         "cores to share out (all that this process may use)", 0.01, 1e5},
        {FLAG_SIZE, "--memory", "SIZE", &settings->memory_bytes,
         "host memory (the cgroup's limit, or what is available)", 1e6},
        {FLAG_SWITCH, "--no-gpu", NULL, &settings->no_gpu,
         "hide every GPU, and run apps that ask for one on the CPU"},

        {FLAG_HEADING, .help = "Replicas, for every deployment"},
        {FLAG_INTEGER, "--replicas", "N", &settings->replicas,
         "run exactly this many"},
        {FLAG_INTEGER, "--max-replicas", "N", &settings->max_replicas,
         "let whatever scales have this many, and lower a fixed count to it"},
        {FLAG_INTEGER, "--replicas-per-process", "N", &settings->replicas_per_process,
         "run this many as threads of one process (1)"},
        {FLAG_NUMBER, "--num-cpus", "N", &settings->num_cpus,
         "cores for each, which size its thread pools"},
        {FLAG_NUMBER, "--num-gpus", "N", &settings->num_gpus,
         "GPUs for each, such as 0.5, unless its deployment has none"},
        {FLAG_SIZE, "--max-memory", "SIZE", &settings->max_memory_bytes,
         "replace a replica that has grown past this", 1e6},
        {FLAG_INTEGER, "--max-requests", "N", &settings->max_requests,
         "replace a replica after this many requests"},
        {FLAG_NUMBER, "--hang-timeout", "SECONDS", &settings->hang_timeout_s,
         "replace a replica that is stuck for this long (3600)"},
        {FLAG_SWITCH, "--no-fork", NULL, &settings->no_fork,
         "start each replica as a fresh process"},
        {FLAG_SWITCH, "--share-weights", NULL, &settings->share_weights,
         "run the constructor once, and fork replicas after it"},

        {FLAG_HEADING, .help = "Requests, for every deployment"},
        {FLAG_INTEGER, "--max-ongoing-requests", "N", &settings->max_ongoing_requests,
         "how many one replica runs at once"},
        {FLAG_SWITCH, "--auto-batch", NULL, &settings->auto_batch,
         "merge concurrent calls of a transformers model into batches"},
        {FLAG_INTEGER, "--max-queued-requests", "N", &settings->max_queued_requests,
         "answer 503 when this many are waiting (what the server can hold)"},
        {FLAG_NUMBER, "--request-timeout", "SECONDS", &settings->request_timeout_s,
         "answer 408 after this long (no limit)"},
        {FLAG_INTEGER, "--retries", "0|1", &settings->retries,
         "1 repeats any request whose replica dies, not only a GET"},
        {FLAG_NUMBER, "--drain-timeout", "SECONDS", &settings->drain_timeout_s,
         "how long work gets at a stop (30; Serve 20); if given, streams too"},
        {FLAG_SIZE, "--max-body-size", "SIZE", &settings->body_bytes_max,
         "answer 413 to a larger body (1GiB)"},

        {FLAG_HEADING, .help = "Output"},
        {FLAG_SWITCH, "--no-access-log", NULL, &settings->no_access_log,
         "do not print a line for each request"},
        {FLAG_TEXT, "--log-format", "text|json", &settings->log_format,
         "of the server's lines, the access log, and your Python code's"},
    };
    /* clang-format on */
    *flag_count = COUNT_OF(shared) + extra_count;
    struct flag *flags = alloc_zeroed(*flag_count, sizeof *flags);

    for (size_t i = 0; i < *flag_count; i++) {
        flags[i] = i < COUNT_OF(shared) ? shared[i] : extras[i - COUNT_OF(shared)];
        settings_find_range(settings, flags[i].to, &flags[i].low, &flags[i].high);
    }
    return flags;
}

void target_parse(struct settings *settings, const char *command, const char *about,
                  const struct flag *extras, size_t extra_count, int count, char **words)
{
    size_t flag_count;
    struct flag *flags = list_flags(settings, extras, extra_count, &flag_count);
    char *text = alloc_format("%s\n\n%s", about, targets);
    struct usage usage = {command,    "TARGET [key=value ...]", text, flags,
                          flag_count, refuse_foreign_flag};

    if (!strcmp(command, "deploy"))
        keep_only_deployable(&usage, flags, flag_count - extra_count, count, words);
    script_run_if_target(&usage, count, words);
    read_operands(settings, &usage, flags_parse(&usage, count, words), words);
    const char *format = settings->log_format;
    if (format && strcmp(format, "text") != 0 && strcmp(format, "json") != 0)
        flags_refuse(&usage, "--log-format takes text or json, not \"%s\"", format);
    free(text);
    free(flags);
}
