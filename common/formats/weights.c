/* Creates weights handles. The tensors are checked against their format once, here. */
#include "common/formats/weights.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/backend.h"
#include "common/error.h"
#include "common/integers.h"
#include "common/tensor.h"

/* Many array libraries have no small floats, so bytes may stand for them. */
static unsigned dtypes_for(tw_dtype dtype) {
    return 1u << dtype | (tw_dtype_bytes(dtype) == 1 ? 1u << TW_UINT8 : 0);
}

static bool allows(tw_dtype wanted, const tw_tensor *tensor) {
    return (unsigned)tensor->dtype < 32 && dtypes_for(wanted) >> tensor->dtype & 1;
}

/* Whether the scales have the data's leading axes, and perhaps a last axis of 1. */
static bool are_by_row(const tw_weights_options *o) {
    const int64_t axes = (int64_t)o->data.rank - 1; /* The rank is not checked yet. */
    return (axes == 1 || axes == 2) &&
           (o->scales.rank == axes || (o->scales.rank == axes + 1 && o->scales.shape[axes] == 1)) &&
           o->scales.shape[axes - 1] == o->data.shape[axes - 1];
}

/* Whether the given scales fit a candidate format. */
static bool suits_scales(tw_format format, const tw_weights_options *o) {
    const bool by_row = tw_given(&o->scales) ? o->scales.dtype == TW_FLOAT32 && are_by_row(o)
                                             : tw_given(&o->tensor_scale);
    if (tw_has_row_scales(format))
        return by_row;
    if (tw_layout_of(format).grouped) /* Signed nibbles would pass for it, so it must be named. */
        return false;
    /* Float32 scales for each row mean a format with row scales, not blocks of the same dtype. */
    const tw_dtype scales = tw_layout_of(format).scales;
    return allows(scales, &o->scales) &&
           !(by_row && scales == TW_FLOAT32 && o->data.dtype != TW_UINT8);
}

static tw_status choose_format(const tw_weights_options *o, tw_format *format) {
    *format = o->format;
    TW_TRY(tw_check_enum("format", "tw_format", o->format, TW_LAST_FORMAT));
    if (o->format != TW_FORMAT_FROM_DTYPES)
        return TW_OK;
    if (o->data.dtype == TW_UINT8 && !tw_given(&o->scales))
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "format: uint8 data needs scales, or the name of a GGUF format");
    if (tw_given(&o->zeros))
        return TW_FAIL(TW_INVALID_ARGUMENT, "format: zeros are for int4, which must be named");
    int matches = 0;
    for (int candidate = 1; candidate <= TW_LAST_FORMAT; candidate++) {
        if (allows(tw_layout_of(candidate).values, &o->data) && suits_scales(candidate, o)) {
            *format = candidate;
            matches++;
        }
    }
    if (!tw_given(&o->data))
        return TW_FAIL(TW_INVALID_ARGUMENT, "data: expected a tensor, got none");
    if (!matches && !tw_given(&o->scales) && tw_dtype_bytes(o->data.dtype) == 1)
        return TW_FAIL(TW_INVALID_ARGUMENT, "scales: data of %s needs them, got none",
                       tw_dtype_name(o->data.dtype));
    if (!matches && o->data.dtype == TW_INT8) { /* INT8's checks give a better message. */
        *format = TW_FORMAT_INT8;
        return TW_OK;
    }
    if (matches != 1)
        return TW_FAIL(TW_INVALID_ARGUMENT, "format: %s has data of %s with %s%s",
                       matches ? "must be named, since more than one" : "there is none that",
                       tw_dtype_name(o->data.dtype), tw_given(&o->scales) ? "scales of " : "",
                       tw_given(&o->scales) ? tw_dtype_name(o->scales.dtype) : "no scales");
    return TW_OK;
}

