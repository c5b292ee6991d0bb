/* The keeper: a process of its own, between the core and everything that the core starts.
 *
 * It is a child subreaper, so every descendant that loses its parent becomes its child. It reports
 * their exits, and when its socket from the core closes, however the core ended, it kills them
 * until none is left. Each child leads a process group, which is killed when the child exits.
 *
 *   from the core   {"op": "spawn", "argv": [...], "env": {...}} with the child's socket
 *                   {"op": "kill", "pid": ...}
 *                   {"op": "dismiss", "pid": ...}, to kill only if it has not exited in time,
 *                   even if the core ends first
 *                   {"op": "hold", "pid": ..., "folder": ...}, to make now, and to remove once
 *                   that child has gone
 *                   {"op": "bequeath", "path": ...}, a socket to remove in the end, with the
 *                   scratch folder beside it
 *   to the core     {"op": "exited", "pid": ..., "status": ...} as waitpid() gives it */
#pragma once

#define SUPERVISOR_NAME "hotdesk-keeper" /* As argv[0], it makes the program the keeper. */

int supervisor_main(void);
