/* Writes Prometheus's text format, version 0.0.4. */
#pragma once

#include "base/buffer.h"

#define EXPOSITION_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* Returns whether `name` is valid for a label, or with `colons` for a metric. */
bool exposition_is_name(const char *name, bool colons);

/* Appends name="value" to a list of labels, which has no braces. */
void exposition_add_label(struct buffer *labels, const char *name, const char *value);

/* Adds a metric's HELP and TYPE lines. All its values must follow, before the next metric's. */
void exposition_add_head(struct buffer *out, const char *name, const char *kind, const char *help);
void exposition_add_value(struct buffer *out, const char *name, struct bytes labels, double value);

/* Add each of a histogram's buckets, lowest first, then end it. `count` is cumulative. */
void exposition_add_bucket(struct buffer *out, const char *name, struct bytes labels, double bound,
                           double count);
void exposition_end_histogram(struct buffer *out, const char *name, struct bytes labels,
                              double count, double sum);
