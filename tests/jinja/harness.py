"""Renders a job twice: with our interpreter, and with jinja2 set up as transformers sets it up."""

import copy
import functools
import json
import subprocess
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

NOW = 1709622489
TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted((Path(__file__).parent / "templates").glob("*.jinja"))
}


@dataclass
class Job:
    template: str
    request: dict[str, Any] = field(default_factory=dict)
    trusted: dict[str, Any] = field(default_factory=dict)
    now: int = NOW


@dataclass
class Result:
    text: str | None = None
    ranges: list[list[int]] = field(default_factory=list)
    seconds: float = 0
    code: str = ""
    error: str = ""

    def pieces(self) -> list[str]:
        """The text in runs that are trusted, untrusted, trusted and so on."""
        assert self.text is not None, self.error
        data = self.text.encode()
        edges = [edge for pair in self.ranges for edge in pair]
        assert edges == sorted(set(edges)) and all(edge <= len(data) for edge in edges)
        return [data[start:end].decode() for start, end in zip([0, *edges], [*edges, len(data)], strict=True)]

    def marked(self) -> str:
        """The text with «» around what is untrusted."""
        return "".join(f"«{piece}»" if i % 2 else piece for i, piece in enumerate(self.pieces()))


def render_all(build_dir: Path, jobs: Sequence[Job]) -> list[Result]:
    lines = "".join(json.dumps(vars(job)) + "\n" for job in jobs).encode()
    driver = build_dir / "tests" / "bin" / "jinja_driver"
    done = subprocess.run([driver], input=lines, capture_output=True, timeout=600, check=False)
    results = [Result(**json.loads(line)) for line in done.stdout.splitlines()]
    assert done.returncode == 0, f"job {len(results)}: {done.stderr.decode(errors='replace')}"
    assert len(results) == len(jobs)
    return results


def render(build_dir: Path, job: Job) -> Result:
    return render_all(build_dir, [job])[0]


class RefusedError(Exception):
    """The template called raise_exception."""


class GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("run_body"), [], [], body, lineno=line)

    def run_body(self, caller: Callable[[], str]) -> str:
        return caller()


def refuse(message: str) -> NoReturn:
    raise RefusedError(message)


def tojson(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
)
ENVIRONMENT.filters["tojson"] = tojson
ENVIRONMENT.globals["raise_exception"] = refuse
compile_reference = functools.lru_cache(maxsize=16)(ENVIRONMENT.from_string)


def reference(job: Job) -> str | Exception:
    provided = {"tools": None, "documents": None, "strftime_now": datetime.fromtimestamp(job.now).strftime}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            request = copy.deepcopy(job.request)  # jinja2's `indent` appends to a list that it is given
            return compile_reference(job.template).render({**provided, **request, **job.trusted})
    except Exception as error:
        return error


def agrees(result: Result, expected: str | Exception) -> bool:
    if isinstance(expected, RefusedError):
        return result.code == "invalid" and result.error.split() == str(expected).split()
    return result.text is None if isinstance(expected, Exception) else result.text == expected


def assert_all_agree(build_dir: Path, jobs: Sequence[Job]) -> list[Result]:
    results = render_all(build_dir, jobs)
    for job, result in zip(jobs, results, strict=True):
        expected = reference(job)
        assert agrees(result, expected), f"{job}\nours:   {result}\njinja2: {expected!r}"
    return results
