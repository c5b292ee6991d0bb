/* Reads one deployment of an app's description, and applies the user's settings to it. */
#pragma once

#include "spec/spec.h"

/* Reads a template. `file` is what hotdesk.yaml sets for its deployment. */
void spec_read_template(struct fields from, struct spec_template *template, struct spec_app *app,
                        json_t *file, json_t *flags);

void spec_read_deployment(struct fields from, struct spec_deployment *deployment,
                          struct spec_app *app, json_t *flags);

/* Reads the reply under `key`. If there is none, it has this status and body. */
struct spec_reply spec_read_reply(struct fields from, const char *key, int status,
                                  const char *body);
