"""Prompts to train a drafter on, and others, with different topics and wordings, to measure it on."""

import random
import re
from collections.abc import Iterable, Iterator

# A word that no training prompt holds, and the prompt that is about it.
HELD_OUT = {
    "volcano": "Why does a volcano erupt, and can anybody predict when it will?",
    "vaccine": "My daughter asked me how a vaccine protects her. What do I say?",
    "inflation": "Who wins and who loses when inflation is high?",
    "napoleon": "Where did Napoleon go wrong?",
    "glacier": "Suppose a glacier melts completely. What follows for the valley below?",
    "chess": "I keep losing at chess in the opening. Any advice?",
    "pancake": "We have flour, eggs and milk at home. Walk me through a pancake breakfast.",
    "lisbon": "We land in Lisbon on Friday and leave on Sunday. What must we see?",
    "landlord": "My landlord has not fixed the heating. Put together a firm but polite note to him.",
    "lighthouse": "Make up a bedtime tale in which a lighthouse keeper finds something odd.",
    "autumn": "Four verses on autumn, please.",
    "insomnia": "Which habits make insomnia worse, and which ones cure it?",
    "bicycle": "The chain on my bicycle keeps slipping off. Where do I begin?",
    "octopus": "Is an octopus really as clever as people claim?",
    "mortgage": "Fixed or variable mortgage: which suits a young family?",
    "violin": "At forty, am I too old to take up the violin?",
    "bakery": "Our bakery opens next month and needs a launch announcement.",
    "eclipse": "During an eclipse, what exactly blocks the light?",
    "palindrome": "Show me Python that tells whether some text is a palindrome.",
    "fahrenheit": "Celsius to Fahrenheit, as a small JavaScript helper, please.",
    "invoice": "Each invoice row has a customer and an amount. Total them per customer in SQL.",
    "deadlock": "Two threads of mine hang forever. Could it be a deadlock, and how would I know?",
    "marbles": "Tom owns 14 marbles, wins 9 more and then loses 5. Work out what remains.",
    "referee": "Ought a referee to rely on video replays? Argue both sides.",
}
SHARED_WORDS = 5  # in a row make a wording the same

_TEMPLATES = """
What is {a}?
What is the meaning of {a}?
Tell me about {a}.
Explain {a} in simple terms.
Explain how {a} works.
Explain {a} to a child.
Describe {a} in detail.
Give me an overview of {a}.
Summarize the history of {a}.
Why is {a} important?
Why do people care about {a}?
How does {a} affect {b}?
How is {a} related to {b}?
What is the difference between {a} and {b}?
Compare {a} with {b}.
Which is better, {a} or {b}? Give reasons.
What are the pros and cons of {a}?
What are the main causes of {a}?
What are the effects of {a} on society?
What would happen without {a}?
What role does {a} play in {b}?
Is it true that {a} depends on {b}?
Is {a} dangerous?
Do you think {a} is a good idea?
Should schools teach {a}?
When did {a} first appear?
Who is best known for {a}?
Who was {name}?
What is {name} famous for?
What can I do in {name}?
Plan a {n}-day trip to {name}.
List {n} facts about {a}.
Give {n} tips for dealing with {a}.
Name {n} common mistakes with {a}.
Suggest {n} ideas for a project on {a}.
How can I get better at {a}?
How do I get started with {a}?
How do I choose the right {a}?
How do I repair a broken {a}?
How can I save money on {a}?
How can I stay healthy despite {a}?
Give step-by-step instructions for making {a}.
Give me a recipe that uses {a}.
I am worried about {a}. What should I do?
I have a problem with my {a}. Can you help?
I'm a student and I don't understand {a}.
I want to learn about {a}, but I have little time.
My friend {name} told me about {a}. Is it worth trying?
I run a small business. How can {a} help me?
Write a paragraph about {a}.
Write a short essay on {a} and {b}.
Write a poem about {a}.
Write a song about {a} and {b}.
Write a short story about {a} and {b}.
Tell a story about {name}, who discovers {a}.
Write a dialogue between two friends about {a}.
Write an email to {name} asking about {a}.
Write a letter of complaint about {a}.
Draft a message to my manager about {a}.
Write an advertisement for a new {a}.
Write a blog post about {a}.
Write a news report on {a} in {name}.
Write a persuasive speech in favor of {a}.
Write a {language} function that {task}.
Write a {language} function that {task}, for a program about {a}.
In {language}, implement a method that {task}, and explain it.
I need {language} code that {task}.
Write a {language} class that represents a {a}.
Write a query that finds every {a} with more than {m} {b}.
How do I handle {a} in {language}?
My {language} program fails with an error about {a}. How do I debug it?
What does {a} mean in computer science?
{name} has {m} units of {a} and buys {n} more. How many are there now?
One {a} costs {m} dollars. How much do {n} cost? Think step by step.
Solve for x: {n}x + {m} = {k}.
What is {m} percent of {k}?
""".strip().splitlines()
_OPENINGS = ("", "", "", "", "Hi! ", "Quick question. ", "I was reading about {b}. ", "This is for a class. ")
_CLOSINGS = ("", "", "", "", "", " Give an example.", " Be thorough.", " Use a list.", " Thanks!")
_LANGUAGES = ("Python", "Python", "Python", "JavaScript", "Java", "C", "C++", "Go")
_ACTIONS = ("sorts", "reverses", "validates", "parses", "prints", "sums", "filters", "searches", "copies")
_OBJECTS = ("a list", "a string", "a file", "a dictionary", "a tree", "a matrix", "an array of numbers")


def words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def _wordings(text: str) -> set[tuple[str, ...]]:
    found = words(text)
    return {tuple(found[i : i + SHARED_WORDS]) for i in range(len(found) - SHARED_WORDS + 1)}


_HELD_OUT_TOPICS = re.compile("|".join(HELD_OUT), re.IGNORECASE)
_HELD_OUT_WORDINGS = {wording for prompt in HELD_OUT.values() for wording in _wordings(prompt)}


def resembles_held_out(prompt: str) -> bool:
    return bool(_HELD_OUT_TOPICS.search(prompt) or _wordings(prompt) & _HELD_OUT_WORDINGS)


def training_prompts(vocabulary: Iterable[str], seed: int = 0) -> Iterator[str]:
    """Without end. The topics are the tokenizer's own whole words, of which there are thousands."""
    known = {token[1:] for token in vocabulary if re.fullmatch("[Ġ▁][A-Za-z][a-z]{3,}", token)}
    known = {word for word in known if not _HELD_OUT_TOPICS.search(word)}
    endings = ("tion", "ism", "ogy", "ity", "ment", "ics", "ture", "ence")
    nouns = sorted(w for w in known if w.islower() and (w + "s" in known or w.endswith(endings)))
    names = sorted(w for w in known if not w.islower() and w.lower() not in known)
    if not nouns or not names:
        raise ValueError("the tokenizer has no English words to make topics of")
    rng = random.Random(seed)
    while True:
        prompt = (rng.choice(_OPENINGS) + rng.choice(_TEMPLATES) + rng.choice(_CLOSINGS)).format(
            a=rng.choice(nouns),
            b=rng.choice(nouns),
            name=rng.choice(names),
            language=rng.choice(_LANGUAGES),
            task=f"{rng.choice(_ACTIONS)} {rng.choice(_OBJECTS)}",
            n=rng.randint(2, 9),
            m=rng.randint(10, 60),
            k=rng.randint(61, 400),
        )
        if not resembles_held_out(prompt):
            yield prompt
