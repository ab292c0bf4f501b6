"""Long conversations render, and no template or request runs without end."""

import pytest

from jinja.conversations import SPECIAL, TOOLS, say
from jinja.harness import TEMPLATES, Job, reference, render


def accumulate(start, step, result="ns.out"):
    return (
        f"{{% set ns = namespace(out={start}) %}}{{% for m in messages %}}"
        f"{{% set ns.out = {step} %}}{{% endfor %}}{{{{ {result} }}}}"
    )


IDIOMS = {
    "append": accumulate("''", "ns.out + '<|' + m.role + '|>' + m.content|trim"),
    "prepend": accumulate("''", "m.role ~ m.content ~ ns.out"),
    "list": accumulate("[]", "ns.out + [m.content]", "ns.out|join"),
    "json": "{{ messages|tojson(indent=2) }}",
}


@pytest.fixture(scope="module")
def long_request():
    turns = [say(["user", "assistant"][i % 2], f"{i} " + "naïve text, " * 390) for i in range(2000)]
    return {"messages": turns, "tools": TOOLS}


@pytest.mark.parametrize("name", [*TEMPLATES, *IDIOMS])
def test_2000_messages_of_10_megabytes(build_dir, long_request, name):
    # The budgets are linear in the request, so copying the prompt for each message would exceed them.
    job = Job({**TEMPLATES, **IDIOMS}[name], long_request, SPECIAL)
    result = render(build_dir, job)
    assert result.error == "" and len(result.text.encode()) > 10_000_000
    if name in ("append", "prepend"):  # which take Python quadratic time
        turns = [(m["role"], m["content"]) for m in long_request["messages"]]
        pieces = [f"<|{r}|>{c.strip()}" for r, c in turns] if name == "append" else map("".join, turns[::-1])
        expected = "".join(pieces)
    else:
        expected = reference(job)
    assert [result.text] == [expected]  # in lists, to spare pytest a diff of the texts


@pytest.mark.parametrize("character", ["a", " ", "\n"])
def test_a_long_run_of_one_character(build_dir, character):
    source = (
        "{{ s|trim }}{{ s.split('\\n')|length }}{{ s.rstrip('\\n')|tojson }}"
        "{{ s.replace(s[:999] ~ 'b', '') }}"
    )
    job = Job(source + "{% for c in s %}{{ c }}{% endfor %}", {"s": character * 131072})
    assert [render(build_dir, job).text] == [reference(job)]


def test_a_dict_with_many_keys(build_dir):
    job = Job("{% for k in d %}{{ d[k] }}{% endfor %}", {"d": {f"key{i}": i % 10 for i in range(100_000)}})
    assert [render(build_dir, job).text] == ["0123456789" * 10_000]


def test_a_loop_gives_back_the_memory_of_each_round(build_dir):
    source = accumulate("0", "ns.out + (text ~ m)|length")
    result = render(build_dir, Job(source, {"messages": [""] * 200, "text": "x" * 1_000_000}))
    assert result.text == "200000000"


def repeated(start, step, result):
    return "{% set messages = range(2000) %}" + accumulate(start, step, result)


DOUBLED = "{% set x = [1] %}{% set y = [1] %}" + "{% set x = [x, x] %}{% set y = [y, y] %}" * 60
slow = pytest.mark.slow
RUNAWAYS = [
    pytest.param(
        "{% set r = range(100000) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "steps",
        id="loops",
        marks=slow,
    ),
    pytest.param(
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "limit",
        id="calls",
        marks=slow,
    ),
    pytest.param(
        "{% set t = ('ab',) * 1000000 %}{% for i in range(100000) %}{{ ''.startswith(t) }}{% endfor %}",
        "steps",
        id="many prefixes",
        marks=slow,
    ),
    pytest.param(DOUBLED + "{{ x == y }}", "steps", id="comparing a doubled list", marks=slow),
    pytest.param(DOUBLED + "{{ x|tojson }}", "limit", id="printing a doubled list", marks=slow),
    pytest.param("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nesting", id="recursion"),
    pytest.param("{% set ns = namespace() %}{% set ns.me = ns %}{{ ns }}", "nesting", id="cycle"),
    pytest.param(repeated("[]", "[ns.out]", "ns.out|tojson"), "nesting", id="deep list"),
    pytest.param(repeated("'ab'", "ns.out + ns.out", "1"), "memory", id="doubled string"),
    pytest.param(repeated("[1]", "ns.out + ns.out", "1"), "memory", id="doubled list"),
    pytest.param("{{ 'ab' * 9223372036854775807 }}", "memory", id="repeated string"),
    pytest.param("{{ [1, 2] * 9223372036854775807 }}", "memory", id="repeated list"),
    pytest.param("{{ '%2000000000s' % 1 }}", "memory", id="padding"),
    pytest.param("{{ [1]|tojson(indent=2 ** 40) }}", "memory", id="indentation"),
    pytest.param(
        "{% set s = 'x' * 99999 %}{% for i in range(99999) %}{{ s }}{% endfor %}", "memory", id="output"
    ),
    pytest.param("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nesting", id="parentheses"),
    pytest.param("{{ " + "-" * 5000 + "1 }}", "nesting", id="signs"),
    pytest.param("{{ " + "not " * 5000 + "1 }}", "nesting", id="negations"),
    pytest.param("{{ 1" + " + 1" * 5000 + " }}", "nesting", id="long sum"),
    pytest.param("{% if 1 %}" * 5000, "nesting", id="blocks"),
    pytest.param("x" * (2**20 + 1), "1048577 bytes", id="source"),
]


@pytest.mark.parametrize(("source", "cause"), RUNAWAYS)
def test_a_runaway_stops(build_dir, source, cause):
    result = render(build_dir, Job(source))
    assert result.text is None and "the limit of" in result.error and cause in result.error


def test_a_deeply_nested_request(build_dir):
    nested = []
    for _ in range(800):
        nested = [nested]
    result = render(build_dir, Job("{{ " + "[" * 40 + "x" + "]" * 40 + "|string|length }}", {"x": nested}))
    assert result.text == "1682"
