/* Follows tokens through a grammar. xgrammar's matcher takes text; ids without a piece, which it refuses
 * even where a grammar names them, go straight to the Earley parser beneath it. */
#include <algorithm>

#include "router/grammar/shim_types.h"

using namespace xgrammar;

struct shim_parser {
    const shim_grammar *grammar;
    GrammarMatcher matcher;
    std::vector<bool> took_text; /* For each id accepted. */
};

namespace
{

/* Names the protected members. */
struct Members : EarleyParser {
    static constexpr auto rows = &Members::scanable_state_history_;
    static constexpr auto parent_rows = &Members::rule_id_to_completable_states_;
    static constexpr auto completions = &Members::is_completed_;
    static constexpr auto queue = &Members::tmp_process_state_queue_;
    static constexpr auto new_row = &Members::tmp_states_to_be_added_;
    static constexpr auto advance_by_id = &Members::AdvanceAtomicToken;
    static constexpr auto state_flags = &Members::GetFsmStateFlags;
};

/* No header defines the matcher's implementation, whose only base is the parser. */
EarleyParser &earley_of(const GrammarMatcher &matcher)
{
    return *reinterpret_cast<EarleyParser *>(const_cast<GrammarMatcher::Impl *>(matcher.ImplPtr()));
}

/* There is a row for each position in the input. This one holds the states that can take more. */
auto last_row(EarleyParser &earley)
{
    return (earley.*Members::rows).Back();
}

template <typename Rows> size_t item_count(const Rows &rows)
{
    return rows.indptr()[rows.size()];
}

template <typename Item> size_t reserved_bytes(const Compact2DArray<Item> &rows)
{
    return (rows.*std::get<0>(member_trait<Compact2DArray<Item>>::members)).capacity() * sizeof(Item);
}

void keep_rows(EarleyParser &earley, int32_t count)
{
    (earley.*Members::rows).PopBack((earley.*Members::rows).size() - count);
    (earley.*Members::parent_rows).PopBack((earley.*Members::parent_rows).size() - count);
    (earley.*Members::completions).resize(count);
}

/* An exception leaves rows half made and states queued, but never touches an earlier row. */
template <typename Action> shim_result within_work(shim_parser *parser, int64_t *work, Action action)
{
    EarleyParser &earley = earley_of(parser->matcher);
    const int32_t row_count = (earley.*Members::rows).size();
    try {
        const WorkLimit limit(work);
        return action(earley) ? SHIM_DONE : SHIM_REFUSED;
    } catch (...) {
        keep_rows(earley, row_count);
        while (!(earley.*Members::queue).empty()) (earley.*Members::queue).pop();
        return SHIM_OUT_OF_WORK;
    }
}

bool has_piece(const shim_grammar *grammar, uint32_t id)
{
    return !grammar->vocabulary.GetDecodedVocab()[id].empty();
}

/* Visits the ids that the grammar names as able to come next. */
template <typename Visitor>
void visit_named_ids(const shim_grammar *grammar, EarleyParser &earley, Visitor visit)
{
    const CompactFSM &automaton = grammar->compiled->grammar->complete_fsm;
    if (!grammar->compiled->grammar->has_token_edges) return;
    for (const ParserState &state : last_row(earley))
        for (const FSMEdge &edge : automaton.GetEdges(state.element_id)) {
            if (!edge.IsToken()) continue;
            const auto ids = automaton.GetTokenEdgeInfo(edge.GetAuxIndex());
            Spend(ids.Count());
            std::for_each(ids.TokenIds(), ids.TokenIds() + ids.Count(), visit);
        }
}

/* Merging the states' masks takes loops that xgrammar does not count. */
void spend_on_masks(const shim_grammar *grammar, EarleyParser &earley, int64_t word_count)
{
    for (const ParserState &state : last_row(earley)) {
        const AdaptiveTokenMask &mask = grammar->compiled->adaptive_token_mask_cache.at(state);
        const size_t bitsets = (mask.accepted_bitset.Size() > 0) + !mask.repeat_interior_bitsets.empty();
        Spend(static_cast<int64_t>(bitsets * word_count / 4 + mask.accepted_indices.size() +
                                   mask.rejected_indices.size() + mask.uncertain_indices.size()));
        if (!mask.repeat_exit_tokens.empty())
            Spend(static_cast<int64_t>(mask.repeat_exit_tokens.size()) *
                  (earley.*Members::parent_rows)[state.rule_start_pos].size());
    }
}

/* A token is uncertain if it may run past the end of a state's rule. Only those are tried one by one. */
bool has_costly_mask(const shim_grammar *grammar, EarleyParser &earley)
{
    constexpr size_t MOST_CHEAP_TOKENS = 16;
    size_t count = 0;
    for (const ParserState &state : last_row(earley))
        count += grammar->compiled->adaptive_token_mask_cache.at(state).uncertain_indices.size();
    return count > MOST_CHEAP_TOKENS;
}

/* Lists the last row's states, and then the parents of each rule that is open. Positions are numbered as they
 * are met, so that the same situation reads the same anywhere in an output. */
class Description
{
  public:
    Description(int32_t *words, size_t most) : words_(words), most_(most)
    {
    }

