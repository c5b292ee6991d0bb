/* What hotdesk has to say, on standard error. Between log_start() and log_stop() it never blocks.
 *
 * Control characters other than newline and tab are replaced, since messages quote users' text. */
#pragma once

void log_start(void);
void log_stop(void);

/* Also gives each message that is not an error to `tap`, until it is replaced. It may be NULL. */
void log_tap(void (*tap)(void *context, const char *message), void *context);

void log_info(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_warning(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
