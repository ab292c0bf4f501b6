"""Random expressions. Cyrillic letters occur only in the request, and Greek ones only in the template."""

import random
import re
from typing import Any

REQUEST: dict[str, Any] = {
    "s": " Жук ab,ж\n",
    "t": 'it\'s "я"\\ 😀\0\u2003',
    "n": 3,
    "x": 0.1,
    "words": ["б", "Ab", "а", "", "ab"],
    "numbers": [3, -1, 2.5, 3, 0],
    "d": {"b": 1, "ю": "Я", "A": [None, True, {"a": 1e-7}]},
    "rows": [{"a": "ш", "b": 2}, {"a": "Ab", "b": 1}, {"a": "ш", "b": 0, "c": None}],
}

# In a form, S is a string, N a number, I a small integer, L a list, D a dict, B a truth, and A anything.
LEAVES = {
    "S": r"s; t; ''; 'a'; ','; 'b'; ' '; 'λ Δa'; '\n'; 'ab'; '12'; ' -1.5e1'; words[0]; d['ю']; 'ß-x y'",
    "N": "n; x; 0; 1; 2; 7; 2.5; 1e16; 1e-5; (-3); true",
    "I": "0; 1; 2; n; (-1); (-2); 40; none",
    "L": "words; numbers; rows; []; d.A; ['λ', s]; (1, 2)",
    "D": "d; rows[0]; {}; {'λ': s, 1: none}",
    "B": "true; false",
    "A": "none; missing; d.missing",
}
FORMS = {
    "S": """S + S; A ~ A; S * I; S[I]; S[I:I]; S[I:I:I]; S.strip(); S.lstrip(S); S.rstrip(S); S|trim;
        A|trim(S); S.upper(); S.lower(); S.title(); S.capitalize(); A|title; A|upper; A|lower;
        A|capitalize; A|string; S.replace(S, S); S.replace(S, S, n); A|replace(A, A); L|join(S); A|join;
        S.join(L); S|reverse|join; A|tojson; A|tojson(indent=I|int); A|tojson(B, sort_keys=B);
        A|tojson(separators=(S ~ '', ': ')); S|indent; S|indent(n, B, B); S.removeprefix(S);
        S.removesuffix(S); '%s λ %r' % (A, A); '%5.2f|%-4d' % (N, N); '%+08.1e' % N; '%.2s'|format(A);
        '{} λ {k!r}'.format(A, k=A); '{:λ^7.3}'.format(S); S|first; S|last; '{0:06.2f}'.format(N);
        A|e|string ~ ''; rows|join(S, attribute='a')""",
    "N": """N + N; N - N; N * N; N / N; N // N; N % N; N ** 2; -N; +N; A|length; A|int; A|float; N|abs;
        N|round; N|round(1); N|round(1, 'floor'); S.find(S); S.rfind(S, I, I); S.count(S, I); S.index(S);
        L.count(A); L.index(A); numbers|sum(start=N); L|min; L|max; S|int(7, 16); N + N * N - N""",
    "I": "S|length % 3",
    "L": """[A, A]; (A,); L + L; L * I; L[I:I]; L[I:I:I]; A|list; S.split(); S.split(S); S.rsplit(S, n);
        S.split(none, 1); S.rsplit(none, 1); S.splitlines(not B); S.partition(S); S.rpartition(S);
        L|sort; L|sort(not B, B); rows|sort(not B, attribute='a'); D|dictsort; D|dictsort(B, 'value');
        D|items|list; D.keys()|list; D.values()|list; D.items()|list; L|reverse|list; L|unique|list;
        L|select|list; L|reject('string')|list; L|select('eq', A)|list; L|map('string')|list;
        L|map('default', A, B)|list; L|map(attribute='a', default=A)|list;
        L|selectattr('a', 'in', L)|list; L|rejectattr('b')|list; range(I, n)|list; range(n, I, -1)|list""",
    "D": "{S: A, N: A}; dict(D, a=A); dict(D|items)",
    "B": """A == A; A != A; N < N; S <= S; L > L; N < N <= N; A >= A; A in A; S in S; S not in L; S in D;
        not A; A is defined; A is none; A is string; A is mapping; A is iterable; A is sequence;
        A is number; A is integer; A is float; A is boolean; A is not true; A is false; N is odd;
        N is divisibleby(N); S is lower; S is upper; S.startswith(S); S.endswith((S, S));
        S.startswith(S, I, I); S.isalpha(); S.isdigit(); S.isspace(); not B or B and B""",
    "A": """A if A else A; A if B; A and A; A or A; A|default(A); A|default(A, true); L[I]; D[S]; D.a;
        A.b; D.get(A); D.get(S, A); A|first; A|last; A + A; A - A; A * I; A[A]""",
}


def expression(rng: random.Random, kind: str, depth: int) -> str:
    if rng.random() < (0.75 if kind == "A" else 0.03):
        kind = rng.choice("SSNLDB")
    is_leaf = depth == 0 or rng.random() < (0.9 if kind == "I" else 0.15)
    form = rng.choice((LEAVES if is_leaf else FORMS)[kind].split(";")).strip()
    if is_leaf:
        # Jinja computes constants as it compiles, by slightly different rules.
        return f"({form} if n else n)"
    return "(" + re.sub(r"\b[SNILDBA]\b", lambda slot: expression(rng, slot[0], depth - 1), form) + ")"


def expressions(seed: int, count: int) -> list[str]:
    rng = random.Random(seed)
    return ["{{ " + expression(rng, "A", rng.randint(1, 3)) + " }}" for _ in range(count)]
