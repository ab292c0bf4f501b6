"""Each part of the language against jinja2, and the errors for what is outside the subset."""

import math
import random
import struct
import unicodedata

import pytest

from jinja.harness import Job, assert_all_agree, reference, render

VARIABLES = {
    "s": "aé😀b",
    "l": [3, 1, 2],
    "d": {"b": 1, "a": {"c": [1, 2]}, "items": "key", "pop": 7, "nul": "\0"},
    "people": [{"name": "bo", "age": 9}, {"name": "Al", "age": 30}, {"name": "cy"}],
}

RENDERS = {
    "empty": "",
    "one final line break goes": "a\r\n\r\n",
    "line breaks in a string": "{{ 'a\r\nb\rc' }}",
    "lone braces": "{ } }} %} #} {",
    "raw": "{% raw %}{{ s }}{% if %}{% endraw %}",
    "closers within a tag": "{{ {'a': {'b': '}}'}} }}{% set x = '%}' %}{{ x }}",
    "escapes": r"{{ '\x41\u00e9\U0001F600\101\0\a\b\f\v\q\\\'\é' }}" + "{{ 'a\\\nb' }}",
    "adjacent strings": "{{ 'a' \"b\" 'c' + 'd' }}",
    "numbers": "{{ 1_000 }} {{ 0x1F }} {{ 0b11 }} {{ 0o17 }} {{ 1e3 }} {{ 1.5E-3 }} {{ 00 }} "
    "{{ [[1, 2]].0.1 }}",
    "constants": "{{ [true, True, false, False, none, None, null] }}",
    "tuples": "{{ 1, 2 }}{{ (1,) }}{{ () }}{{ (1) }}{{ {(1, 2): 3}[1, 2] }}",
    "trailing commas": "{{ [1, 2,] }}{{ {'a': 1,} }}{{ l|join(',',) }}",
    "unicode names": "{% set größe = 1 %}{{ größe }}",
    "precedence": "{{ 1 + 2 * 3 ** 2 }} {{ 2 ** 3 ** 2 }} {{ -2 ** 2 }} {{ 2 * 3 ~ 4 }} {{ -l[0]|abs }}",
    "filters bind tightly": "{{ 'a' + ' b '|trim + 'c' }} {{ l|length - 1 }} {{ not l|length is odd }}",
    "floor division": "{{ -7 // 2 }} {{ -7 % 2 }} {{ 7 % -2 }} {{ 7.5 // -2 }} {{ 2 ** -1 }} {{ 4 / 2 }}",
    "large integers compare exactly": "{{ 9007199254740993 > 9007199254740992.0 }}",
    "short circuits": "{{ 0 and x.y }}{{ 1 or x.y }}{{ 2 < 1 < x.y }}",
    "chained conditions": "{{ 1 if 0 else 2 if 0 else 3 }}[{{ 1 if 0 }}]",
    "undefined": "[{{ x }}{{ x ~ x }}]{{ x|length }}{{ x == y }}{{ [x] }}{{ 1 in x }}{{ x|list }}{{ l[9] }}",
    "attributes of none": "{{ none.a is defined }}{{ none['a'] is defined }}",
    "tools default to none": "{{ tools }} {{ documents }}",
    "a method hides a key": "{{ d['items'] }} {{ d.items is string }} {{ d.pop is defined }} {{ d['pop'] }}",
    "strings have methods": "{{ s.title is defined }}{{ s.zfill is defined }}{{ s.text is defined }}",
    "a method is a value": "{% set f = s.upper %}{{ f() }}{{ f is callable }}{{ s['lower']() }}",
    "code points": "{{ s|length }}{{ s[2] }}{{ s[-3:-1] }}{{ s[::-1] }}{{ s.find('b') }}{{ s|list }}",
    "NUL": "a\0{{ d.nul ~ 'b' }}{{ d|tojson }}{{ d }}{{ 'a\\0b'.split('\\0') }}",
    "unicode space": "[{{ '\u3000\x1c\x85a\u200b\u2029'|trim }}]{{ 'a\xa0b\u180ec'.split() }}",
    "special cases": "{{ 'Straße ﬁ ǆ'|upper }} {{ 'ΟΔΟΣ ΣΑ. İ'|lower }} {{ \"ǆa it's ßx\".title() }}",
    "repr": "{{ [\"it's\", 'a\"\\'', '\\x7f\\xa0\\u200b\\U000e0001é', 1.0, {1: (2,)}] }}",
    "dict views": "{{ d.a.items() }}{{ d.keys() }}{{ d.a.values() }}{{ d.keys()|length }}"
    "{{ 'a' in d.keys() }}",
    "equal keys": "{{ {1: 'a', 1.0: 'b', true: 'c'} }}{{ {'a': 1, 'b': 2} == {'b': 2, 'a': 1} }}",
    "a hashed dict": "{% set m = {1: 0, 2: 0, 3: 0, 4: 0, 5: 0, 6: 0, 7: 0, 'a': 1, (1,): 2, 0: 3, 1.0: 4} %}"
    "{{ m }}{{ m.a, m[(1,)], m[-0.0], m[true], m[8], m[l] }}",
    "generators are true": "{{ 1 if []|select else 0 }}",
    "generators are used up": "{% set g = l|select %}{{ g|first }}{{ g|list }}{{ g|list }}",
    "select": "{{ people|selectattr('age', 'defined')|rejectattr('age', '<', 10)"
    "|map(attribute='name')|list }}",
    "attribute paths": "{{ [d]|map(attribute='a.c.1')|list }}{{ people[:2]|sum('age') }}",
    "map with arguments": "{{ people|map(attribute='name')|map('replace', 'o', '0')|join('+') }}",
    "sorting": "{{ people|sort(attribute='name') }}{{ d.a|dictsort }}{{ people|max(attribute='name') }}",
    "tests with bare arguments": "{{ 4 is divisibleby 2 }}{{ 1 is in l }}{{ none is sameas none }}",
    "tests of names": "{{ 'trim' is filter }}{{ 'odd' is test }}{{ 'x' is filter }}",
    "markup escapes what is added": "{{ '<'|safe + '<\"' }} {{ '&' + '<'|safe }} {{ '<'|safe ~ '<' }}"
    "{{ '<'|e|e }}",
    "tojson": "{{ d|tojson(indent=2) }}{{ [[], {}]|tojson(indent='\t') }}{{ s|tojson(ensure_ascii=true) }}",
    "tojson options": "{{ d|tojson(separators=(',', ':'), sort_keys=true) }}{{ {1: 2, none: 1.0}|tojson }}",
    "tojson leaves HTML": "{{ '<a>&\\'\\x7f\\x1f\u2028'|tojson }}",
    "non-finite floats": "{% set f = ['inf', '-inf', 'nan']|map('float')|list %}{{ f }}{{ f|tojson }}",
    "formats": "{{ '%(b)03d%%' % d }} {{ '%x %5s' % (255, s) }} {{ '{1}{0:>4}"
    "{{}}{n:03}'.format(s, 2, n=7) }}",
    "dates": "{{ strftime_now('%d %b %Y, %A %B %-d %H:%M:%S.%f %j %% é%z') }}{{ strftime_now is defined }}",
    "if": "{% for i in l %}{% if i == 1 %}a{% elif i == 2 %}b{% else %}{% if 0 %}"
    "{% endif %}c{% endif %}{% endfor %}",
    "a colon may end a tag": "{% if l: %}a{% else: %}b{% endif %}",
    "loop": "{% for i in l %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, "
    "loop.length, loop.previtem, loop.nextitem, loop.depth, loop.cycle('a', 'b'), loop['index']] }}"
    "{% endfor %}",
    "filtered loop": "{% for i in l if i > 1 %}{{ loop.index }}/{{ loop.length }}{{ loop.last }}{% endfor %}",
    "a loop's filter is lazy": "{% set ns = namespace(on=true) %}"
    "{% for i in l if ns.on %}{{ i }}{% set ns.on = i > 1 %}{% endfor %}",
    "nested loops": "{% for a in l %}{% for b in s %}{{ loop.index }}{% endfor %}{{ loop.index }}"
    "{% endfor %}",
    "for else": "{% for i in [] %}a{% else %}b{% endfor %}{% for i in l %}{% break %}{% else %}c{% endfor %}",
    "unpacking": "{% for k, (a, b) in d.a.items() %}{{ k }}{{ b }}{% endfor %}{% set x, y = 1, 2 %}{{ y }}",
    "a round starts afresh": "{% set x = 0 %}{% for i in l %}{% set x = x + i %}{{ x }}{% endfor %}"
    "{{ x }}{{ i }}",
    "if has no scope": "{% if l %}{% set x = 1 %}{% endif %}{{ x }}",
    "namespace": "{% set ns = namespace({'a': 1}, b=2) %}{% set ns.c, ns.a = 3, 4 %}{{ ns }}{{ ns['b'] }}",
    "sums share no tail": "{% set a = s + 'x' %}{% set b = a + 'y' %}{% set c = a + 'z' %}"
    "{{ a, b, c, 'w' + a, 'v' + a }}"
    "{% set a = l + [0] %}{% set b = a + [1] %}{% set c = a + [2] %}{{ a, b, c, b + b }}",
    "set block": "{% set x | trim | upper %} a{{ s }} {% set y = 1 %}{% endset %}[{{ x }}{{ y }}]",
    "filter block": "{% filter upper|replace('A', '-') %}a{{ s }}{% endfilter %}",
    "with": "{% with s = 1, t = s %}{{ s }}{{ t }}{% endwith %}{{ s }}",
    "generation": "a{% generation %}\n{{ s }}{% set s = 1 %}{% endgeneration %}{{ s }}",
    "macro": "{% macro m(a, b=2, c=b + 1) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ m() }} "
    "{{ m(1, c=5) }} {{ m(*l) }}",
    "recursion": "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(100) }}",
    "macros see later globals": "{% macro a() %}{{ b() }}{{ x }}{{ i }}{% endmacro %}"
    "{% macro b() %}b{% endmacro %}"
    "{% set x = 1 %}{% for i in l %}{{ a() }}{% endfor %}",
    "varargs and kwargs": "{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, k=3, **d.a) }}",
    "call block": "{% macro m() %}<{{ caller(1) }}>{% endmacro %}{% call(x) m() %}{{ x }}{{ s }}"
    "{% endcall %}",
    "a macro outlives its loop": "{% set ns = namespace() %}{% for i in [1] %}{% macro m() %}{{ s }}"
    "{% endmacro %}"
    "{% set ns.m = m %}{% endfor %}{{ ns.m() }}",
    "unknown filter not reached": "{% if false %}{{ s|nothing }}{{ s is nothing }}{% endif %}ok",
}

