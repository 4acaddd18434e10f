#include "key_lists.h"

#include <string.h>

#include "../operands.h"

enum { HIDDEN, SEEN, BIASED };

typedef struct key_lists {
    struct key_lists *next;
    const tensor *mask, *rows; /* [columns, tokens or more, 1, streams], and as in host.h. */
    int64_t tokens, stream_rows;
    const char *refusal;
    int sequences, table_rows;
    int32_t window, most_seen; /* The keys of a token that lost one, or 0; the most of any token. */
    int32_t first_keys, lost_keys; /* The last sequence's: of its first token, and lost since. */
    int32_t *cu_seqlens, *lengths; /* With room for a sequence for each token. */
    int32_t *table;                /* [table_rows][columns] */
} key_lists;

static const char table_is_full[] = "its mask has too many sequences";

/* A mask holds 0 and -inf, unless it has biases. */
static inline int state_at(const tensor *mask, const void *row, int64_t column) {
    if (mask->type == GGML_TYPE_F16) {
        const uint16_t bits = ((const uint16_t *)row)[column];
        return bits == 0xfc00 ? HIDDEN : bits & 0x7fff ? BIASED : SEEN;
    }
    const uint32_t bits = ((const uint32_t *)row)[column];
    return bits == 0xff800000 ? HIDDEN : bits & 0x7fffffff ? BIASED : SEEN;
}

/* The first column from `column` on in which the row `now` differs from the row before it, or the
 * number of columns. */
static int64_t next_change(const tensor *mask, const char *now, int64_t column) {
    enum { STRETCH = 256 };
    const size_t bytes = mask->nb[1], element = mask->nb[0];
    const char *before = now - bytes;
    size_t at = (size_t)column * element;
    while (at + STRETCH <= bytes && memcmp(before + at, now + at, STRETCH) == 0)
        at += STRETCH;
    while (at < bytes && before[at] == now[at])
        at++;
    return (int64_t)(at / element);
}

static int32_t key_at(const key_lists *lists, int64_t stream, int64_t column) {
    return lists->rows ? ((const int32_t *)lists->rows->data)[stream * lists->mask->ne[0] + column]
                       : (int32_t)(stream * lists->stream_rows + column);
}

static void append_key(key_lists *lists, int32_t key) {
    const int64_t last = lists->sequences - 1;
    lists->table[last * lists->mask->ne[0] + lists->lengths[last]++] = key;
    const int32_t seen = lists->lengths[last] - lists->lost_keys;
    lists->most_seen = seen > lists->most_seen ? seen : lists->most_seen;
}

/* Makes `key` the next to leave the last sequence's window, if it can be. The first token's keys
 * may be put in any order, and the others must leave in the order in which they came. */
static bool lose_key(key_lists *lists, int32_t key) {
    const int64_t last = lists->sequences - 1;
    int32_t *keys = lists->table + last * lists->mask->ne[0], at = lists->lost_keys;
    const int32_t seen = lists->lengths[last] - lists->lost_keys;
    while (at + 1 < lists->first_keys && keys[at] != key)
        at++;
    if (keys[at] != key || (lists->window && lists->window != seen))
        return false;
    keys[at] = keys[lists->lost_keys];
    keys[lists->lost_keys++] = key;
    lists->window = seen;
    return true;
}

/* Adds the token whose row is `now` to the last sequence, if it gains one key and loses none, or
 * with `may_slide` one. */
static bool continue_sequence(key_lists *lists, int64_t stream, const char *now, bool may_slide) {
    const tensor *mask = lists->mask;
    const int64_t columns = mask->ne[0];
    int64_t gained = -1, lost = -1;
    for (int64_t j = next_change(mask, now, 0); j < columns; j = next_change(mask, now, j + 1)) {
        const int was = state_at(mask, now - mask->nb[1], j), is = state_at(mask, now, j);
        if (was == HIDDEN && is == SEEN && gained < 0)
            gained = j;
        else if (was == SEEN && is == HIDDEN && lost < 0 && may_slide)
            lost = j;
        else
            return false;
    }
    if (gained < 0 || lists->lengths[lists->sequences - 1] == columns ||
        (lost >= 0 && !lose_key(lists, key_at(lists, stream, lost))))
        return false;
    append_key(lists, key_at(lists, stream, gained));
    return true;
}

/* Returns why the mask cannot be listed, or NULL. With no causality, each token is a sequence that
 * reads nearly the same keys again. ggml is quicker at many of those. */
