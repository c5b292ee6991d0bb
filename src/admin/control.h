/* The routes of the Unix socket that change the server. All others are the admin port's.
 *
 *   POST /deploy  {"target", "folder", "arguments", "app_dir", "name", "route_prefix"}
 *                 or {"manifest", "folder"}; with either, "flags" and "restart"
 *   POST /delete  {"name"}
 *   POST /stop    {"now"}
 *
 * The first two answer when they are over: 200 with "url", "apps" and "warnings", or an error
 * status with "error". With "progress" in the request, the status is always 200 and the body is
 * lines of JSON: a "note" for each thing that the server logs meanwhile, and then that answer. A
 * client that disconnects cancels its update. /stop answers at once. */
#pragma once

#include "admin/admin.h"

/* Initialises `admin->control`. */
void control_init(struct admin *admin, uv_loop_t *loop);
