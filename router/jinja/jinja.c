#include "router/jinja/jinja.h"

#include "common/memory.h"
#include "router/jinja/evaluate.h"
#include "router/jinja/parser.h"

struct jinja_template {
    struct arena arena;
    const struct node *statements, *first_lacking;
    const struct name_list *variables;
};

static bool parse(struct jinja_template *template, struct span source, struct error *err)
{
    if (source.size > JINJA_MAX_SOURCE_BYTES)
        return error_set(err, ERROR_UNSUPPORTED, "longer than the limit of %d KiB",
                         JINJA_MAX_SOURCE_BYTES >> 10);
    struct lexeme *lexemes = lex_template(source, &template->arena, err);
    if (!lexemes) return false;
    struct parser parser = {.next = lexemes, .arena = &template->arena, .err = err};
    template->statements = parse_template(&parser);
    template->first_lacking = parser.first_lacking;
    template->variables = parser.variables;
    free(lexemes);
    return !parser.failed;
}

struct jinja_template *jinja_compile(struct span source, struct error *err)
{
    struct jinja_template *template = NEW(struct jinja_template);
    if (parse(template, source, err)) return template;
    jinja_destroy(template);
    return NULL;
}

void jinja_destroy(struct jinja_template *template)
{
    if (template) arena_free(&template->arena);
    free(template);
}

bool jinja_is_complete(const struct jinja_template *template, struct error *lacking)
{
    const struct node *node = template->first_lacking;
    return !node || error_set(lacking, ERROR_UNSUPPORTED, "line %u: %.*s", node->line, (int)node->name.size,
                              node->name.data);
}

bool jinja_mentions(const struct jinja_template *template, const char *variable)
{
    for (const struct name_list *mention = template->variables; mention; mention = mention->next)
        if (span_is(mention->name, variable)) return true;
    return false;
}

bool jinja_render(const struct jinja_template *template, struct runtime *runtime, struct dict variables,
                  struct marked_buffer *out)
{
    struct scope *given = scope_create(runtime, NULL);
    given->variables = variables;
    execute(runtime, scope_create(runtime, given), template->statements, out);
    return !runtime->failed;
}
