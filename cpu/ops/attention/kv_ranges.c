#include "cpu/ops/attention/kv_ranges.h"

#include "common/error.h"

/* Whether `count` dense int32 numbers are all from 0 to `pages` - 1. With pages of one row there is
 * a number for each key, so this loop is written to vectorise. */
static bool has_only_pages(const char *numbers, int64_t count, int32_t pages) {
    uint32_t signs = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint32_t page = (uint32_t)tw_load_integer(numbers + i * sizeof page, TW_INT32);
        signs |= page | ((uint32_t)pages - 1 - page);
    }
    return signs >> 31 == 0;
}

/* Checks the pages that hold the keys of sequence i from `first` up to `end`. */
static tw_status check_pages(const tw_kv_sequences *s, int64_t i, int first, int end) {
    const tw_matrix *table = &s->page_table;
    const int size = (int)s->page_keys, last = (end - 1) / size;
    int column = first / size;
    if (table->dtype == TW_INT32 && table->column_stride == sizeof(int32_t) &&
        has_only_pages(tw_matrix_at(table, i, column), last + 1 - column, (int32_t)s->pages))
        return TW_OK;
    for (; column <= last; column++) {
        const tw_batch_fault fault = tw_page_fault(s, i, column);
        if (fault.kind)
            return tw_report_fault(fault);
    }
    return TW_OK;
}

tw_status tw_check_kv_ranges(const tw_kv_sequences *s, bool appending, int window) {
    for (int64_t i = 0; i <= s->count; i++) {
        tw_kv_range range = {0};
        TW_TRY(tw_report_fault(tw_read_kv_range(s, i, &range)));
        if (appending)
            TW_TRY(tw_report_fault(tw_append_fault(&range)));
        const int first =
            appending ? range.keys - range.tokens : tw_window_start(&range, 0, window);
        if (tw_has(&s->page_table) && range.tokens && range.keys)
            TW_TRY(check_pages(s, i, first, range.keys));
    }
    return TW_OK;
}
