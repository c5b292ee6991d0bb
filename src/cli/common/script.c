#include "cli/common/script.h"

#include "base/alloc.h"
#include "base/bytes.h"
#include "base/log.h"
#include "base/units.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#define PYTHON_MAIN                                                                                \
    "import sys; sys.path[:] = filter(None, sys.path); "                                           \
    "from hotdesk._script_main import main; main()"

/* Returns false for flags that a script cannot use: it names and routes its apps, and runs once. */
static bool suits_a_script(const char *word)
{
    static const char *const unsuited[] = {"--name", "--route-prefix", "--reload"};

    for (size_t i = 0; i < COUNT_OF(unsuited); i++)
        if (bytes_equal(bytes_before(bytes_from(word), '='), bytes_from(unsuited[i])))
            return false;
    return true;
}

/* Returns how many words a flag takes, itself included, or 0 if it is not one of ours. */
static int span_of(const struct usage *usage, const char *word)
{
    struct bytes name = bytes_before(bytes_from(word), '=');

    for (const struct flag *flag = usage->flags; flag < usage->flags + usage->flag_count; flag++)
        if (flag->name && bytes_equal(name, bytes_from(flag->name)))
            return flag->kind == FLAG_SWITCH || word[name.size] ? 1 : 2;
    return 0;
}

void script_run_if_target(const struct usage *usage, int count, char **words)
{
    /* Which files are scripts depends on the frameworks, so the Python entry point decides. */
    const char *script = getenv("_HOTDESK_SCRIPT");
    int at = 0;

    while (at < count && span_of(usage, words[at]))
        at += span_of(usage, words[at]);
    if (!script || at >= count || strcmp(words[at], script) != 0)
        return;
    if (!strcmp(script, "-m") && (at + 1 == count || words[at + 1][0] == '-'))
        flags_refuse(usage, "-m needs a module, as in `hotdesk %s -m pytest`", usage->command);

    /* Python gets the command, our flags, "--", and what would follow `python`. */
    char *python = getenv("_HOTDESK_PYTHON");
    char *head[] = {python ? python : "", "-c", PYTHON_MAIN, (char *)usage->command};
    char **argv = (char **)alloc_zeroed(COUNT_OF(head) + (size_t)count + 2, sizeof *argv);
    char **flags = argv + COUNT_OF(head);
    int flag_count = 0, program_count = 0; /* The script's arguments move to `words`' front. */
    bool has_flags_ended = false;

    for (int i = 0; i < count;) {
        int span = has_flags_ended ? 0 : span_of(usage, words[i]);
        if (i < at && !suits_a_script(words[i]))
            flags_refuse(usage, "%s does not go with a script. Leave it out", words[i]);
        if (span && suits_a_script(words[i])) {
            for (; span && i < count; span--)
                flags[flag_count++] = words[i++];
        } else if (!has_flags_ended && !strcmp(words[i], "--")) {
            has_flags_ended = true;
            i++;
        } else {
            words[program_count++] = words[i++];
        }
    }
    flags_parse(usage, flag_count, flags);
    memcpy((void *)argv, (void *)head, sizeof head);
    flags[flag_count++] = "--";
    memcpy((void *)(flags + flag_count), (void *)words, (size_t)program_count * sizeof *words);
    /* NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): it is the user's own Python. */
    execv(argv[0], argv);
    log_error("cannot start %s: %s", argv[0], strerror(errno));
    exit(EXIT_FAILURE);
}

void script_follow_parent(void)
{
    const char *parent = getenv("_HOTDESK_PARENT");

    if (!parent)
        return;
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != strtol(parent, NULL, 10))
        exit(EXIT_FAILURE);
    unsetenv("_HOTDESK_PARENT");
}
