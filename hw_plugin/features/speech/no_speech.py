"""Tells a transcript from what Whisper makes up for sound that has no speech in it."""

import re
import statistics

# What it makes up is mostly no longer than this: "you", "Thank you."
_SHORT_CHARACTERS = 40
_FEW_TOKENS = 10
# A text is doubted if its tokens' mean log-probability is lower. The second is Whisper's own limit.
_DOUBTFUL_IF_SHORT, _DOUBTFUL = -0.6, -1.0
NO_SPEECH = 0.6  # Whisper's own too. By itself it would also condemn a quiet "Good morning."
# For a few words in a language that Whisper hardly knows. It often detects one in noise, above all
# Nynorsk, and that language then takes much of the probability.
NO_SPEECH_IF_RARE = 0.4
# Whisper learned from subtitles, which note pauses and noises in brackets.
_ONLY_NOTES = re.compile(r"\s*(([\[(*][^\[\]()*]*[\])*])\s*)*")
_NOTE_OF_SILENCE = re.compile(
    r"\s?[\[(*]\s*(blank[_ ]audio|silence|silent|pause|no (audio|sound|speech))\s*[\])*]", re.I
)
# An open note, or part of a character.
_UNSETTLED = re.compile(r"\s*([\[(*][\w ]{0,20})?\ufffd*$")


def without_notes(text: str) -> str:
    return _NOTE_OF_SILENCE.sub("", text)


def settled(text: str) -> str:
    """Returns as much of an unfinished transcript as later tokens cannot take back."""
    if len(text) <= _SHORT_CHARACTERS or is_only_notes(text):
        return ""
    return _UNSETTLED.sub("", without_notes(text))


def is_only_notes(text: str) -> bool:
    return bool(_ONLY_NOTES.fullmatch(text))


def says_little(tokens: list[int], context: list[int]) -> bool:
    """Whether a text has few tokens of its own. Over noise, Whisper repeats its context."""
    return len({*tokens} - {*context}) < _FEW_TOKENS


def is_doubtful(text: str, tokens: list[int], logprobs: list[float]) -> bool:
    """Whether a text is only notes, is unlikely, or is a loop, of which Whisper grows sure."""
    limit = _DOUBTFUL_IF_SHORT if len(text) <= _SHORT_CHARACTERS else _DOUBTFUL
    loops = says_little(tokens, []) and len(tokens) > 3 * _FEW_TOKENS
    return is_only_notes(text) or loops or statistics.fmean(logprobs) < limit
