/* The log that TILEWRIGHT_LLAMA_LOG asks for: which nodes of a graph were taken, and why the others
 * were left. A graph is described only if that reads differently from the graphs before it. */
#pragma once

#include "plan.h"

typedef struct report report;

/* Free it with free. */
report *report_create(void);

/* Describes a plan that has just run, on stderr. */
void report_run(report *r, const plan *p);