    size_t write(EarleyParser &earley)
    {
        add(last_row(earley).size());
        for (const ParserState &state : last_row(earley)) add(state);
        for (size_t i = 0; i < open_rules_.size() && count_ <= most_; i++) {
            const auto [rule_id, position] = open_rules_[i];
            const auto parents = (earley.*Members::parent_rows)[position];
            for (const auto &[child_rule_id, parent] : parents)
                if (child_rule_id == rule_id) add(parent);
            add(-1 - parents.size());
        }
        return count_ <= most_ ? count_ : 0;
    }

  private:
    template <typename T> static int32_t number(std::vector<T> &met, T item)
    {
        const auto index = std::find(met.begin(), met.end(), item) - met.begin();
        Spend(index);
        if (static_cast<size_t>(index) == met.size()) met.push_back(item);
        return static_cast<int32_t>(index);
    }

    void add(int32_t word)
    {
        if (count_++ < most_) words_[count_ - 1] = word;
    }

    /* Its other members follow from these, in a grammar without budgets. */
    void add(const ParserState &state)
    {
        if (count_ > most_) return;
        const bool has_parents = state.rule_start_pos != ParserState::kNoPrevInputPos;
        add(state.element_id);
        add(state.repeat_count);
        add(has_parents ? number(positions_, state.rule_start_pos) : -1);
        if (has_parents) number(open_rules_, {state.rule_id, state.rule_start_pos});
    }

    int32_t *words_;
    size_t most_, count_ = 0;
    std::vector<int32_t> positions_;
    std::vector<std::pair<int32_t, int32_t>> open_rules_;
};

/* The only byte that can come next, or -1. */
int forced_byte(const CompactFSM &automaton, EarleyParser &earley)
{
    if (earley.IsCompleted()) return -1;
    int byte = -1;
    for (const ParserState &state : last_row(earley))
        for (const FSMEdge &edge : automaton.GetEdges(state.element_id)) {
            if (edge.IsToken() || edge.IsExcludeToken()) return -1;
            if (!edge.IsCharRange()) continue;
            if (edge.min != edge.max || (byte >= 0 && byte != edge.min)) return -1;
            byte = edge.min;
        }
    return byte;
}

} // namespace

GrammarMatcher start_matcher(const CompiledGrammar &compiled, int64_t work)
{
    GrammarMatcher matcher = [&] {
        const WorkLimit limit(&work);
        return GrammarMatcher(compiled);
    }();
    /* A parser would otherwise work these out as it met them, and its work would depend on past drafts. */
    for (int32_t rule_id = 0; rule_id < compiled->grammar->NumRules(); rule_id++) {
        std::unordered_set<int> states;
        compiled->grammar->per_rule_fsms[rule_id]->GetFsm().GetReachableStates(&states);
        for (const int state : states) (earley_of(matcher).*Members::state_flags)(rule_id, state);
    }
    return matcher;
}

