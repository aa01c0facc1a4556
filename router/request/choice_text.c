#include "router/request/choice_text.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "common/utf8.h"

/* One step of Knuth, Morris and Pratt's search: how much of the string the text ends with after `byte`. */
static uint16_t extend_match(const struct stop_string *string, uint16_t matched, char byte)
{
    while (matched > 0 && (matched == string->text.size || string->text.data[matched] != byte))
        matched = string->borders[matched];
    return (uint16_t)(matched + (string->text.data[matched] == byte));
}

struct stop_string stop_string_create(struct span text, struct arena *arena)
{
    uint16_t *borders = ARENA_ARRAY(arena, uint16_t, text.size + 1);
    const struct stop_string string = {arena_copy(arena, text), borders};
    for (size_t i = 1; i < text.size; i++) borders[i + 1] = extend_match(&string, borders[i], text.data[i]);
    return string;
}

/* A string is also shown those skipped tokens that it spells, so a match can be longer than its text. */
struct searched_bytes {
    uint32_t count;
    bool skipped[MAX_STOP_STRING_BYTES]; /* A ring. */
};

/* How many of the last `bytes` that string `number` was shown are in the text. */
static size_t bytes_in_text(const struct choice_text *choice, uint32_t number, size_t bytes)
{
    if (!choice->searched) return bytes;
    const struct searched_bytes *searched = &choice->searched[number];
    size_t in_text = 0;
    for (uint32_t back = 1; back <= bytes; back++)
        in_text += !searched->skipped[(searched->count - back) % MAX_STOP_STRING_BYTES];
    return in_text;
}

struct match {
    bool found;
    size_t text_bytes; /* Of the longest. */
};

static void match_byte(struct choice_text *choice, const struct stop_rules *rules, uint32_t number, char byte,
                       bool skipped, struct match *match)
{
    const struct stop_string *string = &rules->strings[number];
    if (choice->searched) {
        struct searched_bytes *searched = &choice->searched[number];
        searched->skipped[searched->count++ % MAX_STOP_STRING_BYTES] = skipped;
    }
    const uint16_t matched = extend_match(string, choice->matched_bytes[number], byte);
    const bool is_whole = matched == string->text.size;
    choice->matched_bytes[number] = is_whole ? string->borders[matched] : matched;
    if (is_whole && choice->token_count > rules->min_tokens)
        *match = (struct match){true, MAX(match->text_bytes, bytes_in_text(choice, number, matched))};
}

static bool cut_at(struct choice_text *choice, const struct stop_rules *rules, size_t end, struct match match)
{
    if (match.found) buffer_truncate(&choice->held, end - (rules->include_match ? 0 : match.text_bytes));
    return match.found;
}

/* Searches the held text from `first` on, and cuts it at the first match that counts. */
static bool cut_at_match(struct choice_text *choice, const struct stop_rules *rules, size_t first)
{
    for (size_t at = first; at < choice->held.size; at++) {
        struct match match = {0};
        for (uint32_t i = 0; i < rules->string_count; i++)
            match_byte(choice, rules, i, choice->held.data[at], false, &match);
        if (cut_at(choice, rules, at + 1, match)) return true;
    }
    return false;
}

static bool spells(const struct stop_string *string, struct span piece)
{
    return piece.size > 0 && memmem(string->text.data, string->text.size, piece.data, piece.size);
}

static bool any_spells(const struct stop_rules *rules, struct span piece)
{
    for (uint32_t i = 0; i < rules->string_count; i++)
        if (spells(&rules->strings[i], piece)) return true;
    return false;
}

/* The same for a token that the text skips. */
static bool cut_at_skipped(struct choice_text *choice, const struct stop_rules *rules, struct span piece)
{
    if (!choice->searched) choice->searched = NEW_ARRAY(struct searched_bytes, rules->string_count);
    struct match match = {0};
    for (uint32_t i = 0; i < rules->string_count; i++) {
        if (!spells(&rules->strings[i], piece)) continue;
        for (size_t at = 0; at < piece.size; at++) match_byte(choice, rules, i, piece.data[at], true, &match);
    }
    return cut_at(choice, rules, choice->held.size, match);
}

