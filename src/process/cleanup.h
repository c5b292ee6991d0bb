/* What the keeper owes particular children: a folder to remove once they have gone, or time to
 * exit by themselves. Zeroed means "no wards". Each call is linear in their number. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

enum { CLEANUP_GRACE_S = 10 };

struct wards {
    struct ward *all;
    size_t count;
};

/* Several children may hold one folder, which goes with the last of them. */
void wards_hold_folder(struct wards *wards, pid_t child, const char *folder);

/* The child has been told to exit, and has CLEANUP_GRACE_S to do so. */
void wards_dismiss(struct wards *wards, pid_t child);
bool wards_is_dismissed(const struct wards *wards, pid_t child);

/* Kills the dismissed whose time is up. Returns the milliseconds until the next is due, or -1. */
int wards_kill_overdue(struct wards *wards);

void wards_note_exit(struct wards *wards, pid_t child);

/* Once no child is left. Removes every folder. */
void wards_fini(struct wards *wards);
