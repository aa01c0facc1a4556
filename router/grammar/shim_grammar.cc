/* Compiles grammars, and carries them between processes. xgrammar's own serialization repeats the whole
 * automaton for every rule, and so grows with the square of a schema. */
#include <algorithm>
#include <cstring>

#include "router/grammar/shim_paths.h"
#include "router/grammar/shim_types.h"

using namespace xgrammar;

/* Its messages quote the user's text, so none may reach the log. */
void xgrammar::LogMessageImpl(const std::string &, int, int, const std::string &)
{
}

/* The condition that a failed check begins with would tell a user nothing. */
void xgrammar::LogFatalImpl(const std::string &, int, const std::string &message)
{
    const std::string condition_end = ") is false: ";
    const size_t at = message.rfind("Check failed: ", 0) == 0 ? message.find(condition_end) : message.npos;
    throw std::runtime_error(at == message.npos ? message : message.substr(at + condition_end.size()));
}

namespace
{

struct TooLarge {
};

/* One description of the bytes serves both directions. */
class Archive
{
  public:
    Archive(buffer *out, size_t most_bytes) : out_(out), most_bytes_(most_bytes)
    {
    }
    explicit Archive(span in) : in_(in.data)
    {
    }

    void carry(CompiledGrammar::Impl &compiled)
    {
        carry(*compiled.grammar.ImplPtr());
        auto &masks = compiled.adaptive_token_mask_cache;
        const size_t count = carried(masks.size());
        if (in_)
            for (size_t i = 0; i < count; i++) carry_mask(masks[carried(ParserState())]);
        else
            for (auto &[state, mask] : masks) {
                carried(state);
                carry_mask(mask);
            }
    }

  private:
    void carry_bytes(void *data, size_t size)
    {
        if (size == 0) return;
        if (in_) {
            memcpy(data, std::exchange(in_, in_ + size), size);
        } else {
            if (out_->size + size > most_bytes_) throw TooLarge();
            buffer_append(out_, span{static_cast<char *>(data), size});
        }
    }

    /* Returns what was read, or else the value that it wrote. */
    template <typename T> T carried(T value)
    {
        carry(value);
        return value;
    }

    template <typename T> void carry(T &value)
    {
        if constexpr (std::is_trivially_copyable_v<T>)
            carry_bytes(&value, sizeof value);
        else
            std::apply([&](auto... members) { (carry(value.*members), ...); }, member_trait<T>::members);
    }

    template <typename T> void carry(std::vector<T> &items)
    {
        items.resize(carried(items.size()));
        if constexpr (std::is_trivially_copyable_v<T>)
            carry_bytes(items.data(), items.size() * sizeof(T));
        else
            for (T &item : items) carry(item);
    }

    void carry(std::string &text)
    {
        text.resize(carried(text.size()));
        carry_bytes(text.data(), text.size());
    }

    void carry(std::pair<int32_t, int32_t> &pair)
    {
        carry(pair.first);
        carry(pair.second);
    }

    void carry(DynamicBitset &bits)
    {
        const int size = carried(bits.Size());
        if (size == 0) return;
        std::vector<uint32_t> words(DynamicBitset::GetBufferSize(size));
        DynamicBitset view(size, words.data());
        if (!in_) view = bits;
        carry(words);
        if (in_) bits = view;
    }

    void carry(CompactFSM &automaton)
    {
        auto edges = carried(in_ ? Compact2DArray<FSMEdge>() : automaton.GetEdges());
        auto data = carried(in_ ? std::vector<int32_t>() : automaton.GetEdgeAuxData());
        if (in_) automaton = CompactFSM(std::move(edges), std::move(data));
        automaton_ = &automaton;
    }

    /* A rule's part of the automaton, which comes before it. */
    void carry(std::optional<CompactFSMWithStartEndWithSize> &rule)
    {
        if (in_) rule.emplace();
        const int start = carried(in_ ? 0 : rule->GetFsm().GetStart());
        const std::vector<int32_t> ends = carried(rule->GetFsm().GetEnds());
        const int edge_count = carried(rule->GetEdgeNum()), state_count = carried(rule->GetNodeNum());
        if (in_) rule.emplace(CompactFSMWithStartEnd(*automaton_, start, ends), edge_count, state_count);
    }

    void carry_mask(AdaptiveTokenMask &mask)
    {
        carry(mask);
        carry(mask.repeat_interior_char_counts);
        carry(mask.repeat_interior_bitsets);
        carry(mask.repeat_exit_tokens);
    }

