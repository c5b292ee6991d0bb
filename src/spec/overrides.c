#include "spec/overrides.h"

#include "base/alloc.h"
#include "base/buffer.h"
#include "base/edit_distance.h"
#include "base/log.h"

static const char *text_at(const struct spec_app *app, size_t index, const char *key)
{
    return json_string_value(json_object_get(json_array_get(app->overrides, index), key));
}

void overrides_read(struct fields from, struct spec_app *app)
{
    json_t *values = settings_defaults(false), *item;
    size_t index;

    app->overrides = fields_list(from, "overrides", 0, SIZE_MAX);
    json_array_foreach (app->overrides, index, item) {
        struct fields override = fields_of(from, item);
        fields_text(override, "place", SIZE_MAX);
        fields_text_or_null(override, "deployment", SPEC_NAME_BYTES_MAX);
        settings_merge(values, fields_at(override, "settings"));
    }
    json_decref(values);
}

json_t *overrides_at(const struct spec_app *app, size_t index, const char *deployment)
{
    const char *name = text_at(app, index, "deployment");
    bool applies = !name || !strcmp(name, deployment);

    return applies ? json_object_get(json_array_get(app->overrides, index), "settings") : NULL;
}

json_t *overrides_for(const struct spec_app *app, const char *deployment)
{
    json_t *merged = json_object();

    for (size_t i = 0; i < json_array_size(app->overrides); i++)
        json_object_update(merged, overrides_at(app, i, deployment));
    return merged;
}

static void check_name(struct fields from, const struct spec_app *app, const char *name,
                       const char *place)
{
    size_t fewest = strlen(name) / 3 + 2;
    const char *nearest = NULL;
    struct buffer all = {0};

    for (size_t i = 0; i < app->deployment_count; i++) {
        size_t edits = edit_distance(bytes_from(name), bytes_from(app->deployments[i].name));
        buffer_add_format(&all, "%s%s", i ? ", " : "", app->deployments[i].name);
        if (edits < fewest) {
            nearest = app->deployments[i].name;
            fewest = edits;
        }
    }
    if (!nearest)
        fields_fail(from, alloc_format("%s: this app has no deployment '%s'. It has %.*s", place,
                                       name, BYTES_ARGS(buffer_bytes(&all))));
    else if (fewest)
        fields_fail(from, alloc_format("%s: this app has no deployment '%s'. Did you mean '%s'?",
                                       place, name, nearest));
    buffer_fini(&all);
}

void overrides_check_names(struct fields from, const struct spec_app *app)
{
    for (size_t i = 0; i < json_array_size(app->overrides) && !*from.error; i++)
        if (text_at(app, i, "deployment"))
            check_name(from, app, text_at(app, i, "deployment"), text_at(app, i, "place"));
}

void overrides_warn_ignored(const struct spec_app *app, const char *deployment, const char *key,
                            const char *why)
{
    for (size_t i = json_array_size(app->overrides); i-- > 0;) {
        if (json_object_get(overrides_at(app, i, deployment), key)) {
            log_warning("%s: ignoring %s for %s. %s", text_at(app, i, "place"), key, deployment,
                        why);
            return;
        }
    }
}
