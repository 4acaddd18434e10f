#include "report.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_LINES = 64, REMEMBERED = 256 };

struct report {
    uint64_t hashes[REMEMBERED]; /* Of the latest descriptions. */
    int count;
};

report *report_create(void) {
    return calloc(1, sizeof(report));
}

/* The nodes that one rule took, or those of one op that were left for one reason. */
typedef struct line {
    const char *subject, *reason;
    int nodes;
} line;

static line line_of(const tensor *node, const outcome *result) {
    if (result->rule)
        return (line){result->rule, ""};
    return (line){ggml_op_desc(node), result->reason ? result->reason : "no rule takes it there"};
}

static void describe(FILE *to, const plan *p) {
    line lines[MOST_LINES];
    int count = 0, taken = 0, all = 0, calls = 0, programs = 0;
    for (int i = 0; i < p->count; i++) {
        if (is_idle(p->nodes[i]))
            continue;
        const line own = line_of(p->nodes[i], &p->outcomes[i]);
        line *same = lines;
        while (same < lines + count &&
               (strcmp(same->subject, own.subject) != 0 || strcmp(same->reason, own.reason) != 0))
            same++;
        if (same == lines + count && count < MOST_LINES)
            lines[count++] = own;
        if (same < lines + count)
            same->nodes++;
        taken += !*own.reason;
        all++;
    }
    for (const step *s = p->steps; s < p->steps + p->step_count; s++)
        calls += s->call_count + (s->task != NULL), programs += s->program != NULL;
    fprintf(to, "tilewright: ran %d of a graph's %d nodes, in %d calls and %d programs\n", taken,
            all, calls, programs);
    for (const line *l = lines; l < lines + count; l++)
        if (!*l->reason)
            fprintf(to, "tilewright:   took %d as %s\n", l->nodes, l->subject);
    for (const line *l = lines; l < lines + count; l++)
        if (*l->reason)
            fprintf(to, "tilewright:   left %d %s: %s\n", l->nodes, l->subject, l->reason);
}

void report_run(report *r, const plan *p) {
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    if (!stream)
        return;
    describe(stream, p);
    fclose(stream);
    uint64_t hash = 0;
    for (size_t i = 0; i < length; i++)
        hash = 31 * hash + (unsigned char)text[i];
    bool is_new = true;
    for (int i = 0; i < REMEMBERED; i++)
        is_new &= r->hashes[i] != hash;
    if (is_new) {
        r->hashes[r->count++ % REMEMBERED] = hash;
        fputs(text, stderr);
    }
    free(text);
}
