"""The prompts of the `speculate` suite. They are fixed: tuning against them would spoil them."""

_REPORT = (
    "The town council met on Tuesday to decide the future of the old railway bridge, which has "
    "been closed to traffic since a survey found cracks in two of its five piers. Engineers said "
    "that a repair would cost 4.2 million and take eighteen months, while a new bridge would cost "
    "9 million and last three times as long. Shop owners on the east bank told the meeting that "
    "their takings have fallen by a third. The council voted by nine to four to repair the "
    "bridge, and to run a free ferry until it reopens."
)
_INCIDENT = (
    "At 09:14 the payment service began to return errors for about a fifth of all requests. The "
    "cause was a new release that opened a database connection for each request and never closed "
    "it, so the pool ran out within minutes. The alert fired at 09:21, and the release was rolled "
    "back at 09:40. No payment was taken twice, but 3,100 customers had to try again. The team "
    "will add a load test to the release checks, and an alert on the number of open connections."
)
_LETTER = (
    "Thank you for you're letter of last week. We was sorry to hear that the table arrived with a "
    "broken leg, and we has already sent a new one, which should reach you by Friday. Their is no "
    "need to return the damaged table. If you have any other questions, please dont hesitate to "
    "call our office, which is open from nine to five on every weekday."
)
_ESSAY = (
    "Bees lives in large colonies, and each bee have its own job. The workers collects nectar "
    "from flowers and carry it back to the hive, where it is turned in to honey. In winter the "
    "colony stay warm by crowding together around the queen. With out bees, many of the fruits "
    "and vegetables that we eats every day would be much harder to grow."
)
_CORRECT = "Correct the spelling and grammar of this text, and reply with the corrected text alone."

PROMPTS = {
    "chat": [
        "I have a free weekend and a small budget. What are some good ways to spend it?",
        "Explain to a ten-year-old why the sky is blue and sunsets are red.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists into one sorted list.",
        "Write a JavaScript class for a queue, with enqueue, dequeue and peek methods.",
    ],
    "summarising": [
        f"Summarise this in three sentences.\n\n{text}" for text in (_REPORT, _INCIDENT)
    ],
    "proofreading": [f"{_CORRECT}\n\n{text}" for text in (_LETTER, _ESSAY)],
}