static tw_status check_data(tw_device device, tw_format_layout layout, tw_weights *w) {
    const bool stacked = w->data.rank == 3;
    const tw_tensor_rule rule = {"data",
                                 &w->data,
                                 dtypes_for(layout.values),
                                 "[N, K] or [E, N, K]",
                                 2 + stacked,
                                 .shape = {TW_ANY_SIZE, TW_ANY_SIZE, TW_ANY_SIZE}};
    TW_TRY(tw_check_tensors(device, &rule, 1));
    const int64_t rows = w->data.shape[stacked];
    const int64_t length = tw_min(w->data.shape[stacked + 1], INT64_MAX / 2);
    if (layout.block_bytes && length % layout.block_bytes)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "data: expected rows of whole %s blocks of %d bytes, got %" PRId64 " bytes",
                       layout.name, layout.block_bytes, length);
    const int64_t columns = layout.block_bytes ? length / layout.block_bytes * layout.block_columns
                                               : length << (layout.bits == 4);
    w->experts = stacked ? w->data.shape[0] : 0;
    TW_TRY(tw_check_size("data", "E", w->experts, stacked, INT32_MAX));
    TW_TRY(tw_check_size("data", "N", rows, 1, TW_MAX_FEATURES));
    TW_TRY(tw_check_size("data", "K", columns, 1, TW_MAX_FEATURES));
    if (layout.block_rows == 1 && columns % layout.block_columns)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "data: expected K to be a multiple of %s's block of %d, got %" PRId64,
                       layout.name, layout.block_columns, columns);
    w->view.rows = (int)rows;
    w->view.columns = (int)columns;
    return TW_OK;
}

/* The last axis of the scales gives the group size. */
static tw_status check_groups(tw_device device, tw_format_layout layout, const tw_weights *w) {
    const bool stacked = w->experts > 0;
    const char *axes = stacked ? "[E, N, K / G]" : "[N, K / G]";
    tw_tensor_rule rule = {"scales", &w->scales,  TW_FLOATS,
                           axes,     2 + stacked, .shape = {w->experts}};
    rule.shape[stacked] = w->view.rows;
    rule.shape[stacked + 1] = TW_ANY_SIZE;
    TW_TRY(tw_check_tensors(device, &rule, 1));
    const int64_t groups = w->scales.shape[stacked + 1];
    if (groups < 1 || w->view.columns / layout.block_columns % groups)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "scales: expected a group size that is a multiple of %d and divides K = %d, "
                       "got %" PRId64 " scales for each row",
                       layout.block_columns, w->view.columns, groups);
    rule.name = "zeros";
    rule.tensor = &w->zeros;
    rule.dtypes = 1 << TW_UINT8;
    rule.shape[stacked + 1] = groups;
    rule.optional = true;
    return tw_check_tensors(device, &rule, 1);
}

static tw_status check_grid(tw_device device, tw_format format, const tw_tensor *grid) {
    const char *name = tw_layout_of(format).name;
    if (!tw_has_grid(format))
        return tw_is_present(grid) ? TW_FAIL(TW_INVALID_ARGUMENT, "grid: %s has none", name)
                                   : TW_OK;
    const tw_grid_layout layout = tw_grid_of(format);
    const int entries = tw_grid_entries(format);
    if (!tw_given(grid))
        return TW_FAIL(TW_INVALID_ARGUMENT, "grid: %s needs one of shape [%d, %d], got none", name,
                       entries, layout.width);
    const tw_tensor_rule rule = {"grid",
                                 grid,
                                 dtypes_for(TW_INT8),
                                 "[entries, weights]",
                                 2,
                                 .shape = {entries, layout.width}};
    TW_TRY(tw_check_tensors(device, &rule, 1));
    const tw_grid_levels levels = layout.levels;
    for (int entry = 0; entry < entries && device.type == TW_DEVICE_CPU; entry++)
        for (int i = 0; i < layout.width; i++) {
            const int8_t number = (int8_t)tw_element(grid, entry)[i * tw_byte_stride(grid, 1)];
            const int code = (uint8_t)number >> levels.shift & ((1 << levels.bits) - 1);
            if (number != levels.numbers[code])
                return TW_FAIL(TW_INVALID_ARGUMENT,
                               "grid: entry %d has %d, which is not one of %s's numbers", entry,
                               number, name);
        }
    return TW_OK;
}

