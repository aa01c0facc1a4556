#include "router/text/pre_tokenizer.h"

#include "common/numbers.h"
#include "common/utf8.h"
#include "router/text/byte_alphabet.h"
#include "router/text/normalizer.h"

static const char gpt2_pattern[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

/* Digits goes by the tables of the Rust compiler, which have the numbers of Unicode 17 too. */
#define DIGIT "[\\p{N}\\x{11de0}-\\x{11de9}\\x{16ff4}-\\x{16ff6}]"

/* Whitespace has the \w of Rust's regex crate, and Punctuation the categories of Unicode 8. */
#define WORD                                                                                               \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\u200c\u200d\u24b6-\u24e9\U0001f130-\U0001f149\U0001f150-\U0001f169" \
    "\U0001f170-\U0001f189"
static const char punctuation_pattern[] =
    "(?![\u061d\u09fd\u0a76\u0c77\u0c84\u1b4e\u1b4f\u1b7d-\u1b7f\u2e43-\u2e5d\U00010d6e\U00010ead"
    "\U00010f55-\U00010f89\U000113d4-\U0001145d\U00011660-\U000116b9\U0001183b-\U00011fff\U00012ff1\U00012ff2"
    "\U00016d6d-\U00016fe2\U0001e5ff\U0001e95e\U0001e95f])[\\p{P}$+<=>^`|~\u166d\U000111c9]";

static bool set_pattern(struct pre_tokenizer_step *step, struct span source, bool is_literal,
                        struct loading *loading)
{
    digest_text(loading, source);
    digest_number(loading, is_literal);
    step->pattern = pattern_compile(source, is_literal, loading->err);
    return step->pattern != NULL;
}

static bool load_behavior(struct pre_tokenizer_step *step, struct span name, struct loading *loading)
{
    static const char *const names[] = {
        [SPLIT_ISOLATED] = "Isolated",
        [SPLIT_REMOVED] = "Removed",
        [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
        [SPLIT_CONTIGUOUS] = "Contiguous",
    };
    digest_text(loading, name);
    for (step->behavior = 0; step->behavior < COUNT_OF(names); step->behavior++)
        if (span_is(name, names[step->behavior])) return true;
    return error_set(loading->err, ERROR_INVALID, "behavior: \"%.*s\" is unknown", SPAN_EXCERPT(name));
}

static bool load_split(struct pre_tokenizer_step *step, const struct json_object *json,
                       struct loading *loading)
{
    const struct json_object *pattern = json_member(json, "pattern");
    struct json_object *literal = json_member(pattern, "String");
    const struct span source = json_span(literal ? literal : json_member(pattern, "Regex"));
    return (load_behavior(step, json_span(json_member(json, "behavior")), loading) &&
            load_flag(loading, json, "invert", &step->invert) &&
            set_pattern(step, source, literal != NULL, loading)) ||
           error_prefix(loading->err, "Split");
}

static bool load_digits(struct pre_tokenizer_step *step, const struct json_object *json,
                        struct loading *loading)
{
    bool individual = false;
    return load_flag(loading, json, "individual_digits", &individual) &&
           set_pattern(step, span_of(individual ? DIGIT : DIGIT "+"), false, loading);
}

static bool load_byte_level(struct pre_tokenizer_step *step, const struct json_object *json,
                            struct loading *loading)
{
    bool add_prefix_space = true, use_regex = true;
    if (!load_flag(loading, json, "add_prefix_space", &add_prefix_space) ||
        !load_flag(loading, json, "use_regex", &use_regex))
        return false;
    if (add_prefix_space) step->spaces = (struct metaspace){span_of(" "), PREPEND_ALWAYS};
    step->spells_bytes = true;
    return !use_regex || set_pattern(step, span_of(gpt2_pattern), false, loading);
}

static bool load_spaces(struct pre_tokenizer_step *step, const struct json_object *json,
                        struct loading *loading)
{
    bool split = true;
    step->behavior = SPLIT_MERGED_WITH_NEXT;
    return load_metaspace(loading, json, &step->spaces) && load_flag(loading, json, "split", &split) &&
           (!split || set_pattern(step, step->spaces.symbol, true, loading));
}

static bool load_punctuation(struct pre_tokenizer_step *step, const struct json_object *json,
                             struct loading *loading)
{
    struct span behavior = span_of("Isolated");
    return (json_get_span(json, "behavior", &behavior, loading->err) &&
            load_behavior(step, behavior, loading) &&
            set_pattern(step, span_of(punctuation_pattern), false, loading)) ||
           error_prefix(loading->err, "Punctuation");
}

/* The steps that drop what lies between words. */
static bool load_separator(struct pre_tokenizer_step *step, const struct json_object *json,
                           struct loading *loading)
{
    step->behavior = SPLIT_REMOVED;
    step->invert = step_is(json, "Whitespace");
    if (step->invert) return set_pattern(step, span_of("[" WORD "]+|[^" WORD "\\s]+"), false, loading);
    if (step_is(json, "WhitespaceSplit")) return set_pattern(step, span_of("\\s+"), false, loading);
    struct span delimiter;
    return (load_text(loading, json, "delimiter", &delimiter) &&
            set_pattern(step, delimiter, true, loading)) ||
           error_prefix(loading->err, "CharDelimiterSplit");
}

static bool load_step(struct pre_tokenizer_step *step, const struct json_object *json,
                      struct loading *loading)
{
    if (step_is(json, "Split")) return load_split(step, json, loading);
    if (step_is(json, "Digits")) return load_digits(step, json, loading);
    if (step_is(json, "ByteLevel")) return load_byte_level(step, json, loading);
    if (step_is(json, "Metaspace")) return load_spaces(step, json, loading);
    if (step_is(json, "Punctuation")) return load_punctuation(step, json, loading);
    if (step_is(json, "Whitespace") || step_is(json, "WhitespaceSplit") ||
        step_is(json, "CharDelimiterSplit"))
        return load_separator(step, json, loading);
    return refuse_step(loading, json,
                       "ByteLevel, Split, Digits, Metaspace, Punctuation, Whitespace, WhitespaceSplit and "
                       "CharDelimiterSplit");
}

bool pre_tokenizer_load(struct pre_tokenizer *pre_tokenizer, struct json_object *section,
                        struct loading *loading)
{
    struct step_list list;
    if (!load_steps(loading, section, "pretokenizers", &list)) return false;
    size_t respacing_steps = 0, spelling_steps = 0;
    for (size_t i = 0; i < list.count; i++) {
        struct pre_tokenizer_step *step = &pre_tokenizer->steps[pre_tokenizer->step_count++];
        if (!load_step(step, list.steps[i], loading)) return false;
        respacing_steps += step->spaces.symbol.size > 0;
        spelling_steps += step->spells_bytes;
    }
    return (respacing_steps <= 1 && spelling_steps <= 1) ||
           error_set(loading->err, ERROR_UNSUPPORTED, "a second ByteLevel or Metaspace is not supported");
}

void pre_tokenizer_free(struct pre_tokenizer *pre_tokenizer)
{
    for (size_t i = 0; i < pre_tokenizer->step_count; i++) pattern_destroy(pre_tokenizer->steps[i].pattern);
}

/* One step's way through one text, which it sees as a row of parts that do or do not match. */
struct cut {
    struct word_splitter *splitter;
    const struct pre_tokenizer_step *step;
    struct span text;
    bool at_start;
    size_t word_start, word_end; /* The parts that are not yet handed on. */
    bool last_matched;
};

static bool run_step(struct word_splitter *splitter, const struct pre_tokenizer_step *step, struct span text,
                     bool at_start);

static bool hand_on(struct cut *cut)
{
    struct span word = {cut->text.data + cut->word_start, cut->word_end - cut->word_start};
    const bool at_start = cut->at_start && cut->word_start == 0;
    cut->word_start = cut->word_end;
    if (word.size == 0 || (cut->step->behavior == SPLIT_REMOVED && cut->last_matched)) return true;
    if (cut->step->spells_bytes) {
        buffer_truncate(&cut->splitter->spelled, 0);
        byte_alphabet_encode(&cut->splitter->spelled, word);
        word = buffer_span(&cut->splitter->spelled);
    }
    return run_step(cut->splitter, cut->step + 1, word, at_start);
}

static bool parts_join(enum split_behavior behavior, bool first_matched, bool second_matched)
{
    switch (behavior) {
    case SPLIT_MERGED_WITH_PREVIOUS: return !first_matched && second_matched;
    case SPLIT_MERGED_WITH_NEXT: return first_matched && !second_matched;
    case SPLIT_CONTIGUOUS: return first_matched == second_matched;
    default: return false;
    }
}

static bool add_part(struct cut *cut, size_t end, bool matched)
{
    matched ^= cut->step->invert;
    if (!parts_join(cut->step->behavior, cut->last_matched, matched) && !hand_on(cut)) return false;
    cut->word_end = end;
    cut->last_matched = matched;
    return true;
}

static bool add_matches(struct cut *cut)
{
    for (size_t from = 0; from < cut->text.size;) {
        struct match match;
        if (!pattern_find(cut->step->pattern, cut->splitter->matcher, cut->text, from, &match,
                          cut->splitter->err))
            return false;
        if (match.start >= cut->text.size) break;
        size_t skipped = 0;
        if (match.start == match.end) utf8_decode(span_from(cut->text, match.end), &skipped);
        from = match.end + skipped;
        if (match.end == cut->word_end) continue; /* An empty match cannot touch the one before. */
        if (match.start > cut->word_end && !add_part(cut, match.start, false)) return false;
        if (!add_part(cut, match.end, true)) return false;
    }
    return true;
}

static struct span respace(const struct metaspace *spaces, struct span text, bool at_start,
                           struct marked_buffer *out)
{
    const bool wants_space =
        spaces->prepend == PREPEND_ALWAYS || (spaces->prepend == PREPEND_FIRST && at_start);
    const bool has_space = text.data[0] == ' ' || span_starts_with(text, spaces->symbol);
    marked_truncate(out, 0);
    if (wants_space && !has_space) marked_append(out, unmarked(spaces->symbol));
    replacement_apply((struct replacement){span_of(" "), spaces->symbol}, unmarked(text), out);
    return buffer_span(&out->text);
}

static bool run_step(struct word_splitter *splitter, const struct pre_tokenizer_step *step, struct span text,
                     bool at_start)
{
    const struct pre_tokenizer *pre_tokenizer = splitter->pre_tokenizer;
    if (step == pre_tokenizer->steps + pre_tokenizer->step_count)
        return splitter->take_word(splitter->context, text);
    if (step->spaces.symbol.size) text = respace(&step->spaces, text, at_start, &splitter->respaced);
    struct cut cut = {.splitter = splitter, .step = step, .text = text, .at_start = at_start};
    if (step->pattern && !add_matches(&cut)) return false;
    return (cut.word_end == text.size || add_part(&cut, text.size, false)) && hand_on(&cut);
}

bool word_splitter_run(struct word_splitter *splitter, struct span text, bool at_start)
{
    return text.size == 0 || run_step(splitter, splitter->pre_tokenizer->steps, text, at_start);
}

void word_splitter_free(struct word_splitter *splitter)
{
    pattern_matcher_destroy(splitter->matcher);
    marked_free(&splitter->respaced);
    buffer_free(&splitter->spelled);
}
