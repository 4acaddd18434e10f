/* Tilewright: inference kernels for hybrid language models.
 *
 * Every op has the form `tw_status tw_<op>(tw_context *, const tw_<op>_args *)`.
 * - An argument struct starts with its own size and only ever grows at the end. Zero is the
 *   default in every other field, so write it as a designated initializer.
 * - Next comes `stream`: the cudaStream_t to run on, NULL for the default one. A CUDA op only
 *   enqueues work there, so it can be captured in a graph. The CPU ignores it.
 * - A call that does not return TW_OK has written nothing, and tw_last_error() says why.
 * - Any number of threads may call at once, on one context or on several.
 * - The same inputs on the same ISA give the same bits, whatever the thread count, except through
 *   oneDNN.
 */
#ifndef TILEWRIGHT_TILEWRIGHT_H
#define TILEWRIGHT_TILEWRIGHT_H

#include "attention.h"
#include "batch.h"
#include "context.h"
#include "conv.h"
#include "embedding.h"
#include "gdn.h"
#include "kda.h"
#include "linear.h"
#include "mamba2.h"
#include "moe.h"
#include "norm.h"
#include "program.h"
#include "rope.h"
#include "sample.h"
#include "softmax.h"
#include "split.h"
#include "status.h"
#include "tensor.h"
#include "weights.h"

#endif