    const char *in_ = nullptr;
    buffer *out_ = nullptr;
    size_t most_bytes_ = 0;
    const CompactFSM *automaton_ = nullptr;
};

/* Under a budget, what xgrammar accepts depends on which masks were asked for, and a rollback does not
 * undo it. The other two would have no effect here. */
const char *refused_attribute(const Grammar &grammar, int32_t rule_id)
{
    const Grammar::Impl::Rule &rule = grammar->GetRule(rule_id);
    const Grammar::Impl::SuffixStopInfo *stop = grammar->GetSuffixStopInfo(rule_id);
    if (rule.max_tokens >= 0) return "max_tokens";
    if (rule.max_chars >= 0) return "max_chars";
    if (rule.temperature) return "temperature";
    if (!rule.capture_name.empty()) return "capture";
    return stop && !stop->stop_capture_name.empty() ? "stop_capture" : nullptr;
}

CompiledGrammar compile_format(const TokenizerInfo &vocabulary, span format)
{
    Paths paths;
    /* A compiler reuses the masks of rules that hash alike. A new one, on one thread, does so in a way that
     * depends on this grammar alone. */
    std::string tag = R"({"type":"structural_tag","format":)";
    tag.append(format.data, format.size).push_back('}');
    return GrammarCompiler(vocabulary, 1).CompileStructuralTag(tag);
}

} // namespace

shim_vocabulary *shim_vocabulary_create(const span *pieces, uint32_t count) noexcept
{
    std::vector<std::string> texts(count);
    for (uint32_t id = 0; id < count; id++) texts[id].assign(pieces[id].data, pieces[id].size);
    /* NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): it stops the process, as memory_allocate does. */
    return new shim_vocabulary{TokenizerInfo(texts, VocabType::RAW, count, std::vector<int32_t>())};
}

void shim_vocabulary_destroy(shim_vocabulary *vocabulary) noexcept
{
    delete vocabulary;
}

bool shim_compile(const shim_vocabulary *vocabulary, span format, size_t most_bytes, buffer *packed,
                  error *err) noexcept
{
    try {
        CompiledGrammar compiled = compile_format(vocabulary->info, format);
        for (int32_t rule_id = 0; rule_id < compiled->grammar->NumRules(); rule_id++)
            if (const char *name = refused_attribute(compiled->grammar, rule_id))
                return error_set(err, ERROR_INVALID, "the attribute %s of a rule is not supported", name);
        Archive(packed, most_bytes).carry(*compiled.ImplPtr());
        return true;
    } catch (const TooLarge &) {
        return error_set(err, ERROR_INVALID, "the compiled grammar would take over %zu MiB",
                         most_bytes >> 20);
    } catch (const std::bad_alloc &) {
        return error_set(err, ERROR_UNAVAILABLE, "there is no memory to compile the grammar");
    } catch (const std::exception &failure) {
        /* Further lines quote the source, with a caret beneath. */
        const int size = static_cast<int>(strcspn(failure.what(), "\n"));
        return error_set(err, ERROR_INVALID, "%.*s", size, failure.what());
    }
}

shim_grammar *shim_grammar_unpack(const shim_vocabulary *vocabulary, span packed, int64_t work) noexcept
{
    try {
        CompiledGrammar compiled(std::make_shared<CompiledGrammar::Impl>());
        compiled->grammar = Grammar(std::make_shared<Grammar::Impl>());
        compiled->tokenizer_info = vocabulary->info;
        Archive(packed).carry(*compiled.ImplPtr());
        return new shim_grammar{compiled, vocabulary->info, start_matcher(compiled, work)};
    } catch (...) {
        return nullptr;
    }
}

void shim_grammar_destroy(shim_grammar *grammar) noexcept
{
    delete grammar;
}

size_t shim_longest_piece(const shim_grammar *grammar, span text, uint32_t *id, bool *may_go_on) noexcept
{
    const auto &sorted = grammar->vocabulary.GetSortedDecodedVocab();
    const auto is_before = [](const auto &token, std::string_view start) { return token.second < start; };
    auto token = sorted.begin();
    size_t longest = 0;
    *may_go_on = false;
    for (size_t size = 1; size <= text.size; size++) {
        const std::string_view start(text.data, size);
        token = std::lower_bound(token, sorted.end(), start, is_before);
        for (; token != sorted.end() && token->second == start; ++token) {
            /* Of two that are alike, the lower is often a fallback for single bytes. */
            *id = longest == size ? std::max<uint32_t>(*id, token->first) : token->first;
            longest = size;
        }
        if (token == sorted.end() || token->second.compare(0, size, start) != 0) return longest;
    }
    *may_go_on = true;
    return longest;
}