# jinja2 fails on each of these too.
FAILS = [
    ("{{ 1 + }}", "syntax", "expected an expression, found '}}'"),
    ("{{ (1 }}", "syntax", "expected ')'"),
    ("{{ s s }}", "syntax", "expected the end of the tag, found 's'"),
    ("{{ s\n\n", "syntax", "a tag has no '}}'"),
    ("{{ 'a }}", "syntax", "a string is not closed"),
    ("{{ '\\x4' }}", "syntax", "bad escape"),
    ("{{ 01 }}", "syntax", "starts with 0"),
    ("{{ s ? 1 }}", "syntax", "unexpected character '?'"),
    ("{# a", "syntax", "comment is not closed"),
    ("{% raw %}a", "syntax", "endraw"),
    ("{% if s %}\n\na", "syntax", "no 'endif'"),
    ("{% for i in l %}{% endif %}", "syntax", "unexpected tag 'endif'"),
    ("{% break %}", "syntax", "'break' is outside a loop"),
    ("{% for i in l %}{% macro m() %}{% continue %}{% endmacro %}{% endfor %}", "syntax", "outside a loop"),
    ("{% set true = 1 %}", "syntax", "cannot assign to 'true'"),
    ("{% macro m(a=1, b) %}{% endmacro %}", "syntax", "'b' needs a default"),
    ("{{ s|trim(a=1, 2) }}", "syntax", "positional argument follows"),
    ("{{ x.y }}", "invalid", "'x' is undefined"),
    ("{{ 'a' + d.content }}", "invalid", "dict has no attribute 'content'"),
    ("{{ 'a' + none }}", "invalid", "cannot compute str + none"),
    ("{{ 1 // 0 }}", "invalid", "division by zero"),
    ("{{ s < 1 }}", "invalid", "cannot order str and int"),
    ("{{ l|select|length }}", "invalid", "generator has no length"),
    ("{% for i in none %}{% endfor %}", "invalid", "none is not iterable"),
    ("{% set a, b = l %}", "invalid", "cannot unpack 3 values into 2"),
    ("{% set d.x = 1 %}", "invalid", "only on a namespace"),
    ("{{ l.append(1) }}", "invalid", "'append'"),
    ("{{ d.pop('b') }}", "invalid", "'pop'"),
    ("{{ s.__class__.__name__ }}", "invalid", "'__class__'"),
    ("{{ s() }}", "invalid", "str is not callable"),
    ("{{ x|tojson }}", "invalid", "'x' is undefined"),
    ("{{ s|replace('a') }}", "invalid", "'replace' needs the argument 'new'"),
    ("{% macro m() %}{% endmacro %}{{ m(1) }}", "invalid", "'m' takes at most 0 arguments"),
    ("{% macro m() %}{% endmacro %}{{ m(k=1) }}", "invalid", "'m' takes no argument 'k'"),
    ("{{ range(100001) }}", "invalid", "limit of 100000"),
    ("{{ s|nothing }}", "unsupported", "the filter 'nothing'"),
    ("{{ l|select('nothing')|list }}", "unsupported", "the test 'nothing'"),
    ("{% include 'other' %}", "unsupported", "the tag 'include'"),
]

