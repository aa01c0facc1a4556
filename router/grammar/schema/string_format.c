#include "router/grammar/schema/string_format.h"

#include "common/numbers.h"
#include "router/grammar/schema/pattern.h"

#define YEAR "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
#define BY_FOUR "(0[48]|[2468][048]|[13579][26])"
#define DAY_OF_YEAR "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY_OF_YEAR "|([0-9]{2}" BY_FOUR "|" BY_FOUR "00)-02-29)"
#define CLOCK "([01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME CLOCK ":[0-5][0-9](\\.[0-9]{1,9})?(Z|[+-]" CLOCK ")"

#define COUNT "[0-9]{1,6}"
#define HOURS "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define YEARS "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"

#define BYTE "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
#define IPV4 BYTE "(\\." BYTE "){3}"
#define HEX "[0-9A-Fa-f]"
#define GROUP HEX "{1,4}"
#define GROUPS(more) "(" GROUP "(:" GROUP "){" more "})"
#define SHORTENED(before, after) "|" GROUPS(before) "::" GROUPS("0," after) "?"
#define IPV6                                                                                             \
    GROUPS("7")                                                                                          \
    "|::(ffff:)?" IPV4 "|::" GROUPS("0,6") "?|" GROUPS("6") "::" SHORTENED("0", "5") SHORTENED("1", "4") \
        SHORTENED("2", "3") SHORTENED("3", "2") SHORTENED("4", "1") SHORTENED("5", "0")
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"

/* The counts keep a label within 63 characters and a name within 253. */
#define ALNUM "[0-9A-Za-z]"
#define LABEL ALNUM "{1,24}(-" ALNUM "{1,12}){0,3}"
#define HOSTNAME LABEL "(\\." LABEL "(\\." LABEL "(\\." ALNUM "{1,24}){0,2})?)?"

#define MAILBOX "[0-9A-Za-z_%+'-]"
#define DOMAIN_LABEL ALNUM "+(-+" ALNUM "+)*"
#define EMAIL MAILBOX "+(\\." MAILBOX "+)*@" DOMAIN_LABEL "(\\." DOMAIN_LABEL ")+"

#define HOST "[0-9A-Za-z._~-]"
#define PATH "[0-9A-Za-z._~!$&'()*+,;=:@/?-]"
#define ENCODED "%" HEX "{2}"
#define TAIL "(" PATH "|" ENCODED ")*"
#define PORT "(:([0-9]{1,4}|[1-5][0-9]{4}))?"
#define URI                                                                                                \
    "[a-z][a-z0-9+.-]*:(//(" HOST "+(:" HOST "+)?@)?" HOST "+" PORT "([/?]" TAIL ")?|(" ALNUM "|///)" TAIL \
    ")(#" TAIL ")?"
#define SHORT_URI(host, path, escapes, between, fragment)                                             \
    "[a-z]{1,10}://" HOST "{1," host "}" PORT "([/?]" PATH "{0," path "}(" ENCODED PATH "{0," between \
    "}){0," escapes "}(#" PATH "{0," fragment "})?)?"
#define POINTER "(/([^/~]|~[01])*)*"

/* Counting the characters of a free pattern takes a copy of its automaton for each. So the first of a
 * format's patterns that cannot exceed maxLength serves instead, if there is one. */
static const struct {
    const char *name, *alias;
    const char *patterns[5];
} formats[] = {
    {"date", NULL, {DATE}},
    {"time", NULL, {TIME}},
    {"date-time", NULL, {DATE "T" TIME}},
    {"duration", NULL, {"P(" YEARS "(" HOURS ")?|" HOURS "|" COUNT "W)"}},
    {"email",
     "idn-email",
     {EMAIL, MAILBOX "{1,30}(\\." MAILBOX "{1,16}){0,2}@" LABEL "(\\." ALNUM "{1,22}){1,3}"}},
    {"hostname",
     "idn-hostname",
     {HOSTNAME, LABEL "(\\." LABEL "(\\." ALNUM "{1,22}){0,3})?",
      ALNUM "{1,20}(-" ALNUM "{1,10})?(\\." ALNUM "{1,15}){0,2}"}},
    {"ipv4", NULL, {IPV4}},
    {"ipv6", NULL, {IPV6}},
    {"uuid", NULL, {UUID(HEX, HEX)}},
    {"uuid1", NULL, {UUID("1", "[89ABab]")}},
    {"uuid3", NULL, {UUID("3", "[89ABab]")}},
    {"uuid4", NULL, {UUID("4", "[89ABab]")}},
    {"uuid5", NULL, {UUID("5", "[89ABab]")}},
    {"uri",
     "iri",
     {URI, SHORT_URI("100", "700", "24", "40", "100"), SHORT_URI("60", "220", "6", "24", "30"),
      SHORT_URI("40", "100", "2", "10", "12"), SHORT_URI("28", "40", "1", "4", "4")}},
    {"uri-reference", "iri-reference", {URI "|(/?" HOST "+([/?]" TAIL ")?|/|\\?" TAIL ")?(#" TAIL ")?"}},
    {"json-pointer", NULL, {POINTER}},
    {"relative-json-pointer", NULL, {"[0-9](#|" POINTER ")"}},
    {"regex", "uri-template", {NULL}},
};

static const char *const *patterns_of(struct span name)
{
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (span_is(name, formats[i].name) || (formats[i].alias && span_is(name, formats[i].alias)))
            return formats[i].patterns;
    return NULL;
}

enum format_support string_format_support(struct span name)
{
    const char *const *patterns = patterns_of(name);
    return !patterns ? FORMAT_UNKNOWN : patterns[0] ? FORMAT_ENFORCED : FORMAT_REFUSED;
}

struct term *string_format_term(struct terms *terms, struct span name, uint32_t max_length)
{
    const char *const *patterns = patterns_of(name);
    for (size_t i = 0; i < COUNT_OF(formats->patterns) && patterns[i]; i++) {
        struct term *term = pattern_term(terms, patterns[i]);
        if (term->longest <= max_length) return term;
    }
    return pattern_term(terms, patterns[0]);
}