shim_parser *shim_parser_create(const shim_grammar *grammar) noexcept
{
    /* NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): it stops the process, as memory_allocate does. */
    return new shim_parser{grammar, grammar->start.Fork(), {}};
}

void shim_parser_destroy(shim_parser *parser) noexcept
{
    delete parser;
}

shim_result shim_parser_accept(shim_parser *parser, uint32_t id, int64_t *work) noexcept
{
    const bool is_text = has_piece(parser->grammar, id);
    const shim_result result = within_work(parser, work, [&](EarleyParser &earley) {
        if (is_text) return parser->matcher.AcceptToken(static_cast<int32_t>(id));
        bool is_named = false;
        visit_named_ids(parser->grammar, earley, [&](uint32_t named) { is_named |= named == id; });
        return is_named && (earley.*Members::advance_by_id)(static_cast<int32_t>(id), false, 0);
    });
    if (result == SHIM_DONE) parser->took_text.push_back(is_text);
    return result;
}

shim_result shim_parser_fill_mask(shim_parser *parser, uint32_t *words, int64_t *work) noexcept
{
    int64_t word_count = GetBitmaskSize(parser->grammar->vocabulary.GetVocabSize());
    DLTensor mask = {words, {kDLCPU, 0}, 1, GetBitmaskDLType(), &word_count, nullptr, 0};
    return within_work(parser, work, [&](EarleyParser &earley) {
        spend_on_masks(parser->grammar, earley, word_count);
        parser->matcher.FillNextTokenBitmask(&mask);
        visit_named_ids(parser->grammar, earley, [&](uint32_t id) { words[id / 32] |= 1U << id % 32; });
        return true;
    });
}

size_t shim_parser_describe(shim_parser *parser, int32_t *words, size_t most, int64_t *work) noexcept
{
    size_t count = 0;
    within_work(parser, work, [&](EarleyParser &earley) {
        if (has_costly_mask(parser->grammar, earley)) count = Description(words, most).write(earley);
        return true;
    });
    return count;
}

void shim_parser_roll_back(shim_parser *parser) noexcept
{
    if (parser->took_text.back())
        parser->matcher.Rollback(1);
    else
        earley_of(parser->matcher).PopLastStates(1);
    parser->took_text.pop_back();
}

bool shim_parser_is_complete(const shim_parser *parser) noexcept
{
    return parser->matcher.IsCompleted();
}

size_t shim_parser_state_count(const shim_parser *parser) noexcept
{
    const EarleyParser &earley = earley_of(parser->matcher);
    return item_count(earley.*Members::rows) + item_count(earley.*Members::parent_rows);
}

size_t shim_parser_bytes(const shim_parser *parser) noexcept
{
    const EarleyParser &earley = earley_of(parser->matcher);
    return reserved_bytes(earley.*Members::rows) + reserved_bytes(earley.*Members::parent_rows) +
           (earley.*Members::new_row).capacity() * sizeof(ParserState);
}

size_t shim_parser_forced_text(shim_parser *parser, char *text, size_t most, int64_t work,
                               bool *ends) noexcept
{
    const CompactFSM &automaton = parser->grammar->compiled->grammar->complete_fsm;
    size_t size = 0;
    *ends = false;
    within_work(parser, &work, [&](EarleyParser &earley) {
        for (int byte; size < most && (byte = forced_byte(automaton, earley)) >= 0 && earley.Advance(byte);)
            text[size++] = static_cast<char>(byte);
        *ends = last_row(earley).size() == 0;
        earley.PopLastStates(static_cast<int32_t>(size));
        return true;
    });
    return size;
}
