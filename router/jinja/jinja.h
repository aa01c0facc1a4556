/* Jinja templates, set up as transformers sets them up for chats. Once compiled a template does not
 * change, and any thread may render it. docs/tokenizers.md lists the language and its limits. */
#pragma once

#include "router/jinja/value.h"

enum { JINJA_MAX_SOURCE_BYTES = 256 << 10 };

struct jinja_template;

/* `source` is valid UTF-8. The caller owns the result. A construct that the engine lacks is
 * ERROR_UNSUPPORTED, and is named: here if it is a tag or if Jinja refuses it too, and otherwise by
 * the rendering that reaches it. */
struct jinja_template *jinja_compile(struct span source, struct error *err);
void jinja_destroy(struct jinja_template *template);

/* Whether no rendering can reach a construct that the engine lacks. Names the first otherwise. */
bool jinja_is_complete(const struct jinja_template *template, struct error *lacking);

bool jinja_mentions(const struct jinja_template *template, const char *variable);

/* Appends the output, whose marks come from those of the variables. The error goes to the runtime. */
bool jinja_render(const struct jinja_template *template, struct runtime *runtime, struct dict variables,
                  struct marked_buffer *out);