static const char *list_sequences(key_lists *lists, bool may_slide) {
    enum { FEW_SEQUENCES = 16, MOST_READS_OF_A_KEY = 4 };
    const tensor *mask = lists->mask;
    const int64_t columns = mask->ne[0], tokens = lists->tokens;
    int64_t listed = 0;
    lists->sequences = lists->window = lists->most_seen = 0;
    for (int64_t n = 0; n < mask->ne[3] * tokens; n++) {
        const int64_t stream = n / tokens, token = n % tokens;
        const char *row = (const char *)mask->data + stream * mask->nb[3] + token * mask->nb[1];
        if (!token || !continue_sequence(lists, stream, row, may_slide)) {
            if (lists->sequences == lists->table_rows)
                return table_is_full;
            lists->lengths[lists->sequences++] = lists->lost_keys = 0;
            for (int64_t j = 0; j < columns; j++) {
                const int state = state_at(mask, row, j);
                if (state == BIASED)
                    return "its mask holds biases";
                if (state == SEEN)
                    append_key(lists, key_at(lists, stream, j));
            }
            lists->first_keys = lists->lengths[lists->sequences - 1];
            listed += lists->first_keys;
        }
        lists->cu_seqlens[lists->sequences] = (int32_t)n + 1;
        if (lists->sequences > FEW_SEQUENCES &&
            listed > MOST_READS_OF_A_KEY * columns * mask->ne[3])
            return "its mask is not causal";
    }
    return NULL;
}

/* A call has one window, so no token may see more keys than those that lost one. */
static const char *fill_lists(key_lists *lists) {
    const char *refusal = list_sequences(lists, true);
    return !refusal && lists->window && lists->most_seen > lists->window
               ? list_sequences(lists, false)
               : refusal;
}

/* The calls hold the number of sequences and the window. */
static bool refill_lists(void *data) {
    key_lists *lists = data;
    const int sequences = lists->sequences;
    const int32_t window = lists->window;
    const bool fits =
        !fill_lists(lists) && lists->sequences == sequences && lists->window == window;
    lists->sequences = sequences, lists->window = window;
    return fits;
}

/* A prompt is mostly one sequence, so the table starts small. A row for each token would be twice
 * as large as the mask. */
static void fill_new_table(group *g, key_lists *lists, int most) {
    const size_t row_bytes = (size_t)lists->mask->ne[0] * sizeof *lists->table;
    lists->refusal = table_is_full;
    for (int64_t rows = 2; lists->refusal == table_is_full; rows *= 8) {
        lists->table_rows = rows < most ? (int)rows : most;
        lists->table = allocate(g, (size_t)lists->table_rows * row_bytes, NULL);
        lists->refusal = lists->table ? fill_lists(lists) : g->refusal;
    }
}

static const key_lists *make_lists(group *g, const key_lists *wanted) {
    const size_t most = (size_t)(wanted->tokens * wanted->mask->ne[3]);
    key_lists *lists = allocate(g, sizeof *lists, NULL);
    int32_t *numbers = allocate(g, (2 * most + 1) * sizeof *numbers, NULL);
    hook *guard = allocate(g, sizeof *guard, NULL);
    if (g->refusal)
        return NULL;
    *lists = *wanted;
    lists->lengths = numbers;
    lists->cu_seqlens = numbers + most;
    lists->next = g->plan->key_lists;
    g->plan->key_lists = lists;
    fill_new_table(g, lists, (int)most);
    if (!lists->refusal) {
        *guard = (hook){g->plan->guards, refill_lists, lists};
        g->plan->guards = guard;
    }
    return lists;
}

void list_keys(group *g, const tensor *node, int64_t stream_rows, tw_attention_args *attention) {
    const tensor *q = node->src[0], *mask = node->src[3], *rows = host_attention_rows(node);
    /* Older versions cast the mask to float16 inside the graph. */
    if (mask && mask->op == GGML_OP_CPY && !is_input(g, mask) &&
        ggml_are_same_shape(mask, mask->src[0]))
        mask = mask->src[0];
    if (!require(g, mask, "it has no mask") ||
        !require(g, is_input(g, mask) && (!rows || is_input(g, rows)),
                 "the graph computes its mask") ||
        !require(g,
                 mask->ne[0] == (rows ? rows->ne[0] : node->src[1]->ne[1]) &&
                     mask->ne[1] >= q->ne[1] && mask->ne[2] == 1 && mask->ne[3] == q->ne[3] &&
                     (mask->type == GGML_TYPE_F16 || mask->type == GGML_TYPE_F32) &&
                     ggml_is_contiguous(mask),
                 "its mask is not one matrix for each stream"))
        return;
    const key_lists *lists = g->plan->key_lists;
    while (lists && !(lists->mask == mask && lists->rows == rows && lists->tokens == q->ne[1] &&
                      lists->stream_rows == stream_rows))
        lists = lists->next;
    if (!lists)
        lists = make_lists(g, &(key_lists){NULL, mask, rows, q->ne[1], stream_rows});
    if (!lists || !require(g, !lists->refusal, lists->refusal))
        return;
    const int64_t count = lists->sequences;
    attention->cu_seqlens = tw_dense_tensor(lists->cu_seqlens, TW_INT32, SHAPE(count + 1));
    attention->cache.lengths = tw_dense_tensor(lists->lengths, TW_INT32, SHAPE(count));
    attention->cache.page_table =
        tw_dense_tensor(lists->table, TW_INT32, SHAPE(count, mask->ne[0]));
    attention->causal = true;
    attention->window = lists->window;
}
