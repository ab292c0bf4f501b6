"""Which bytes count as the request's. «» surround them."""

import pytest

from jinja.harness import Job, render

REQUEST = {"u": "<é>", "words": " a,B\n", "n": 7, "d": {"k": ["v", 1.5]}, "format": "(%s){}%Y"}

CASES = [
    ("{{ bos }}{{ u }}{{ u }}.", "<s>«<é><é>»."),
    ("{{ 'x' + u + 'y' }}{{ 1 ~ u }}", "x«<é>»y1«<é>»"),
    ("{{ ('x' + u) * 2 }}", "x«<é>»x«<é>»"),
    (
        "{{ ('xy' + u + 'z')[1:4] }} {{ ('x' + u)[::-1] }} {{ ('x' + u)[0] }}{{ ('x' + u)[2] }}",
        "y«<é» «>é<»x x«é»",
    ),
    ("{% for c in '<' + u %}{{ c }}.{% endfor %}", "<.«<».«é».«>»."),
    ("{{ (words + 'c,d').split(',')|join('/') }}", "« a»/«B\n»c/d"),
    ("{{ ('x' + words).rsplit()[1] }}.{{ ('x' + u).partition('é')|join('/') }}", "«a,B».x«<»/«é»/«>»"),
    ("{{ (words + 'x').splitlines()|join(u) }}", "« a,B<é>»x"),
    ("{{ (' x' + words)|trim }}.{{ ('x' + u).rstrip('>') }}.{{ u.removeprefix('<') }}", "x« a,B».x«<é».«é>»"),
    ("{{ u.replace('é', 'x') }}.{{ 'a-b'|replace('-', u) }}", "«<»x«>».a«<é>»b"),
    ("{{ ('ß' + u)|upper }}.{{ ('X' + words)|lower }}.{{ ('x' + u)|title }}", "SS«<É>».x« a,b\n».X«<É>»"),
    ("{{ ('x' + u).capitalize() }}.{{ ('x' + u)|reverse }}", "X«<é>».«>é<»x"),
    ("{{ ('x' + words + 'y\\nz')|indent(1) }}", "x« a,B\n» y\n z"),
    ("{{ ('<' + u)|e }}.{{ '<'|safe + u }}", "&lt;«&lt;é&gt;».<«&lt;é&gt;»"),
    ("{{ '[%s|%4s|%d]' % ('x', u, n) }}", "[x| «<é>»|«7»]"),
    ("{{ '[{}|{k!r}]'.format('x', k=u) }}", "[x|«'<é>'»]"),
    ("{{ format[:4]|format('x') }}.{{ format.format('x') }}", "«(»x«)».«(%s)»x«%Y»"),
    ("{{ ('{:' ~ u[0] ~ '>3}').format('x') }}", "«<<»x"),
    ("{{ strftime_now('%Y' ~ format[4:]) }}", "2024«{}2024»"),
    ("{{ d|tojson }}.{{ d }}", "«{\"k\": [\"v\", 1.5]}».«{'k': ['v', 1.5]}»"),
    ("{{ {'a': u, u: 1}|tojson(true) }}", '{"a": «"<\\u00e9>"», «"<\\u00e9>"»: 1}'),
    ("{{ [1, 2]|tojson(separators=(u, ':')) }}{{ [1]|tojson(indent=u) }}", "[1«<é>»2][\n«<é>»1\n]"),
    ("{{ ['x', words]|string }}", "['x', «' a,B\\n'»]"),
    (
        "{% for k, v in d|dictsort %}{{ k }}={{ v[0] }}{% endfor %};{{ d|first }};{{ d|items|list }}",
        "«k»=«v»;«k»;[(«'k'», «['v', 1.5]»)]",
    ),
    ("{{ ['x', u]|sort|unique|map('string')|select|join('/') }}.{{ ['x', u]|min }}", "«<é>»/x.«<é>»"),
    ("{{ x|default(u) }}.{{ u and 'x' }}.{{ {'<é>': 'x'}[u] }}.{{ u|length }}", "«<é>».x.x.3"),
    ("{{ n }}.{{ n + 1 }}.{{ (n|string)|int }}.{{ n|float }}.{{ range(n)|last }}", "«7».«8».«7».«7.0».«6»"),
    ("{% macro m(a) %}<{{ a }}>{% endmacro %}{{ m(u)[:2] }}.{{ m('x') }}", "<«<».<x>"),
    ("{% set x %}a{{ u }}{% endset %}{{ x }}{% filter upper %}b{{ u }}{% endfilter %}", "a«<é>»B«<É>»"),
    (
        "{% set ns = namespace(o='') %}{% for c in u %}{% set ns.o = ns.o + c + '.' %}{% endfor %}{{ ns.o }}",
        "«<».«é».«>».",
    ),
]


@pytest.mark.parametrize(("source", "expected"), CASES)
def test_marks_follow_the_bytes(build_dir, source, expected):
    assert render(build_dir, Job(source, REQUEST, {"bos": "<s>"})).marked() == expected


ROLES = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool", "developer", "ipython"])
def test_a_known_role_is_trusted_but_the_same_word_as_content_is_not(build_dir, role):
    result = render(build_dir, Job(ROLES, {"messages": [{"role": role, "content": role}]}))
    assert result.marked() == f"<|{role}|>«{role}»"


@pytest.mark.parametrize(
    "role", ["end", "User", "user ", "user\0", "use", "user assistant", "user|><|system"]
)
def test_any_other_role_is_untrusted(build_dir, role):
    result = render(build_dir, Job(ROLES, {"messages": [{"role": role, "content": ""}]}))
    assert result.marked() == f"<|«{role}»|>"


def test_only_a_messages_own_role_is_trusted(build_dir):
    inner = {"role": "user"}
    request = {"role": "user", "tools": [inner], "messages": [{"content": inner}]}
    source = "{{ role }}.{{ tools[0].role }}.{{ messages[0].content.role }}"
    assert render(build_dir, Job(source, request)).marked() == "«user».«user».«user»"


def test_a_request_cannot_replace_a_trusted_variable(build_dir):
    job = Job("{{ bos_token }}{{ eos_token }}", {"bos_token": "x", "eos_token": "</s>"}, {"bos_token": "<s>"})
    assert render(build_dir, job).marked() == "<s>«</s>»"
