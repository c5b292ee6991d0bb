/* Prometheus's text format, version 0.0.4. */
#pragma once

#include "base/buffer.h"

#define EXPOSITION_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* Whether it may name a label, or with `colons` a metric. */
bool exposition_is_name(const char *name, bool colons);

/* Adds one to a list of labels, which has no braces. */
void exposition_add_label(struct buffer *labels, const char *name, const char *value);

/* Every sample of a metric must follow its head, before any other metric's. */
void exposition_add_head(struct buffer *out, const char *name, const char *kind, const char *help);
void exposition_add_value(struct buffer *out, const char *name, struct bytes labels, double value);

/* A histogram's series is its buckets, from the lowest, and then its end. `count` is cumulative. */
void exposition_add_bucket(struct buffer *out, const char *name, struct bytes labels, double bound,
                           double count);
void exposition_end_histogram(struct buffer *out, const char *name, struct bytes labels,
                              double count, double sum);
