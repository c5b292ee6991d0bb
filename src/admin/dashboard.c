/* Embeds the files of dashboard/ in the program, as strings that admin.c serves. */

/* Defines a string with the contents of a file. */
#define EMBED(name, file)                                                                          \
    __asm__(".pushsection .rodata\n.global " #name "\n" #name ":\n"                                \
            ".incbin \"" DASHBOARD_FOLDER "/" file "\"\n.byte 0\n.popsection")

/* NOLINTBEGIN(portability-no-assembler): C11 has no #embed. */
EMBED(dashboard_html, "index.html");
EMBED(dashboard_css, "dashboard.css");
EMBED(dashboard_js, "dashboard.js");
EMBED(dashboard_charts_js, "charts.js");
/* NOLINTEND(portability-no-assembler) */