static size_t undecided_bytes(const struct choice_text *choice, const struct stop_rules *rules)
{
    size_t longest = 0;
    for (uint32_t i = 0; i < rules->string_count; i++)
        longest = MAX(longest, bytes_in_text(choice, i, choice->matched_bytes[i]));
    return longest;
}

static enum finish_reason ending_by_id(const struct stop_rules *rules, uint32_t id)
{
    if (ids_contain(rules->eos_ids, id)) return FINISH_END_OF_SEQUENCE;
    return ids_contain(rules->token_ids, id) ? FINISH_STOP_TOKEN : FINISH_NONE;
}

/* An ASCII byte is searched with the token that has it. Others may be held back, or come from a repair. */
static bool may_complete(const struct stop_string *string, struct span piece)
{
    const uint8_t last = (uint8_t)string->text.data[string->text.size - 1];
    return last >= 0x80 || (piece.size > 0 && memchr(piece.data, last, piece.size));
}

bool choice_may_end(const struct stop_rules *rules, uint32_t count, uint32_t id,
                    const struct token_text *token_texts)
{
    if (count >= rules->max_tokens || ending_by_id(rules, id) != FINISH_NONE) return true;
    for (uint32_t i = 0; i < rules->string_count; i++)
        if (may_complete(&rules->strings[i], token_texts[id].piece)) return true;
    return false;
}

enum finish_reason choice_text_add(struct choice_text *choice, const struct stop_rules *rules, uint32_t id,
                                   struct token_text text, struct buffer *released)
{
    enum finish_reason reason = ending_by_id(rules, id);
    const bool at_length = ++choice->token_count >= rules->max_tokens;
    const bool is_skipped = text.is_special && !rules->shows_special_tokens;
    const bool shows_ending = rules->include_match && rules->shows_special_tokens;
    const bool is_searched_apart = reason == FINISH_NONE && is_skipped && any_spells(rules, text.piece);
    if (reason == FINISH_NONE ? !is_skipped : shows_ending) buffer_append(&choice->partial, text.piece);

    const size_t searched = choice->held.size;
    const bool breaks_text = is_searched_apart || (is_skipped && rules->breaks_at_skipped);
    const bool more_follows = reason == FINISH_NONE && !at_length && !breaks_text;
    buffer_drop_front(&choice->partial,
                      utf8_repair(&choice->held, buffer_span(&choice->partial), more_follows));
    choice->bytes += choice->held.size - searched;
    choice->characters += utf8_length(span_from(buffer_span(&choice->held), searched));

    const bool matched = cut_at_match(choice, rules, searched) ||
                         (is_searched_apart && cut_at_skipped(choice, rules, text.piece));
    if (matched && reason == FINISH_NONE) reason = FINISH_STOP_STRING;
    if (at_length && reason == FINISH_NONE) reason = FINISH_LENGTH;

    const size_t decided = choice->held.size - (reason == FINISH_NONE ? undecided_bytes(choice, rules) : 0);
    buffer_append(released, (struct span){choice->held.data, decided});
    buffer_drop_front(&choice->held, decided);
    return reason;
}

enum finish_reason choice_text_resume(struct choice_text *choice, const struct stop_rules *rules,
                                      struct ids tokens, const struct token_text *token_texts)
{
    enum finish_reason reason = rules->max_tokens == 0 ? FINISH_LENGTH : FINISH_NONE;
    struct buffer sent = {0};
    for (uint32_t i = 0; i < tokens.count && reason == FINISH_NONE; i++)
        reason = choice_text_add(choice, rules, tokens.ids[i], token_texts[tokens.ids[i]], &sent);
    buffer_free(&sent);
    return reason;
}

void choice_text_free(struct choice_text *choice)
{
    buffer_free(&choice->partial);
    buffer_free(&choice->held);
    free(choice->searched);
}