# jinja2 renders these.
OUTSIDE_THE_SUBSET = [
    ("{{ s|wordwrap }}", "the filter 'wordwrap'"),
    ("{{ s.zfill(9) }}", "the method 'zfill'"),
    ("{% for i in l recursive %}{% endfor %}", "'recursive'"),
    ("{% block b %}{% endblock %}", "the tag 'block'"),
    ("{{ 2 ** 64 }}", "64-bit"),
    ("{{ 99999999999999999999 }}", "64-bit"),
    ("{{ l|select }}", "printing a generator"),
    ("{{ '%c' % 60 }}", "the format '%c'"),
    ("{{ '{0.b}'.format(d) }}", "the format '{0.b}'"),
]


@pytest.mark.parametrize("name", RENDERS)
def test_renders_as_jinja2_does(build_dir, name):
    [result] = assert_all_agree(build_dir, [Job(RENDERS[name], VARIABLES)])
    assert result.text is not None, result.error


@pytest.mark.parametrize(("source", "code", "cause"), FAILS)
def test_an_error_names_its_line_and_cause(build_dir, source, code, cause):
    job = Job("{# one\r\ntwo #}\n" + source, VARIABLES)
    result = render(build_dir, job)
    assert isinstance(reference(job), Exception)
    assert result.code == code
    assert result.error.startswith("chat template line 3: ") and cause in result.error


