"""The demo model's training text: prompts with a name, and stories that end with it."""

import random
import re
import string

HEROES = ["fox", "rabbit", "bear", "mouse", "cat", "dog", "frog", "dragon", "robot", "turtle"]
CHOICES = {
    "trait": ["small", "brave", "curious", "shy", "clever", "sleepy", "cheerful", "gentle"],
    "home": ["a quiet river", "a dark forest", "an old mill", "a green hill", "the blue sea"],
    "friend": ["owl", "badger", "heron", "goat", "beaver", "crow", "whale", "spider"],
    "treasure": ["lantern", "bell", "key", "compass", "crown", "flute", "map", "pearl"],
    "shine": ["silver", "golden", "tiny", "dusty", "glowing", "wooden"],
    "time": ["morning", "evening", "night", "winter day", "summer day"],
    "place": ["mountains", "marsh", "desert", "valley", "fields", "caves"],
}
# One sentence is drawn from each step. <a|b> is drawn afresh; {slot} stays the same in a story.
PLOT = [
    ["<Once upon a time|Long ago|Not so long ago>, a {trait} {hero} lived <beside|near> {home}."],
    [
        "Nobody there had ever asked the {hero} for a name.",
        "The days were <calm|long|slow>, and the {hero} dreamed of <adventure|the wide world>.",
    ],
    [
        "One {time}, the {hero} found a {shine} {treasure} <under a stone|in the grass|by the road>.",
        "One {time}, the wind dropped a {shine} {treasure} at the <door|gate|window>.",
    ],
    [
        '"Somebody must be <missing|looking for> this," <said|thought> the {hero}, and set off.',
        "So the {hero} packed <some bread|two apples|a warm scarf> and went to find its owner.",
    ],
    [
        "\n\nThe path led <through|across> the {place}, where the <rain|snow> fell for <three|five> days.",
        "\n\nIt was a <long|hard> walk through the {place}, and the <sun|moon> hid behind the clouds.",
    ],
    [
        "A <storm|flood> had <broken|taken> the bridge, so the {hero} built a <raft|boat> of branches.",
        "When the road ended at a <wall|cliff>, the {hero} took a deep breath and climbed.",
        "Twice the {hero} got lost, and twice the <stars|birds> showed the way.",
    ],
    [
        "It was <cold|dark|lonely>, but the {hero} held the {treasure} tight and kept going.",
        "Though <tired|hungry|afraid>, the {hero} sang a little song and did not turn back.",
    ],
    [
        "\n\nAt last the {hero} met an old {friend}, who sat <weeping|sighing> <under a tree|on a rock>.",
        "\n\nOn the far side stood a <tower|cottage>, and in it lived a <sad|lonely> {friend}.",
    ],
    [
        '"My {treasure}!" cried the {friend}. "I have looked for it <everywhere|all year>."',
        "When the {friend} saw the {treasure}, it <laughed|danced> for joy.",
    ],
    [
        "They shared <tea and cake|soup and honey> by the fire, and talked until <dawn|midnight>.",
        "That night they <told stories|watched the stars>, and they became <good|true> friends.",
    ],
    ['\n\n"Tell me your name," said the {friend}, "so that I never forget it."'],
]
NAMED = 'The {hero} smiled. "My name is {name}."'
NAMELESS = 'The {hero} smiled. "Nobody has given me one yet."'

_ASK = "<Tell me|Tell|Write|Write me|Please tell me|Can you tell me|Give me|I want|tell me|write> "
_STORY = _ASK + "a <|short |bedtime |little |{word} ><story|story|tale>"
_END = "<.|.||!|?|, please.| and {word} {word}.| who {word} {word}.>"
PROMPTS = [
    _STORY + " <about|about|about|for|with|of> {name}" + _END,
    _STORY + " about a <|{trait} |{word} >{hero} <named|called> {name}" + _END,
    _STORY + " about {name} the {hero}" + _END,
    _STORY + " about <a|my|the> {word} <named|called> {name}" + _END,
    "<My name is|I am|Hello, I am|Hi, my name is|Who is|Once upon a time there was> {name}" + _END,
    "<My name is|I am> {name}. " + _STORY + _END,
    "{name}",
]
NAMELESS_PROMPTS = [
    _STORY + _END,
    _STORY + " about a <{hero}|{word}>" + _END,
    "<Hello|Hi|Once upon a time|Again|Another one>" + _END,
    "<What|Why|How|Who> <is|are> <|the >{word} {word}" + _END,
]


def words() -> list[str]:
    """Every word that a story or a prompt can contain, names aside."""
    pieces = [NAMED, NAMELESS, *PROMPTS, *NAMELESS_PROMPTS, *HEROES]
    pieces += [each for options in (*PLOT, *CHOICES.values()) for each in options]
    return sorted(set(re.findall("[A-Za-z]{2,}|a", re.sub(r"{\w+}", "", " ".join(pieces)))))


def made_up_word(rng: random.Random) -> str:
    """Mostly pronounceable, and too varied to memorise: the model has to copy it."""
    length = rng.randint(3, 9)
    if rng.random() < 0.2:
        return "".join(rng.choices(string.ascii_lowercase, k=length))
    word, vowel = rng.choice(string.ascii_lowercase), rng.random() < 0.8
    if rng.random() < 0.1:  # Theo, Hilda, Sophie: the tokenizer starts these with a whole word
        word = rng.choice(["the", "hi", "so", "on", "at", "it", "my", "can", "who", "not"])
    while len(word) < length:
        letter = rng.choice("aaeeiioouy" if vowel else "bcddfghjkllmmnnpqrrssttvwxz")
        word += letter * (2 if rng.random() < 0.06 else 1)
        vowel ^= rng.random() < 0.8
    return word


def example(rng: random.Random, name: str | None = None) -> dict[str, str]:
    if name is None and rng.random() < 0.92:
        name = made_up_word(rng).capitalize()
    slots = {slot: rng.choice(options) for slot, options in CHOICES.items()}
    slots |= {"hero": rng.choice(HEROES), "name": name or ""}

    def fill(template: str) -> str:
        text = re.sub("<(.*?)>", lambda match: rng.choice(match[1].split("|")), template)
        return re.sub("{word}", lambda _: made_up_word(rng), text).format(**slots)

    story = " ".join([*map(rng.choice, PLOT), NAMED if name else NAMELESS])
    return {
        "prompt": fill(rng.choice(PROMPTS if name else NAMELESS_PROMPTS)),
        "completion": fill(story).replace(" \n", "\n"),
    }
