/* What the shim's C++ files share. They reach past xgrammar's public headers, which is safe because
 * scripts/setup-xgrammar pins its version. */
#pragma once

#include <compiled_grammar_impl.h>
#include <xgrammar/matcher.h>

#include "router/grammar/shim.h"

struct shim_vocabulary {
    xgrammar::TokenizerInfo info;
};

struct shim_grammar {
    xgrammar::CompiledGrammar compiled;
    xgrammar::TokenizerInfo vocabulary;
    xgrammar::GrammarMatcher start; /* Every parser begins as a copy. */
};

/* While one lives, xgrammar throws on this thread as soon as it has used up `*work`. */
class WorkLimit
{
  public:
    explicit WorkLimit(int64_t *work) : work_(work)
    {
        xgrammar::work_left = *work;
    }
    ~WorkLimit()
    {
        *work_ = std::exchange(xgrammar::work_left, INT64_MAX);
    }

  private:
    int64_t *work_;
};

/* A parser before any token. Throws as xgrammar does. */
xgrammar::GrammarMatcher start_matcher(const xgrammar::CompiledGrammar &compiled, int64_t work);