@pytest.mark.parametrize(("source", "cause"), OUTSIDE_THE_SUBSET)
def test_what_is_outside_the_subset_is_refused(build_dir, source, cause):
    job = Job("\n" + source, VARIABLES)
    result = render(build_dir, job)
    assert isinstance(reference(job), str)
    assert result.code == "unsupported"
    assert result.error.startswith("chat template line 2: ") and cause in result.error


def test_a_byte_order_mark_is_dropped(build_dir):
    assert render(build_dir, Job("\ufeff  {% if true %}\na\ufeff{% endif %}")).text == "a\ufeff"


def test_a_refusal_is_one_valid_line(build_dir):
    result = render(build_dir, Job("{{ raise_exception('%s\\nbad: ' ~ s) }}", {"s": "é" * 1000}))
    assert result.code == "invalid" and result.error.startswith("%s bad: éé")


def test_floats_are_spelled_as_python_spells_them(build_dir):
    rng = random.Random(4)
    floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(3000)]
    floats += [2.0**power for power in range(-1074, 1024)] + [10.0**power for power in range(-30, 30)]
    floats += [round(rng.uniform(-1000, 1000), rng.randrange(8)) for _ in range(1000)] + [0.0, -0.0]
    result = render(build_dir, Job("{{ f|tojson }}", {"f": (finite := list(filter(math.isfinite, floats)))}))
    assert result.text[1:-1].split(", ") == [repr(number) for number in finite]


@pytest.mark.parametrize(
    ("source", "python"),
    [
        ("c|upper", str.upper),
        ("c|lower", str.lower),
        ("c|trim", str.strip),
        ("[c]|string", lambda c: repr([c])),
    ],
)
def test_every_character(build_dir, source, python):
    # utf8proc and Python may follow different versions of Unicode: these blocks are stable in both.
    codes = [
        *range(0x180),
        *range(0x386, 0x500),
        *range(0x1E00, 0x2050),
        *range(0x3000, 0x3097),
        *range(0xFB00, 0xFB18),
    ]
    characters = [chr(code) for code in codes if unicodedata.category(chr(code)) != "Cn"]
    result = render(
        build_dir, Job("{% for c in all %}{{ " + source + " }}⛄{% endfor %}", {"all": characters})
    )
    assert result.text.split("⛄")[:-1] == [python(c) for c in characters]
