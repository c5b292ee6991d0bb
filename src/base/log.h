/* hotdesk's own log, on standard error.
 *
 * Control characters other than newline and tab are replaced, since messages quote users' text. */
#pragma once

#include "base/buffer.h"

enum log_level { LOG_INFO, LOG_WARNING, LOG_ERROR };

/* Sends later lines to `writer`, so that the server never blocks on its log. NULL undoes that. */
void log_redirect(void (*writer)(struct bytes line));

/* Makes each line a JSON object. Call it before there is a second thread. */
void log_use_json(void);
bool log_is_json(void);

/* Adds the time, such as 2026-01-31T09:30:00.250Z. */
void log_add_time(struct buffer *out);

/* Formats one line of the log into `out`. Any thread may call this. */
void log_add_line(struct buffer *out, enum log_level level, const char *message);

/* Copies each later message, other than errors, to `tap`. NULL stops the copying. */
void log_tap(void (*tap)(void *context, const char *message), void *context);

void log_write(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_info(...) log_write(LOG_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_ERROR, __VA_ARGS__)
