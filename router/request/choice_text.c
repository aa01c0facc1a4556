#include "router/request/choice_text.h"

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

/* Returns the size of the longest string that `byte` completes, or 0. */
static size_t match_byte(struct choice_text *choice, const struct stop_rules *rules, char byte)
{
    size_t completed = 0;
    for (uint32_t i = 0; i < rules->string_count; i++) {
        const struct stop_string *string = &rules->strings[i];
        uint16_t matched = extend_match(string, choice->matched_bytes[i], byte);
        if (matched == string->text.size) {
            completed = MAX(completed, matched);
            matched = string->borders[matched];
        }
        choice->matched_bytes[i] = matched;
    }
    return completed;
}

/* Searches the held text from `first` on, and cuts it at the first match that counts. */
static bool cut_at_match(struct choice_text *choice, const struct stop_rules *rules, size_t first)
{
    for (size_t at = first; at < choice->held.size; at++) {
        const size_t completed = match_byte(choice, rules, choice->held.data[at]);
        if (completed == 0 || choice->token_count <= rules->min_tokens) continue;
        buffer_truncate(&choice->held, at + 1 - (rules->include_match ? 0 : completed));
        return true;
    }
    return false;
}

static size_t undecided_bytes(const struct choice_text *choice, const struct stop_rules *rules)
{
    size_t longest = 0;
    for (uint32_t i = 0; i < rules->string_count; i++) longest = MAX(longest, choice->matched_bytes[i]);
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
                    const struct span *token_texts)
{
    if (count >= rules->max_tokens || ending_by_id(rules, id) != FINISH_NONE) return true;
    for (uint32_t i = 0; i < rules->string_count; i++)
        if (may_complete(&rules->strings[i], token_texts[id])) return true;
    return false;
}

enum finish_reason choice_text_add(struct choice_text *choice, const struct stop_rules *rules, uint32_t id,
                                   struct span piece, struct buffer *released)
{
    enum finish_reason reason = ending_by_id(rules, id);
    const bool at_length = ++choice->token_count >= rules->max_tokens;
    if (reason == FINISH_NONE) buffer_append(&choice->partial, piece);

    const size_t searched = choice->held.size;
    const bool more_follows = reason == FINISH_NONE && !at_length;
    buffer_drop_front(&choice->partial,
                      utf8_repair(&choice->held, buffer_span(&choice->partial), more_follows));
    choice->characters += utf8_length(span_from(buffer_span(&choice->held), searched));

    if (cut_at_match(choice, rules, searched) && reason == FINISH_NONE) reason = FINISH_STOP_STRING;
    if (at_length && reason == FINISH_NONE) reason = FINISH_LENGTH;

    const size_t decided = choice->held.size - (reason == FINISH_NONE ? undecided_bytes(choice, rules) : 0);
    buffer_append(released, (struct span){choice->held.data, decided});
    buffer_drop_front(&choice->held, decided);
    return reason;
}

enum finish_reason choice_text_resume(struct choice_text *choice, const struct stop_rules *rules,
                                      struct ids tokens, const struct span *token_texts)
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
}
