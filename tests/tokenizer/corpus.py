"""Seeded text that mixes everything a tokenizer treats differently."""

import functools
import random
import unicodedata
from collections.abc import Callable

WORDS = """the of and to in is that it for on with as was at by an be this from or have not are but which one
all were when there can been more time would will about many then them these so some her into two could other
water light people number system between through because different following important government tokenization
naïve café Straße façade İstanbul ǅungla coöperate Việt żółć Ελληνικά русский українська עברית العربية हिन्दी
বাংলা தமிழ் ไทย 中文 汉字 日本語 ひらがな カタカナ 한국어 ქართული አማርኛ""".split()  # noqa: SIM905
ENDINGS = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'T", "'RE", "'Ll", "'ſ", "’s", "'", "''"]
CODE = [
    "for (size_t {a} = 0; {a} < {n}; {a}++) {{\n    {b}[{a}] += 0x{n:X};\n}}\n",
    "def {a}_{b}(self, *args):\n\treturn {{'{a}': {n}e-3}}  # {b}\r\n",
    '<div class="{a}"><a href="https://example.org/{b}?q={n}&x=%20">{b}</a></div>\n',
    '{{"{a}": [{n}, null, "\\u00e9\\n"]}}//\n/\n',
    "{a}{b}HTTPServer.getXMLId::<T>() => -{n}.5 !== ~/.{b}/\n\n\n        ",
]
SPACES = [
    *" \t\n\r\v\f\x1c\x1f\x85\xa0\u1680\u180e\u2000\u2009\u200b\u2028\u2029\u202f\u205f\u3000\ufeff▁",
    *("\r\n", "  ", " \n", "\n\n", "    "),
]
EMOJI = [
    "😀",
    "👍🏽",
    "👩\u200d👩\u200d👧\u200d👦",
    "🇩🇪",
    "❤\ufe0f",
    "1\ufe0f\u20e3",
    "🦙",
    "\U0010ffff",
    "\ufffd",
]
NUMERALS = ["0123456789", "0123456789", "٠١٢٣٤٥", "०१२३", "０１２３", "²³½ⅣⅫ①〇", "𝟘𝟙𝟚"]
SPELLINGS = """<s> </s> <unk> [INST] [/INST] [TOOL_CALLS] <|im_start|> <|im_end|> <|endoftext|>
<|begin_of_text|> <|eot_id|> <|start_header_id|> <think> </think> <tool_call> </tool_response>
<0x0A> <|im_ |> <|im_end| <s""".split()  # noqa: SIM905
BLOCKS = [
    *((0x0, 0x80), (0x20, 0x7F), (0x80, 0x250), (0x250, 0x370), (0x370, 0x530), (0x590, 0x700)),
    *((0x900, 0xE80), (0xF00, 0x1100), (0x1100, 0x1200), (0x1E00, 0x2000), (0x2000, 0x2800)),
    *((0x3000, 0x3400), (0x4E00, 0x4F00), (0xAC00, 0xD7A4), (0xE000, 0xE010), (0xF900, 0xFFF0)),
    *((0x10400, 0x10450), (0x1D100, 0x1D800), (0x20000, 0x20100), (0x2F800, 0x2FA1E)),
]


@functools.cache
def _characters(block: tuple[int, int]) -> list[str]:
    """Those of Unicode 3.2, on which every version of every library involved agrees."""
    return [chr(code) for code in range(*block) if unicodedata.ucd_3_2_0.category(chr(code)) != "Cn"]


def _prose(rng: random.Random) -> str:
    words = [
        rng.choice([word, word, word, word.title(), word.upper(), word + rng.choice(ENDINGS)])
        for word in rng.choices(WORDS, k=rng.randint(1, 14))
    ]
    return " ".join(words) + rng.choice([". ", ", ", "?\n", "!!\n\n", "…", " — ", ": “", ""])


def _code(rng: random.Random) -> str:
    return rng.choice(CODE).format(a=rng.choice(WORDS), b=rng.choice(WORDS), n=rng.randrange(10**7))


def _script(rng: random.Random) -> str:
    return "".join(rng.choices(_characters(rng.choice(BLOCKS)), k=rng.randint(1, 12)))


def _accents(rng: random.Random) -> str:
    marks = "".join(rng.choices(_characters((0x300, 0x370)), k=rng.randint(0, 4)))
    return unicodedata.normalize("NFD", rng.choice([*WORDS, "<", "=", ">", " "])) + marks


def _run(rng: random.Random) -> str:
    return rng.choice("aA0 \n=-.é中") * rng.randint(2, 70)


def _draws(pool: list[str] | str, most: int) -> Callable[[random.Random], str]:
    return lambda rng: "".join(rng.choices(pool, k=rng.randint(1, most)))


def _number(rng: random.Random) -> str:
    return _draws(rng.choice(NUMERALS), 11)(rng) + rng.choice(["", " ", ".", ",", "th"])


@functools.cache
def mixed_text(seed: int, characters: int, spellings: bool = True) -> str:
    """`spellings` adds those of control tokens, and near misses."""
    rng = random.Random(seed)
    makers = [_prose, _prose, _code, _script, _script, _accents, _number, _draws(SPACES, 5), _draws(EMOJI, 3)]
    makers = 4 * makers + [_run] + (3 * [_draws(SPELLINGS, 2)] if spellings else [])
    parts, size = [], 0
    while size < characters:
        parts.append(rng.choice(makers)(rng))
        size += len(parts[-1])
    return "".join(parts)


def snippets(seed: int, count: int, spellings: bool = True) -> list[str]:
    """Short texts, for what happens only at the start or end of one."""
    rng, text = random.Random(seed), mixed_text(seed, 50_000, spellings)
    starts = [rng.randrange(len(text)) for _ in range(count)]
    return ["", " ", "  a", "▁a", "\n", *(text[start : start + rng.randint(1, 60)] for start in starts)]
