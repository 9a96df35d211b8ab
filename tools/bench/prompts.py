"""The requests of the `speculate` suite, in five kinds.

The drafters' constants were chosen on `TUNING`. Only `TIMED` is reported, so do not tune on it.
"""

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
    "Dear Ms Okafor, thank you for order 48213 of 3 March. We are sorry that the oak table arrived "
    "with a broken leg. A new one left our Leeds warehouse today and should reach 14 Mill Lane, "
    "York, by Friday. There is no need to return the damaged table. We have also refunded the "
    "delivery charge of 35 pounds to your card. If you have any other questions, call 0113 496 "
    "0000, from nine to five on weekdays."
)
_TRIAL = (
    "We enrolled 412 adults with high blood pressure at six clinics between January and August. "
    "Half walked for thirty minutes a day, and half kept their usual habits. After twelve weeks, "
    "systolic pressure had fallen by 7.1 mmHg in the walking group and by 1.4 in the other. "
    "Nineteen walkers left the study, mostly because of knee pain. Weight did not change in "
    "either group. The main limit of the study is that participants reported their own walking."
)
_LISTING = (
    "Bright two-bedroom flat on the third floor, 68 square metres, five minutes from the central "
    "station. The kitchen was refitted last year and has a dishwasher and an induction hob. "
    "Heating is included in the rent of 1,250 a month, but electricity and internet are not. Cats "
    "are welcome, dogs are not. The deposit is two months' rent, and the flat is free from 1 June."
)
_MINUTES = (
    "The team agreed to move the launch from 4 May to 18 May, since the translations are late. "
    "Design will send the final icons by Wednesday. Support asked for a list of known faults, "
    "which engineering will write by the end of the month. Marketing will cancel the radio slot "
    "and book a new one. The question of the yearly price was put off to the next meeting."
)
_STOCK = """def total(items):
    t = 0
    for i in items:
        if i["count"] > 0:
            t = t + i["price"] * i["count"]
    return t

def cheapest(items):
    best = None
    for i in items:
        if best is None or i["price"] < best["price"]:
            best = i
    return best"""
_USERS = """function loadUser(id, callback) {
  fetch("/api/users/" + id).then(function (response) {
    if (!response.ok) {
      callback(new Error("status " + response.status));
      return;
    }
    response.json().then(function (user) {
      callback(null, user);
    });
  });
}"""
_ORDERS = """SELECT c.name, COUNT(*) AS orders, SUM(o.amount) AS spent
FROM customers c, orders o
WHERE c.id = o.customer_id AND o.status = 'paid'
GROUP BY c.name
ORDER BY spent DESC;"""
_STACK = """class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        return self.items.pop()

    def peek(self):
        return self.items[-1]"""
_LINES = """int count_lines(const char *path) {
    FILE *file = fopen(path, "r");
    int lines = 0;
    int c;
    while ((c = fgetc(file)) != EOF) {
        if (c == '\\n') lines++;
    }
    return lines;
}"""
_SETTINGS = """def read_settings(path):
    f = open(path)
    settings = {}
    for line in f.readlines():
        parts = line.split("=")
        settings[parts[0].strip()] = parts[1].strip()
    f.close()
    return settings"""

TUNING = {
    "chat": [
        "I have a free weekend and a small budget. What are some good ways to spend it?",
        "Explain to a ten-year-old why the sky is blue and sunsets are red.",
        "My sourdough bread comes out dense. What might I be doing wrong?",
    ],
    "new code": [
        "Write a Python function that merges two sorted lists into one sorted list.",
        "Write a JavaScript class for a queue, with enqueue, dequeue and peek methods.",
        "Write a Go function that counts the words in a file.",
    ],
    "editing code": [
        f"Add type hints to this code, and give the variables clear names.\n\n{_STOCK}",
        f"Rewrite this with async and await.\n\n{_USERS}",
        f"Use an explicit JOIN here, and keep only this year's orders.\n\n{_ORDERS}",
    ],
    "extracting": [
        f"List every number in this text, with what it measures.\n\n{_REPORT}",
        f"Give the timeline, the cause and the actions as JSON.\n\n{_INCIDENT}",
        f"Extract the order's details as JSON.\n\n{_LETTER}",
    ],
    "reasoning": [
        "A train leaves at 9:10 at 80 km/h, and another at 9:40 at 100 km/h on the same line. "
        "When does the second catch up? Think step by step.",
        "Three boxes are labelled apples, pears and both, and every label is wrong. How can one "
        "fruit tell me what is in each? Think step by step.",
        "What is the sum of the numbers from 1 to 100 that 3 does not divide? Think step by step.",
    ],
}
TIMED = {
    "chat": [
        "How should I prepare for my first job interview in ten years?",
        "Why did the Roman Republic turn into an empire?",
        "I want to start running but I get bored easily. Any advice?",
    ],
    "new code": [
        "Write a Python class for a cache that drops the least recently used entry.",
        "Write a Rust function that checks whether the brackets in a string are balanced.",
        "Write a bash script that deletes log files older than a week and reports the space freed.",
    ],
    "editing code": [
        f"Make pop and peek raise a clear error when the stack is empty.\n\n{_STACK}",
        f"Fix the faults in this function.\n\n{_LINES}",
        f"Make this skip blank lines and comments, and close the file safely.\n\n{_SETTINGS}",
    ],
    "extracting": [
        f"Give this study's design, results and limits as JSON.\n\n{_TRIAL}",
        f"Put the facts of this advertisement in a table.\n\n{_LISTING}",
        f"List the decisions and the tasks in these minutes, each with its owner.\n\n{_MINUTES}",
    ],
    "reasoning": [
        "A shop raises a price by 20% and then cuts it by 25%, to 54. What was it at first? "
        "Think step by step.",
        "Two dice are thrown. What is the chance that their sum is prime? Think step by step.",
        "One pipe fills a tank in 6 hours, another in 4, and a leak empties it in 12. How long do "
        "all three take to fill it? Think step by step.",
    ],
}
