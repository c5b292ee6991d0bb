/* The dashboard's files, which the build embeds from dashboard/. */
#pragma once

extern const char dashboard_html[], dashboard_css[], dashboard_js[], dashboard_charts_js[];

/* The page may load nothing from elsewhere, and run no inline script, such as one in an app's name.
 */
#define DASHBOARD_HEADERS                                                                          \
    "content-security-policy",                                                                     \
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "            \
        "img-src data:; base-uri 'none'; frame-ancestors 'none'",                                  \
        "x-content-type-options", "nosniff", "cache-control", "no-cache"
