/* What hotdesk has to say, on standard error. Between log_start() and log_stop() it never blocks.
 *
 * Control characters other than newline and tab are replaced, since messages quote users' text. */
#pragma once

#include <stdbool.h>

struct buffer;

enum log_level { LOG_INFO, LOG_WARNING, LOG_ERROR };

void log_start(void);
void log_stop(void);

/* Makes each line a JSON object. Call it before there is a second thread. */
void log_use_json(void);
bool log_is_json(void);

/* Adds a line as the log would write it. Any thread may call this. */
void log_add_line(struct buffer *out, enum log_level level, const char *message);

/* Also gives each message that is not an error to `tap`, until it is replaced. It may be NULL. */
void log_tap(void (*tap)(void *context, const char *message), void *context);

void log_info(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_warning(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
