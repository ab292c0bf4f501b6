"""Seeded random templates against jinja2."""

import random
import re

import pytest

from jinja.expressions import REQUEST, expressions
from jinja.harness import TEMPLATES, Job, agrees, assert_all_agree, reference, render_all


@pytest.mark.parametrize("seed", range(3))
def test_expressions(build_dir, seed):
    jobs = [Job(source, REQUEST) for source in expressions(seed, 1000)]
    rendered = 0
    for job, result in zip(jobs, render_all(build_dir, jobs), strict=True):
        if "64-bit" in result.error:
            continue
        assert agrees(result, reference(job)), (job.template, result, reference(job))
        if result.text is not None:
            rendered += 1
            assert not re.search(r"[а-яА-Я]|\\u04", "".join(result.pieces()[::2])), job.template
            assert not re.search(r"[α-ωΑ-Ω]|\\u03", "".join(result.pieces()[1::2])), job.template
    assert rendered > 700


def spaced_template(rng):
    def tag(opener, inside, closer):
        closing_signs = ["", "", "-"] if opener == "{{" else ["", "", "-", "+"]
        return f"{opener}{rng.choice(['', '', '-', '+'])} {inside} {rng.choice(closing_signs)}{closer}"

    def text():
        return "".join(
            rng.choices([" ", " ", "\t", "\n", "\n", "\r\n", "\r", "\xa0", "x"], k=rng.randrange(4))
        )

    def piece():
        return rng.choice(
            [
                tag("{{", "1", "}}"),
                tag("{#", "note", "#}"),
                tag("{%", "if true", "%}") + text() + tag("{%", "endif", "%}"),
                rng.choice(["{% raw %}", "{%- raw -%}", "{%+raw%}"]) + text() + tag("{%", "endraw", "%}"),
            ]
        )

    return text() + "".join(piece() + text() for _ in range(rng.randrange(4)))


def test_white_space_control(build_dir):
    rng = random.Random(1)
    results = assert_all_agree(build_dir, [Job(spaced_template(rng)) for _ in range(1500)])
    assert all(result.text is not None for result in results)


def statements(rng, depth, in_loop=False):
    a, b = rng.choice("ab"), rng.choice("ab")
    forms = [
        f"{{{{ {a} }}}},",
        f"{{% set {a} = {b} ~ {rng.randrange(9)} %}}",
        f"{{% set ns.{a} = (ns.{b} ~ {a} ~ s)[-40:] %}}",
        f"{{% set ns.{a} = {b} ~ ns.{a} %}}",
        f"{{% set ns.list = ns.list + [{a} ~ '!'] %}}{{{{ (ns.list + [1])[-2:] }}}}",
        "{% set ns.count = ns.count + 1 %}",
    ]
    if in_loop:
        forms += ["{{ loop.index }}{{ loop.last }}", "{% if ns.count is odd %}{% break %}{% endif %}"]
        forms += ["{% if loop.first %}{% continue %}{% endif %}", f"{{{{ loop.changed(ns.{a} ~ '.') }}}}"]
    if depth:
        body, other = statements(rng, depth - 1, in_loop), statements(rng, depth - 1)
        loop_body = statements(rng, depth - 1, True)
        forms += 2 * [
            f"{{% if ns.count is even %}}{body}{{% else %}}{other}{{% endif %}}",
            f"{{% for {a} in 'xyz' %}}{loop_body}{{% else %}}-{{% endfor %}}",
            f"{{% for i in range(4) if (i + ns.count) % 3 %}}{loop_body}{{% endfor %}}",
            f"{{% set {a} %}}{other}{{% endset %}}",
            f"{{% with {a} = {b} %}}{body}{{% endwith %}}",
            f"{{% macro m({a}) %}}{other}{{% endmacro %}}{{{{ m({b}) }}}}",
        ]
    return "".join(rng.choices(forms, k=rng.randint(1, 3)))


def test_scopes_and_loops(build_dir):
    rng = random.Random(2)
    start = "{% set a, b = 'AB' %}{% set ns = namespace(a='', b='', list=[], count=0) %}"
    jobs = [Job(start + statements(rng, 3) + "{{ a }}{{ b }}{{ ns }}", REQUEST) for _ in range(200)]
    assert all(result.text is not None for result in assert_all_agree(build_dir, jobs))


def test_damaged_templates_render_or_name_a_line(build_dir):
    rng = random.Random(3)
    jobs = []
    for source in TEMPLATES.values():
        for _ in range(150):
            at = rng.randrange(len(source))
            rest = rng.choice(
                ["", source[at + rng.randrange(20) :], rng.choice("{}()[]'|%.é\0") + source[at:]]
            )
            jobs.append(Job(source[:at] + rest, {"messages": [{"role": "user", "content": "Hi"}]}))
    results = render_all(build_dir, jobs)
    for result in results:
        assert result.text is not None or result.code == "invalid" or re.search(r"line \d+: ", result.error)
    assert {"", "syntax"} <= {result.code for result in results}
