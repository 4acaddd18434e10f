/* Repacking: a handle's own copy of its tensors, in the same format but with dense, aligned rows.
 */
#include <stdlib.h>
#include <sys/mman.h>

#include "common/error.h"
#include "common/formats/weights.h"
#include "common/integers.h"
#include "common/tensor.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

/* Pads a row to an odd number of cache lines, which spreads rows over all the cache sets, unless
 * that would add more than a tenth. */
static int64_t padded(int64_t row_bytes) {
    const int64_t odd = (tw_ceil_div(row_bytes, CACHE_LINE) | 1) * CACHE_LINE;
    return 10 * odd <= 11 * row_bytes ? odd : row_bytes;
}

/* Views a tensor as [E, N, K] by adding leading axes of size 1. */
static tw_tensor with_three_axes(const tw_tensor *tensor) {
    tw_tensor made = {tensor->data, tensor->dtype, 3, .shape = {1, 1, 1}};
    for (int axis = 0; axis < tensor->rank; axis++) {
        made.shape[3 - tensor->rank + axis] = tensor->shape[axis];
        made.strides[3 - tensor->rank + axis] = tensor->strides[axis];
    }
    return made;
}

static int64_t row_bytes(const tw_tensor *tensor) {
    return padded(with_three_axes(tensor).shape[2] * tw_dtype_bytes(tensor->dtype));
}

/* The size of a tensor's copy. It is a double, since a broadcast tensor can exceed 2^63 bytes. */
static double bytes_for(const tw_tensor *tensor) {
    const tw_tensor all = with_three_axes(tensor);
    return (double)(all.shape[0] * all.shape[1]) * (double)row_bytes(tensor);
}

/* Copies the rows `stride` bytes apart, and returns the end of the copy. */
static char *copy_rows(char *to, int64_t stride, const tw_tensor *from) {
    const int64_t bytes = tw_dtype_bytes(from->dtype), step = tw_byte_stride(from, 2);
    const int64_t chunk = step == bytes ? from->shape[2] : 1;
    for (int64_t expert = 0; expert < from->shape[0]; expert++)
        for (int64_t row = 0; row < from->shape[1]; row++, to += stride)
            for (int64_t i = 0; i < from->shape[2]; i += chunk)
                memcpy(to + i * bytes,
                       tw_element(from, expert) + row * tw_byte_stride(from, 1) + i * step,
                       (size_t)(chunk * bytes));
    return to;
}

void tw_gather(char *to, const tw_tensor *tensor) {
    const tw_tensor from = with_three_axes(tensor);
    copy_rows(to, from.shape[2] * tw_dtype_bytes(from.dtype), &from);
}

/* Copies the tensor, points it at the copy, and returns the end of the copy. */
static char *move_to(char *to, tw_tensor *tensor) {
    const tw_tensor from = with_three_axes(tensor);
    const int64_t bytes = tw_dtype_bytes(from.dtype), stride = row_bytes(tensor);
    tensor->data = to;
    const int64_t row_elements =
        stride / bytes; /* NOLINT(clang-analyzer-core.DivideZero): it has a dtype. */
    const int64_t strides[] = {from.shape[1] * row_elements, row_elements, 1};
    memcpy(tensor->strides, strides + 3 - tensor->rank, tensor->rank * sizeof *strides);
    return copy_rows(to, stride, &from);
}

tw_status tw_repack(tw_weights *w) {
    if (w->data.device.type != TW_DEVICE_CPU)
        return TW_FAIL(TW_UNSUPPORTED, "repack: is for weights on the CPU only");
    tw_tensor *tensors[] = {&w->data, &w->scales, &w->tensor_scale, &w->zeros, &w->grid};
    double bytes = 0;
    for (int i = 0; i < TW_COUNT(tensors); i++)
        if (tw_given(tensors[i]))
            bytes += bytes_for(tensors[i]) + CACHE_LINE;
    if (bytes > 0x1p52 ||
        posix_memalign(&w->copy, bytes < HUGE_PAGE ? CACHE_LINE : HUGE_PAGE, (size_t)bytes))
        return TW_FAIL(TW_OUT_OF_MEMORY, "repack: no memory for %.0f bytes", bytes);
    w->copy_bytes = (int64_t)bytes;
    if (bytes >= HUGE_PAGE)
        madvise(w->copy, (size_t)bytes, MADV_HUGEPAGE);
    char *end = w->copy;
    for (int i = 0; i < TW_COUNT(tensors); i++)
        if (tw_given(tensors[i]))
            end = move_to(end + -(uintptr_t)end % CACHE_LINE, tensors[i]);
    return TW_OK;
}
