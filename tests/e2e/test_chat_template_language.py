"""Each construct of the template language renders as in transformers, or is refused by name."""

# A template reads best on one line.
# ruff: noqa: E501

import random
import re

import jinja2
import pytest

from support import chat_reference
from support.chat_reference import driver_request, turns
from support.text_driver import EncodeError, LoadError, TextDriver
from support.tiny_tokenizer import write_tokenizer

MESSAGES = turns("system", "Be brief.", "user", "  héllo, wörld 🙂\n", "assistant", "Hi.", "user", "Bye")
ARGUMENTS = {
    "rows": [{"n": 2, "s": "b", "in": {"x": 1}}, {"n": 1, "s": "C", "in": {"x": 0}}, {"n": 2, "s": "a"}],
    "data": {"z": [1, 2.5, None, True], "a": {"é": "\"<\\>\n\x01\x7f🙂'"}, "items": [], "pop": {}},
}

# Each is printed with {{ }}.
EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, 7 % -3, -7.5 // 2, -7.5 % 2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, true + 1, -0.0, +3
1e16, 1e15, 0.0001, 0.00001, 1.5e300, 1 / 3, 100.0, 5e-324, 1_000, 0x1f, 0o17, 0b11, 1_0.5
'a' "b" ~ 1 ~ none ~ missing ~ [1], 'ab' * 2, 2 * [0], [1] + [2], (1,) + (2,), (), 'a' * -1
'\x41\101\u00e9\U0001F642\n\t\\\'\q\0', "it's", 'say "it\'s"', '\xa0\xad\u2028 \U000e0001'
1 < 2 <= 2, 3 > 2 > 2, 'a' < 'b', [1, 2] < [1, 3], 1 == 1.0 == true, [1] != (1,), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
'll' in 'hello', 1 not in [1], 'z' in data, 1 in missing, missing == missing, none == missing, not 1 in [2]
0 or 'b', 1 and [], none or missing, not '', 'y' if 0 else 'n' if 0 else 'm', 'y' if 0
data, {1: {'a': {}}}, data.z.1, data['a']['é'], data.nope, data.z[9], data.z[-1], data['items'], none.x, data.pop
data.items() | list, data.keys() | list, data.values() | length, data.get('no'), data.get('no', 1), data.copy().z
rows[1:], rows[:-2], rows[::-1][0], rows[5:], rows[-9:1], range(10)[7:1:-2] | list, (1, 2, 3)[::2], rows[2:1]
'héllo🙂'[1], 'héllo🙂'[-1], 'héllo🙂'[1:-1], 'héllo🙂'[::-2], 'abc'[3], 'abc'[2:1], 'héllo🙂' | length, 'hé' | list
range(1, *[7, 2]) | list, dict(rows[0], k=0, **{'n': 5, 'é': 1}), 'a b' | replace(*'ab', **{'count': 1})
range(3) | list, range(1, 4) | list, range(5, 0, -2) | list, dict(a=1), dict([('a', 1)], b=2), dict(data).z
' a b\u3000\x1c' | trim, 'xxaxx' | trim('x'), 5 | trim, ' a '.lstrip(), ' a '.rstrip(), 'éaé'.strip('é'), 'a'.strip('')
'a,b,,c'.split(','), ' a  b c '.split(), ' a  b c '.split(none, 1), ''.split(), ''.split(','), 'aaa'.split('aa')
'a,b,c'.rsplit(',', 1), ' a b  c '.rsplit(maxsplit=1), 'aaa'.rsplit('aa'), 'a\r\nb\n\nc\u2028'.splitlines(), 'a\nb'.splitlines(true)
'abc'.startswith('ab'), 'abc'.endswith(('x', 'bc')), 'a'.endswith('ab'), 'abc'.removeprefix('a'), 'abc'.removesuffix('b')
'aXbX'.replace('X', '--'), 'aXbX' | replace('X', '', 1), 'hé'.replace('', '.'), 101 | replace(1, 2), '-'.join(['a', 'b'])
'héllo'.find('l'), 'héllo'.rfind('l'), 'héllo'.find('l', -2), 'a'.find('z'), 'aaa'.count('aa'), 'ab'.index('b'), [1, 2].index(2), [1, 1].count(1)
'Straße ﬁn ǆ'.upper(), 'ΟΔΟΣ İ Σ' | lower, "they're o-k (a)b" | title, "they're ßo-k".title(), 'éA b' | capitalize
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('> ', blank=true), '' | indent(first=true)
'<' + '<b>' | safe + '&', '<' ~ '<b>' | safe, '<"\'>' | e | string, ('<' | safe | escape) ~ ''
data | tojson, data | tojson(indent=2), data | tojson(ensure_ascii=true, sort_keys=true), {1: 2, none: (1e22,)} | tojson
data | tojson(separators=(',', ':')), [[], [1]] | tojson(indent='\t'), [1] | tojson(indent=0), ('inf' | float) | tojson
missing | default('d'), '' | default('d'), '' | d('d', true), none | default('d'), missing | default, missing | length
' 12 ' | int, '1.9' | int, 'x' | int(7), -2.7 | int, 'ff' | int(base=16), none | int, '2.5' | float, 'x' | float, -3 | abs, true | int
2.5 | round, 2.675 | round(2), 3 | round, 2.1 | round(0, 'ceil'), -2.15 | round(1, 'floor'), 1 | string, data.z | string
rows | first, rows | last, [] | first, 'ab' | last, data | first, 'ab' | reverse, [1, 2] | reverse | list, data | count
[1, 'a', none] | join, rows | join(', ', 'n'), data | join('|'), data | items | list, missing | items | list, data | list
rows | map(attribute='s') | map('upper') | list, rows | map(attribute='in', default=0) | list, ['a'] | map('replace', 'a', 'b') | list
rows | selectattr('in') | selectattr('in.x') | list, rows | rejectattr('n', '==', 2) | list, rows | selectattr('in', 'undefined') | list
[0, 1, 2] | select | list, [0, 1, 2] | reject('odd') | list, [1, 5] | select('in', [5]) | list, none | select | list, 'yes' if [] | select
rows | sort(attribute='s'), rows | sort(true, attribute='n'), ['b', 'C', 'a'] | sort(case_sensitive=true), {'b': 1, 'A': 2} | dictsort
{'b': 1, 'A': 2} | dictsort(by='value', reverse=true), ['a', 'A', 'b'] | unique | list, rows | unique(attribute='n') | list
[1, 3, 2] | max, rows | min(attribute='s'), [] | max, [1, 2.5] | sum, rows | sum('n', 10), [[1, 2]] | map(attribute='1') | list
3 is odd, 3 is not even, 9 is divisibleby 3, 1 is eq(1), 1 is lt 2, 2 is ge 3, 1 is in [1], 0 is sameas false, none is sameas none
'a1' is lower, 'A' is upper, '1' is lower, 1 is true, true is true, 0 is false, range is callable, rows[0].n is ne 2 or 1
strftime_now('%d %b %Y|%Y-%m-%d %H:%M:%S|%A %B %-d %j %f%z %%z'), strftime_now(''), strftime_now is defined
bos_token, eos_token, pad_token is defined, tools, documents, add_generation_prompt, messages
""".strip().splitlines()

KINDS = "defined undefined none boolean integer float number string mapping iterable sequence callable"

STATEMENTS = [
    "{% for x in [missing, none, true, 1, 1.0, '', [], (), {}, range(1), data.keys(), [] | select, namespace()] %}"
    + "".join(f"{{{{ (x is {kind}) | int }}}}" for kind in KINDS.split())
    + " {% endfor %}",
    "{% for x in 'abc' %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, "
    "loop.length, loop.previtem, loop.nextitem, loop.depth, loop.cycle('x', 'y') }}{% endfor %}",
    "{% for x in range(7) if x is odd %}{{ x, loop.index, loop.last, loop.length }}{% endfor %}",
    "{% set ns = namespace(go=true) %}{% for x in range(5) if ns.go %}{{ x }}{% set ns.go = x < 2 %}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% for x in 1, 2: %}{{ x }}{% endfor %}",
    "{% for x in [] %}a{% else %}b{% endfor %}{% for x in [1] %}{% break %}{% else %}c{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x > 3 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for a in 'xy' %}{% for b in 'pq' %}{{ loop.index }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set x = 1 %}{% for i in 'ab' %}{{ x }}{% set x = x + 1 %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% if 1 %}{% set a, b = 1, 2 %}{% endif %}{{ a + b }}{% set rows = rows[:1] %}{{ rows }}",
    "{% if 0 %}a{% elif none %}b{% elif 'x' %}c{% else %}d{% endif %}{% if [] %}e{% else %}f{% endif %}",
    "{% set x %} a{{ 1 }} {% endset %}[{{ x }}]{% set y | trim | upper %} b {% endset %}[{{ y }}]",
    "{% filter upper | replace('A', '!') %}ab{% set z = 1 %}{% endfilter %}{{ z }}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% endwith %}{{ a, b }}",
    "{% macro f(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}{{ f(1) }}{{ f(1, c=3) }}{{ f() | length }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{{ late }}{% endmacro %}{% set late = '.' %}{{ f(3) }}",
    "{% macro f() %}[{{ x }}]{% set y = 1 %}{% endmacro %}{% for x in [1] %}{{ f() }}{% endfor %}{{ y }}",
    "{% set ns = namespace({'a': 1}, b=[]) %}{% for x in 'xy' %}{% set ns.b = ns.b + [x] %}{% endfor %}{{ ns.b, ns['a'] }}",
    "a{% generation %}b{% set x = 1 %}{% endgeneration %}c{{ x }}",
    "  {% raw %}\n{{ x }} {% if %}\n  {% endraw %}\n|{%- raw -%} a {%- endraw +%}\n",
    "{{ {'a': {'b': 1}}}}{{ '}}' }}{{ '{%' }} { # } {{ 'a\\\nb' }}",
    "a\r\nb\rc{{ 'd\r\ne' }}\n\n",
    "{% if false %}{{ rows.append(1) }}{% endif %}{{ rows.append is defined }}",
]

FAILURES = {
    "{{ raise_exception('Roles must ' ~ 'alternate') }}": "line 1: Roles must alternate",
    "\n\n{{ missing.x }}": "line 3: 'missing' is undefined",
    "{{ 'a' + data.nope }}": "'nope' is undefined",
    "{{ missing() }}": "'missing' is undefined",
    "{{ rows.append(1) }}": "'append' is undefined",
    "{{ 'a' + 1 }}": "+ cannot take a string and an integer",
    "{{ 1 < 'a' }}": "have no order",
    "{{ 1 // 0 }}": "division by zero",
    "{{ none | length }}": "length cannot take none",
    "{{ rows | select | length }}": "length cannot take a generator",
    "{{ missing | tojson }}": "'missing' is undefined",
    "{{ 'a' | trim(1, 2) }}": "too many arguments",
    "{{ 'a' | replace('a') }}": "'new' is missing",
    "{{ dict(a=1, **{'a': 2}) }}": "'a' is passed twice",
    "{{ dict(**{1: 2}) }}": "name cannot take an integer",
    "{{ dict(**rows) }}": "** cannot take a list",
    "{{ rows[::0] }}": "step is 0",
    "{{ range(100001) }}": "more than 100000",
    "{% for x in none %}{% endfor %}": "a loop cannot take none",
    "{% set a, b = [1] %}": "too few values",
    "{% set data.x = 1 %}": "cannot take a dict",
    "{% macro f() %}{% endmacro %}{{ f(1) }}": "f: an argument",
}

# Jinja has these, and the engine does not.
LACKING = {
    "\n{{ 1 | wordwrap }}": "line 2: the filter 'wordwrap' is not supported",
    "{% filter center %}a{% endfilter %}": "the filter 'center'",
    "{{ 1 is escaped }}": "the test 'escaped'",
    "{{ rows | map('urlize') | list }}": "the filter 'urlize'",
    "{{ rows | selectattr('n', 'escaped') | list }}": "the test 'escaped'",
    "{{ 'a'.zfill(3) }}": "the method 'zfill'",
    "{{ cycler(1) }}": "the function 'cycler'",
    "{{ '%s' % 1 }}": "the formatting operator '%'",
    "{% for x in rows recursive %}{% endfor %}": "'recursive'",
    "{% macro f() %}{{ varargs }}{% endmacro %}{{ f() }}": "'varargs'",
}

# Jinja lacks these too, and loads some of them. Each is tried with `go` false and true.
UNKNOWN = [
    "a{% if go %}{{ rows | nope(1) }}{% endif %}",
    "{% if not go %}a{% elif rows is nope %}{% else %}{{ rows | nope }}{% endif %}",
    "{% if go and rows | nope %}{% endif %}a",
    "{{ rows | nope if go else 'a' }}{{ 'b' if not go else rows is not nope 3 }}",
    "{% for row in rows %}a{% if go %}{% set x = row | nope %}{% endif %}{% endfor %}",
    "{% if go %}{% for row in rows | nope %}{% endfor %}{% endif %}a",
    "{{ (rows if go else []) | map('nope') | list }}",
    "{{ go and rows.nope() }}",
    "{{ go and rows | nope }}",
    "{% if go %}{% for row in rows %}{{ row | nope }}{% endfor %}{% endif %}",
    "{% if go %}{% macro f() %}{{ rows is nope }}{% endmacro %}{% endif %}",
    "{% if go %}{% with %}{{ rows | nope }}{% endwith %}{% endif %}",
    "{{ rows | nope }}{% if go %}{% endif %}",
]

REFUSALS = {
    "\n{{ 1 | nope }}\n\n": "line 2: the filter 'nope' is not supported",
    "{% include 'x' %}": "the tag 'include'",
    "{% call f() %}{% endcall %}": "the tag 'call'",
    "{% if 1 %}": "expected endif",
    "{% endfor %}": "endfor belongs to no open block",
    "{% break %}": "break outside a loop",
    "{{ 'a }}": "a string is never closed",
    "{{ 1 + }}": "expected an expression",
    "{{ " + "(" * 200 + ")" * 200 + " }}": "deeper than the limit of 100",
}

LIMITS = {
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "deeper than the limit of 400",
    "{% set n = namespace(x=0) %}{% for i in range(999) %}{% set n.x = [n.x] %}{% endfor %}{{ n.x }}": "deeper",
    "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}": "20000000 steps",
    "{% set s = 'x' * 9999 %}{% for i in range(9999) %}{{ s }}{% endfor %}": "limit of 32 MiB",
    "{% set s = 'x' * 9999 * 999 %}{% for i in range(99) %}{% set t = s ~ i %}{% endfor %}": "256 MiB of memory",
    "{{ [0] * 2 ** 40 }}": "limit of 1048576 items",
    "{{ 2 ** 64 }}": "does not fit in 64 bits",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    written = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(written)
    return written


@pytest.fixture(scope="module")
def ours(bin_dir, folder):
    with TextDriver(bin_dir) as driver:

        def render(template):
            (folder / "chat_template.jinja").write_bytes(template.encode())
            return driver.encode(folder, **driver_request(MESSAGES, **ARGUMENTS)).text

        yield render


@pytest.fixture(scope="module")
def theirs(folder):
    tokenizer = chat_reference.load(folder)
    return lambda template: chat_reference.render(tokenizer, MESSAGES, chat_template=template, **ARGUMENTS)


TEMPLATES = [*(f"{{{{ {each} }}}}" for each in EXPRESSIONS), *STATEMENTS]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template[:40])
def test_a_construct_renders_as_in_transformers(ours, theirs, template):
    assert ours(template) == theirs(template)


def test_white_space_around_tags(ours, theirs):
    chance = random.Random(1)

    def text():
        return "".join(
            chance.choices([" ", " ", "\t", "\n", "\n", "\r\n", "\xa0", "x"], k=chance.randrange(4))
        )

    def tag():
        opening, inside, closing = chance.choice(
            [("{%", "set a = 1", "%}"), ("{#", "c", "#}"), ("{{", "1", "}}")]
        )
        last_signs = ["", "", "-"] if closing == "}}" else ["", "", "-", "+"]
        return f"{opening}{chance.choice(['', '', '-', '+'])} {inside} {chance.choice(last_signs)}{closing}"

    for _ in range(150):
        template = "".join(text() + tag() for _ in range(5)) + text()
        assert ours(template) == theirs(template), repr(template)


@pytest.mark.parametrize("template", FAILURES)
def test_what_fails_in_transformers_fails(ours, theirs, template):
    with pytest.raises(Exception):  # noqa: B017, PT011 - Python has a class for each cause.
        theirs(template)
    with pytest.raises(EncodeError, match=re.escape(FAILURES[template])):
        ours(template)


@pytest.mark.parametrize("template", REFUSALS, ids=REFUSALS.values())
def test_a_template_that_cannot_be_used_is_named_at_load(ours, template):
    with pytest.raises(LoadError, match=r"chat_template\.jinja: .*" + re.escape(REFUSALS[template])):
        ours(template)


@pytest.mark.parametrize("template", LACKING, ids=LACKING.values())
def test_what_the_engine_lacks_fails_only_if_it_is_reached(ours, theirs, template):
    unreached = "a{% for x in [] %}" + template + "{% endfor %}"
    assert ours(unreached) == theirs(unreached)
    with pytest.raises(EncodeError, match=re.escape(LACKING[template])):
        ours(template)


@pytest.mark.parametrize("go", ["false", "true"])
@pytest.mark.parametrize("template", UNKNOWN)
def test_an_unknown_name_fails_when_it_does_in_jinja(ours, theirs, template, go):
    template = f"{{% set go = {go} %}}{template}"
    try:
        expected = theirs(template)
    except jinja2.TemplateError as error:
        at_load = isinstance(error, jinja2.TemplateAssertionError)
        with pytest.raises(LoadError if at_load else EncodeError, match="'nope' is not supported"):
            ours(template)
    else:
        assert ours(template) == expected


@pytest.mark.parametrize("template", LIMITS, ids=LIMITS.values())
def test_a_runaway_template_meets_a_limit(ours, template):
    with pytest.raises(EncodeError, match=LIMITS[template]):
        ours(template)


def test_a_damaged_template_renders_or_is_an_error(ours):
    chance = random.Random(2)
    words = [re.findall(r"\w+|\{[{%]|[}%]\}|.", template) for template in TEMPLATES]
    outcomes = set()
    for _ in range(600):
        damaged = list(chance.choice(words))
        damaged[chance.randrange(len(damaged))] = chance.choice(chance.choice(words))
        try:
            outcomes.add(type(ours("".join(damaged))))
        except (LoadError, EncodeError) as error:
            outcomes.add(type(error))
    assert outcomes == {str, LoadError, EncodeError}
