#include "router/grammar/shim_paths.h"

#include <grammar_impl.h>

#include <set>

using namespace xgrammar;

namespace
{

constexpr int32_t NO_REPEAT = -1;

thread_local Paths *current;

const CompactFSMWithStartEnd &automaton_of(const Grammar &grammar, int32_t rule_id)
{
    return grammar->per_rule_fsms[rule_id]->GetFsm();
}

/* The end of a repetition's body is also its start. */
int32_t state_after(const Grammar &grammar, const FSMEdge &edge, int32_t repeat)
{
    if (repeat == NO_REPEAT) return edge.target;
    const auto &body = automaton_of(grammar, grammar->complete_fsm.GetRepeatEdgeInfo(repeat).RuleId());
    return body.IsEndState(edge.target) ? body.GetStart() : edge.target;
}

/* Visits the edges that take a byte from here. It enters rules, but does not return from them. */
template <typename Visitor>
void visit_steps(const Grammar &grammar, std::pair<int32_t, int32_t> start, Visitor visit)
{
    std::vector pending{start};
    std::set seen{start};
    const auto reach = [&](int32_t state, int32_t repeat) {
        if (seen.emplace(state, repeat).second) pending.emplace_back(state, repeat);
    };
    while (!pending.empty()) {
        const auto [state, repeat] = pending.back();
        pending.pop_back();
        for (const FSMEdge &edge : grammar->complete_fsm.GetEdges(state)) {
            if (edge.IsCharRange()) visit(edge, repeat);
            if (edge.IsEpsilon()) reach(edge.target, repeat);
            if (edge.IsRuleRef()) reach(automaton_of(grammar, edge.GetRefRuleId()).GetStart(), NO_REPEAT);
            if (!edge.IsRepeatRef()) continue;
            const auto counts = grammar->complete_fsm.GetRepeatEdgeInfo(edge.GetAuxIndex());
            if (counts.Upper() > 0)
                reach(automaton_of(grammar, counts.RuleId()).GetStart(), edge.GetAuxIndex());
            if (counts.Lower() == 0) reach(edge.target, repeat);
        }
    }
}

} // namespace

/* scripts/setup-xgrammar makes the compiler call this. */
namespace xgrammar
{
bool HasPath(const Grammar &grammar, int32_t state, const std::string &token);
}

bool xgrammar::HasPath(const Grammar &grammar, int32_t state, const std::string &token)
{
    return current->leads_through(grammar, state, token);
}

Paths::Paths() : rows_(1)
{
    current = this;
}

Paths::~Paths()
{
    current = nullptr;
}

uint16_t Paths::row_of(const Grammar &grammar, Place place)
{
    if (const auto found = places_.find(place); found != places_.end()) return found->second;
    if (rows_.size() > UINT16_MAX) return 0;
    const bool is_counted = place.second != NO_REPEAT;
    const size_t most = is_counted ? grammar->complete_fsm.GetRepeatEdgeInfo(place.second).Upper() : SIZE_MAX;
    rows_.push_back({place, most, false, {}});
    return places_[place] = static_cast<uint16_t>(rows_.size() - 1);
}

/* Where a byte has several edges, any one will do. That with the highest count serves the most tokens. */
void Paths::fill(const Grammar &grammar, uint16_t row)
{
    visit_steps(grammar, rows_[row].place, [&](const FSMEdge &edge, int32_t repeat) {
        const uint16_t target = row_of(grammar, {state_after(grammar, edge, repeat), repeat});
        for (int byte = edge.min; byte <= std::min<int>(edge.max, UINT8_MAX); byte++) {
            uint16_t &next = rows_[row].next[byte];
            if (rows_[target].most_bytes > rows_[next].most_bytes) next = target;
        }
    });
    rows_[row].is_filled = true;
}

bool Paths::leads_through(const Grammar &grammar, int32_t state, const std::string &token)
{
    /* A lazy rule leaves its edges as soon as it can end. */
    for (int32_t rule_id = 0; last_state_ < 0 && rule_id < grammar->NumRules(); rule_id++)
        has_lazy_rule_ |= grammar->GetRule(rule_id).is_lazy;
    if (std::exchange(last_state_, state) != state)
        last_start_ = has_lazy_rule_ ? 0 : row_of(grammar, {state, NO_REPEAT});
    uint16_t row = last_start_;
    for (size_t at = 0; row != 0 && at < token.size(); at++) {
        if (!rows_[row].is_filled) fill(grammar, row);
        row = rows_[row].next[static_cast<uint8_t>(token[at])];
        if (token.size() - at > rows_[row].most_bytes) return false;
    }
    return row != 0;
}