static tw_status check_scales(tw_device device, tw_format_layout layout, const tw_weights *w) {
    const bool by_row = tw_has_row_scales(w->view.format), stacked = w->experts > 0;
    const bool scaled = layout.scales != TW_DTYPE_NONE;
    if (by_row && tw_given(&w->scales) == tw_given(&w->tensor_scale))
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "scales: %s needs either them or a tensor_scale, got %s", layout.name,
                       tw_given(&w->scales) ? "both" : "neither");
    if (!by_row && !scaled && tw_given(&w->scales))
        return TW_FAIL(TW_INVALID_ARGUMENT, "scales: %s has none", layout.name);
    if (!layout.tensor_scale && tw_given(&w->tensor_scale))
        return TW_FAIL(TW_INVALID_ARGUMENT, "tensor_scale: %s has none", layout.name);
    if (layout.grouped)
        return check_groups(device, layout, w);
    if (tw_is_present(&w->zeros))
        return TW_FAIL(TW_INVALID_ARGUMENT, "zeros: %s has none", layout.name);
    const bool one = w->tensor_scale.rank == 0 || w->tensor_scale.shape[0] == 1 || !stacked;
    tw_tensor_rule rules[] = {
        {"scales", &w->scales, dtypes_for(layout.scales),
         stacked ? "[E, blocks of N, blocks of K]" : "[blocks of N, blocks of K]", 2 + stacked,
         .shape = {w->experts}, .optional = !scaled},
        {"tensor_scale", &w->tensor_scale, 1 << TW_FLOAT32, stacked ? "[] or [E]" : "[]",
         w->tensor_scale.rank != 0, .shape = {one ? 1 : w->experts}, .optional = true},
    };
    rules[0].shape[stacked] = tw_ceil_div(w->view.rows, layout.block_rows);
    rules[0].shape[stacked + 1] = tw_ceil_div(w->view.columns, layout.block_columns);
    if (by_row) {
        rules[0].dtypes = 1 << TW_FLOAT32;
        rules[0].axes = stacked ? "[E, N] or [E, N, 1]" : "[N] or [N, 1]";
        rules[0].rank -= w->scales.rank < rules[0].rank;
        rules[0].shape[stacked + 1] = 1;
    }
    return tw_check_tensors(device, rules, TW_COUNT(rules));
}

static tw_weight_plane plane_of(const tw_tensor *tensor) {
    if (!tw_given(tensor))
        return (tw_weight_plane){0};
    tw_weight_plane plane = {tensor->data};
    if (tensor->rank % 2)
        plane.expert_stride = tw_byte_stride(tensor, 0);
    if (tensor->rank >= 2) {
        plane.row_stride = tw_byte_stride(tensor, tensor->rank - 2);
        plane.column_stride = tw_byte_stride(tensor, tensor->rank - 1);
    }
    return plane;
}

void tw_view_tensors(tw_weights *w) {
    w->view.values = plane_of(&w->data);
    w->view.row_scales = plane_of(&w->tensor_scale);
    if (!tw_has_row_scales(w->view.format))
        w->view.scales = plane_of(&w->scales);
    else if (tw_given(&w->scales))
        w->view.row_scales =
            (tw_weight_plane){w->scales.data, w->experts ? tw_byte_stride(&w->scales, 0) : 0,
                              tw_byte_stride(&w->scales, w->experts > 0)};
    if (tw_layout_of(w->view.format).grouped) {
        w->view.zeros = plane_of(&w->zeros);
        w->view.group_columns = w->view.columns / (int)w->scales.shape[w->scales.rank - 1];
        w->view.scale_dtype = w->scales.dtype;
    } else if (tw_has_grid(w->view.format)) {
        w->view.grid =
            (tw_gguf_grid){w->grid.data, tw_byte_stride(&w->grid, 0), tw_byte_stride(&w->grid, 1)};
    }
}

