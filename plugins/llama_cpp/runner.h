/* Runs the graphs of one backend: makes their plans, keeps them, and follows them. */
#pragma once

#include "host.h"

typedef struct runner runner;

/* Reads the environment. Returns what is wrong with it, or NULL. */
const char *runner_read_settings(void);

/* The kernels and the rounding that those settings give, in words. */
const char *runner_settings(void);

/* Returns NULL if there is no memory. */
runner *runner_create(host_backend *host, bool may_log);
void runner_free(runner *r);

enum ggml_status runner_compute(runner *r, graph *whole, int threads);

/* How many nodes of the latest graph were left to ggml. */
int runner_nodes_left(const runner *r);
