/* What hotdesk.yaml sets for the deployments of one app: `spec_app.overrides`.
 *
 * That is an array of {"deployment": a name or null for all, "place": "file:line", "settings"}.
 * A later item beats an earlier one. Only overrides_read() distrusts it. */
#pragma once

#include "spec/spec.h"

/* Checks the overrides in an app's part of the manifest, and gives them to `app`. */
void overrides_read(struct fields from, struct spec_app *app);

/* Returns the settings of the item at `index`, or NULL if that is for another deployment. */
json_t *overrides_at(const struct spec_app *app, size_t index, const char *deployment);

/* Returns a new object with all that the file sets for a deployment. */
json_t *overrides_for(const struct spec_app *app, const char *deployment);

/* Fails if an item names a deployment that the app does not have. */
void overrides_check_names(struct fields from, const struct spec_app *app);

/* Logs that the file's `key` has no effect on a deployment, if the file sets it. */
void overrides_warn_ignored(const struct spec_app *app, const char *deployment, const char *key,
                            const char *why);
