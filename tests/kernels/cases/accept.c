#include "common/bounds.h"
#include "tests/kernels/batches.h"
#include "tests/kernels/cases/cases.h"

enum { SPANS = 200, POSITIONS = 40, VOCABULARY = 1000, ROW_WORDS = REPORT_HEADER_WORDS + 3 };
enum { SPAN_WORDS = (MAX_DRAFT_TOKENS + 1) * ROW_WORDS };

/* Rows after a miss agree with the draft again, which must not count. */
static void write_reports(struct trial *trial, uint32_t *reports, struct draft_span span,
                          const uint32_t *tokens)
{
    for (uint32_t i = 0; i <= span.drafted; i++) {
        struct report_row *report = (struct report_row *)(reports + span.report_first + i * span.row_words);
        report->token = tokens[span.position + i + 1] ^ (random_below(trial, 10) == 0);
        report->valid = random_below(trial, 25) != 0;
    }
}

static void check_accept(struct trial *trial, const void *unused)
{
    (void)unused;
    device_demand(trial, (struct backend_demand){.rows = SPANS, .sample_rows = SPANS});
    struct accept_args args = {.span_count = SPANS + 1,
                               .tables = tables_create(trial, SPANS, POSITIONS, VOCABULARY)};
    const size_t stride = args.tables.token_stride, table_bytes = SPANS * stride * sizeof(uint32_t);
    const uint32_t *tokens = device_read(trial, args.tables.tokens, table_bytes);
    const uint32_t *slots = random_permutation(trial, SPANS);

    struct draft_span *spans = TRIAL_ARRAY(trial, struct draft_span, SPANS + 1);
    uint32_t *reports = TRIAL_ARRAY(trial, uint32_t, SPANS * SPAN_WORDS);
    for (uint32_t i = 0; i < SPANS; i++) {
        const uint32_t drafted = i % (MAX_DRAFT_TOKENS + 1),
                       position = random_below(trial, POSITIONS - drafted);
        spans[i] = (struct draft_span){slots[i], position, i * SPAN_WORDS, ROW_WORDS - i % 3, drafted};
        write_reports(trial, reports, spans[i], tokens + slots[i] * stride);
    }
    spans[SPANS].slot = SLOT_NONE;

    args.accepted = device_output(trial, NULL, (SPANS + 1) * sizeof(uint32_t));
    args.spans = device_input(trial, spans, (SPANS + 1) * sizeof *spans);
    args.reports = device_words(trial, reports, SPANS * SPAN_WORDS);
    trial->backend->ops->accept(trial->backend, &args);
    expect_words(trial, "accepted counts", device_read(trial, args.accepted, SPANS * sizeof(uint32_t)),
                 SPANS);
    expect_words(trial, "tokens", device_read(trial, args.tables.tokens, table_bytes), SPANS * stride);
}

const struct kernel_case accept_cases[] = {
    {"accept", SIZE_SMALL, check_accept, NULL},
    {0},
};
