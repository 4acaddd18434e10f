/* Runs a tiny hybrid model on ggml's own code and through the rules, and compares. This catches a
 * host whose ops have kept their names and changed their meaning. */
#pragma once

#include "runner.h"

/* `r` is the runner of `ours`. Returns what failed, or NULL. */
const char *self_test(ggml_backend_t stock, ggml_backend_t ours, const runner *r);
