/* Shortens compiling. For each state, xgrammar runs its parser over every token that may come next. Most of
 * those in a string just follow edges, and a table finds that several times sooner. A token for which it
 * finds no path goes to the parser, so the masks are the same with it as without. */
#pragma once

#include <xgrammar/grammar.h>

#include <array>
#include <map>
#include <vector>

/* One must live on the thread that compiles, and serves one grammar. */
class Paths
{
  public:
    Paths();
    ~Paths();

    /* True only if the parser would take the whole token from that state. */
    bool leads_through(const xgrammar::Grammar &grammar, int32_t state, const std::string &token);

  private:
    /* A state, and the counted repetition in whose body it lies, or -1. */
    using Place = std::pair<int32_t, int32_t>;

    /* Row 0 leads nowhere. */
    struct Row {
        Place place;
        size_t most_bytes; /* So that a path through it cannot pass the repetition's count. */
        bool is_filled;
        std::array<uint16_t, 256> next;
    };

    uint16_t row_of(const xgrammar::Grammar &grammar, Place place);
    void fill(const xgrammar::Grammar &grammar, uint16_t row);

    std::vector<Row> rows_;
    std::map<Place, uint16_t> places_;
    bool has_lazy_rule_ = false;
    int32_t last_state_ = -1;
    uint16_t last_start_ = 0;
};