tw_status tw_weights_create(tw_context *context, const tw_weights_options *options,
                            tw_weights **weights) {
    if (!weights)
        return TW_FAIL(TW_INVALID_ARGUMENT, "weights: expected a pointer, got NULL");
    *weights = NULL;
    tw_weights_options o;
    TW_TRY(tw_check_context(context));
    TW_TRY(tw_read_struct("options", options, TW_SIZE_THROUGH(tw_weights_options, repack), &o,
                          sizeof o));
    tw_weights made = {.data = o.data,
                       .scales = o.scales,
                       .tensor_scale = o.tensor_scale,
                       .zeros = o.zeros,
                       .grid = o.grid};
    made.view.int8_activations = o.format == TW_FORMAT_W8A8;
    if (made.view.int8_activations)
        o.format = TW_FORMAT_INT8;
    TW_TRY(choose_format(&o, &made.view.format));
    TW_TRY(check_data(context->device, tw_layout_of(made.view.format), &made));
    TW_TRY(check_scales(context->device, tw_layout_of(made.view.format), &made));
    TW_TRY(check_grid(context->device, made.view.format, &made.grid));
    if (o.repack)
        TW_TRY(tw_repack(&made));
    tw_view_tensors(&made);

    *weights = malloc(sizeof made);
    if (!*weights) {
        free(made.copy);
        return TW_FAIL(TW_OUT_OF_MEMORY, "weights: out of memory");
    }
    **weights = made;
    return TW_OK;
}

void tw_weights_destroy(tw_weights *weights) {
    if (weights)
        free(weights->copy);
    free(weights);
}

tw_status tw_weights_get_info(const tw_weights *weights, tw_weights_info *info) {
    if (!weights)
        return TW_FAIL(TW_INVALID_ARGUMENT, "weights: expected a handle, got NULL");
    const tw_format format = weights->view.int8_activations ? TW_FORMAT_W8A8 : weights->view.format;
    const tw_weights_info ours = {.experts = weights->experts,
                                  .rows = weights->view.rows,
                                  .columns = weights->view.columns,
                                  .format = format,
                                  .owned_bytes = weights->copy_bytes};
    return tw_write_struct("info", info, TW_SIZE_THROUGH(tw_weights_info, owned_bytes), &ours,
                           sizeof ours);
}

bool tw_overlaps_weights(const tw_tensor *tensor, const tw_weights *weights) {
    return tw_may_overlap(tensor, &weights->data) || tw_may_overlap(tensor, &weights->scales) ||
           tw_may_overlap(tensor, &weights->tensor_scale) ||
           tw_may_overlap(tensor, &weights->zeros) || tw_may_overlap(tensor, &weights->grid);
}

tw_status tw_check_weights(tw_device device, const tw_tensor *out, tw_weights_rule rule) {
    const tw_weights *w = rule.weights;
    if (!tw_same_device(w->data.device, device))
        return TW_FAIL(TW_INVALID_ARGUMENT, "%s%s: is not on the context's device", rule.prefix,
                       rule.name);
    if (w->view.rows != rule.rows || w->view.columns != rule.columns)
        return TW_FAIL(TW_INVALID_ARGUMENT,
                       "%s%s: expected %s %s = [%" PRId64 ", %" PRId64 "], got [%d, %d]",
                       rule.prefix, rule.name, w->experts ? "matrices" : "a matrix", rule.axes,
                       rule.rows, rule.columns, w->view.rows, w->view.columns);
    if (tw_overlaps_weights(out, w))
        return TW_FAIL(TW_INVALID_ARGUMENT, "out: is written, but its memory overlaps %s%s",
                       rule.prefix, rule.name);
    return TW_OK;
}

void tw_view_gate_up(const tw_weights *gate, const tw_weights *up, tw_weight_view *gate_view,
                     tw_weight_view *up_view) {
    *gate_view = gate->view;
    *up_view = (up ? up : gate)->view;
    if (!up)
        up_view->first_row = up_view->rows = gate_view->rows = gate->view.rows / 2;
}
